"""AdamW for a tensor-, pipeline- and data-parallel model, at every level of precision."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fp8 import delayed
from fp8.kernels.adamw import AdamSlot, adamw_step, sum_of_squares
from fp8.mcore.buckets import plan_buckets, split_rows
from fp8.mcore.links import Links
from fp8.mcore.parameters import EMBEDDING, HEAD, StatePrecision, fp8_matmuls, named_modules, place
from fp8.mcore.reducer import GradientReducer
from fp8.mcore.weight_gather import WeightGather
from fp8.optim import StateBlock
from fp8.optim.parameter_state import ParameterState


@dataclass(frozen=True)
class Sharding:
    """`sharded` is ZeRO-1: each data-parallel rank keeps and updates the state of its own rows."""

    sharded: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False
    bucket_size: int = 1 << 24  # elements


@dataclass(frozen=True)
class Update:
    """One step's hyperparameters. `number` counts from 1, and `clip_grad` 0 turns clipping off."""

    number: int
    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    clip_grad: float = 1.0
    embedding_lr: float | None = None  # of the word embeddings and the head, if not `lr`


class DistributedAdamW:
    """Replaces the parameters of `chunks`, which may be on the meta device, with ones that it allocates.

    They start at zero: write the masters of `state_blocks()`, then call `refresh()`. A step is `begin_step`,
    Megatron's schedule with `reducer` in its config, and `step`.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        links: Links,
        precision: StatePrecision,
        sharding: Sharding,
        device: torch.device,
    ) -> None:
        self.links, self.device = links, device
        self._sharded = sharding.sharded and links.dp.size > 1
        self._overlap_gather = sharding.overlap_param_gather
        self._tied = bool(chunks[0].share_embeddings_and_output_weights)
        self.states: list[ParameterState] = []
        shards = self._allocate(chunks, precision)
        buckets = plan_buckets(shards, links.dp.size, sharding.bucket_size)
        self.reducer = GradientReducer(
            self.states,
            buckets,
            links,
            tied=[state for state in self.states if self._is_tied(state)],
            sharded=self._sharded,
            overlap=sharding.overlap_grad_reduce,
            bucket_size=sharding.bucket_size,
        )
        self._gather = WeightGather(buckets if self._sharded else [], links.dp)
        for chunk in chunks if self._overlap_gather else ():
            self._gather.wait_before_use(chunk)
        self.matmuls = fp8_matmuls(chunks)
        histories = ((name, matmuls.history(device)) for name, matmuls in self.matmuls.items())
        self.histories = {name: history for name, history in histories if history is not None}
        for history in self.histories.values():
            history.shared = True
        self._key: tuple[int, ...] = ()

    def widen_gradients(self) -> None:
        """Between steps, moves the BF16 gradients to FP32, for steps of more micro-batches than BF16 can sum."""
        for state in self.states:
            state.widen_grad()

    def begin_step(self, seed: int, iteration: int) -> None:
        """All of the step's stochastic rounding follows from these two."""
        self._key = (seed, iteration)
        self.reducer.begin_step(self._key)

    @torch.no_grad()
    def step(self, update: Update) -> float:
        """Returns the gradient's norm. If that is not finite, on any rank, no rank changes anything."""
        self._gather.finish()
        norm, histories = self._grad_norm(), list(self.histories.values())
        if not math.isfinite(norm):
            delayed.forget_step(histories)
            return norm
        if amaxes := self._weight_amaxes():
            torch._foreach_zero_(amaxes)
        slots: defaultdict[float | None, list[AdamSlot]] = defaultdict(list)  # by rate
        for state in self.states:
            is_apart = update.embedding_lr is not None and state.placement.name in (EMBEDDING, HEAD)
            # As in Megatron, biases and norms' gains do not decay.
            decay = update.weight_decay if state.param.dim() > 1 else 0.0
            slots[update.embedding_lr if is_apart else update.lr] += state.slots(self._key, decay)
        for lr, some in slots.items():
            adamw_step(
                some,
                lr=lr or 0.0,
                beta1=update.betas[0],
                beta2=update.betas[1],
                eps=update.eps,
                step=update.number,
                grad_scale=min(1.0, update.clip_grad / (norm + 1e-6)) if update.clip_grad else 1.0,
            )
        delayed.advance(histories, self.links.stage.raise_to_largest)
        self._publish_weights(wait=not self._overlap_gather)
        return norm

    def state_blocks(self) -> list[StateBlock]:
        return [block for state in self.states for block in state.blocks(self._is_primary(state))]

    @torch.no_grad()
    def refresh(self) -> None:
        """Rebuilds the weights and the delayed scales from the masters and the histories, on all ranks."""
        self._gather.finish()
        for state in self.states:
            state.read_master()
        delayed.update_scales(list(self.histories.values()))
        self._publish_weights(wait=True)

    def finish_gather(self) -> None:
        """Completes an overlapped gather, before weights are read outside a forward pass or the ranks part."""
        self._gather.finish()

    @property
    def num_parameters(self) -> int:
        return sum(state.param.numel() for state in self.states)

    @property
    def state_bytes(self) -> int:
        """The storage of this rank's weights, gradients, masters, moments, scales and histories."""
        tensors = [tensor for state in self.states for tensor in state.tensors()]
        return _storage_bytes(tensors + [amax.history for amax in self.histories.values()])

    @property
    def weight_cache_bytes(self) -> int:
        """The FP8 casts of the weights now held, which live from a step's first micro-batch to its update."""
        return sum(matmuls.cached_bytes for matmuls in self.matmuls.values())

    def _allocate(
        self, chunks: Sequence[nn.Module], precision: StatePrecision
    ) -> dict[ParameterState, list[range]]:
        """Returns, for each matrix, the rows that are reduced to each rank."""
        found = [
            (module, attribute, f"{prefix}.{attribute}", param)
            for prefix, module in named_modules(chunks)
            for attribute, param in module.named_parameters(recurse=False)
        ]
        storages = [precision.storage(name, module, param) for module, _, name, param in found]
        matrices = [
            (len(param), param.shape[1], storage.rows_per_scale)
            for (*_, param), storage in zip(found, storages, strict=True)
            if param.dim() == 2
        ]
        cuts, shards = iter(split_rows(matrices, self.links.dp.size)), {}
        for (module, attribute, name, param), storage in zip(found, storages, strict=True):
            cut = next(cuts) if param.dim() == 2 else None
            owns = cut[self.links.dp.rank] if cut and self._sharded else range(len(param))
            placement = place(name, param, self.links.vocab, self._tied)
            self.states.append(state := ParameterState(param, placement, storage, owns, self.device))
            setattr(module, attribute, state.param)
            if cut:
                shards[state] = cut
        return shards

    def _grad_norm(self) -> float:
        # Every copy counts its share, instead of one copy counting whole, so that a NaN on any rank is seen.
        by_copies = defaultdict(list)
        for state in self.states:
            if state.owns:
                by_copies[self._copies(state)].append(state.owned_grad)
        total = torch.zeros(1, dtype=torch.float64, device=self.device)
        for copies, grads in by_copies.items():
            total += sum_of_squares(grads) / copies
        return math.sqrt(self.links.world.all_reduce_exact(total).item())

    def _copies(self, state: ParameterState) -> int:
        """How many ranks hold this rank's rows of the gradient."""
        links = self.links
        over_tp = links.vocab.size if state.placement.split_dim is None else 1
        over_dp = 1 if self._sharded and state.param.dim() == 2 else links.dp.size
        return over_tp * over_dp * (2 if self._is_tied(state) and links.pp.size > 1 else 1)

    def _is_primary(self, state: ParameterState) -> bool:
        first_of_tp = state.placement.split_dim is not None or self.links.vocab.rank == 0
        first_of_dp = (self._sharded and state.param.dim() == 2) or self.links.dp.rank == 0
        return first_of_tp and first_of_dp and not state.placement.duplicate

    def _is_tied(self, state: ParameterState) -> bool:
        return self._tied and state.placement.name == EMBEDDING

    def _weight_amaxes(self) -> list[Tensor]:
        return [state.amax for state in self.states if state.amax is not None]

    def _publish_weights(self, wait: bool) -> None:
        if self._sharded and (amaxes := self._weight_amaxes()):
            self.links.dp.raise_to_largest(largest := torch.stack(amaxes))
            torch._foreach_copy_(amaxes, list(largest))
        for state in self.states:
            state.cast_weight()
        for cache in (cache for state in self.states for cache in state.param.fp8_caches):
            cache.drop_casts()
        self._gather.start()
        if wait:
            self._gather.finish()


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(
        {tensor.untyped_storage()._cdata: tensor.untyped_storage().nbytes() for tensor in tensors}.values()
    )
