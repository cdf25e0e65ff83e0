"""Allocates the parameters of a rank's model chunks and their state, as the table describes them."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import nn

from fp8 import mesh
from fp8.comm import Link
from fp8.matmuls import FP8Matmuls
from fp8.mcore import Links
from fp8.mcore.layers.router import Router
from fp8.optim import Placement, StateBlock
from fp8.outliers import as_channels
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.parameters import OUTPUT_WEIGHT, WORD_EMBEDDINGS, Parameter, Role, parameters
from megatron.trainer.state.buckets import Bucket, cut_rows, plan_buckets
from megatron.trainer.state.dtypes import StateDtypes, dtypes_of
from megatron.trainer.state.frozen_state import FrozenState
from megatron.trainer.state.held_weight import HeldWeight
from megatron.trainer.state.homes import Homes
from megatron.trainer.state.long_sums import LongSum
from megatron.trainer.state.moments import MomentBlock, new_moments
from megatron.trainer.state.parameter_state import ParameterState
from megatron.trainer.state.placements import placement_of
from megatron.trainer.storage.schema import Layout, with_separate_norms
from megatron.trainer.tuning.table import Tuning

_LATER_EMBEDDING = "prediction.embedding.weight"


class _Built(NamedTuple):
    """A parameter of the model on the meta device, and what the table says of it."""

    module: nn.Module
    attribute: str
    param: nn.Parameter
    entry: Parameter
    placement: Placement
    dtypes: StateDtypes

    @property
    def fp8_matmuls(self) -> FP8Matmuls | None:
        """If it is the weight of a layer's FP8 GEMMs."""
        matmuls = getattr(self.module, "matmuls", None)
        return matmuls if self.entry.role == Role.LINEAR and isinstance(matmuls, FP8Matmuls) else None

    @property
    def outlier_channels(self) -> torch.Tensor | None:
        return self.fp8_matmuls.outlier_channels if self.fp8_matmuls else None

    def replace_with(self, param: nn.Parameter) -> None:
        vars(param).update(vars(self.param))  # Megatron's own marks
        setattr(self.module, self.attribute, param)


class ModelState:
    """Replaces the parameters of `chunks`, which are on the meta device, with ones that start at zero.

    `states` are those that are trained. `outliers` has the channels of whole linears, by their modules' names.
    """

    def __init__(
        self,
        chunks: Sequence[nn.Module],
        config: RunConfig,
        vocab_size: int,
        links: Links,
        device: torch.device,
        outliers: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.links = links
        self.device = device
        self.is_sharded = config.parallel.use_distributed_optimizer
        built = _match_with_table(chunks, config, vocab_size, links)
        for parameter in built.values():
            self._give_outliers(parameter, outliers or {})
        trained = {name: parameter for name, parameter in built.items() if not parameter.entry.is_frozen}
        cuts = self._cut_matrices(trained)
        states = {name: self._allocate(parameter, cuts.get(name)) for name, parameter in trained.items()}
        self.states = list(states.values())
        whole = {name: state for name, state in states.items() if state.dtypes.rule.needs_whole_matrices}
        self.homes = Homes({state.entry: cuts[name] for name, state in whole.items()}, config)
        self._whole_dtypes = {state.entry.name: state.dtypes for state in whole.values()}
        self.whole_moments = {
            matrix: new_moments(self._whole_dtypes[matrix.held.name].moments, matrix.stored.shape, device)
            for matrix, home in self.homes.home.items()
            if home == links.homes.rank
        }
        for state in whole.values():
            self._check_seat(state, config)
        self.frozen = [self._freeze(parameter) for parameter in built.values() if parameter.entry.is_frozen]
        self.weights: list[HeldWeight] = [*self.states, *self.frozen]
        words = [state for state in self.states if state.entry.name == WORD_EMBEDDINGS]
        self.tied = words if config.model.last_stage_has_embedding else []
        # Those that get several gradients in one backward pass.
        self.reused = self.tied + [
            state
            for state in self.states
            if config.model.mtp_num_layers and state.entry.name == OUTPUT_WEIGHT
        ]
        self.buckets = self._plan_buckets(
            {states[name]: cut for name, cut in cuts.items()}, config.bucket_size
        )
        self.long_sums = {
            bucket: LongSum(bucket, torch.bfloat16 if value_bytes == 2 else torch.float32, device)
            for bucket in self.buckets
            if (value_bytes := config.drained_sum_bytes(bool(bucket.states[0].entry.experts)))
        }
        self.routers = {name: module for name, module in named_modules(chunks) if isinstance(module, Router)}
        table = stage_table(config, vocab_size, links.pp.rank)
        self._frozen_buffers = {
            entry.name for _, entry in table if entry.role == Role.BUFFER and entry.is_frozen
        }
        matmuls = ((name, getattr(module, "matmuls", None)) for name, module in named_modules(chunks))
        self.matmuls = {name: part for name, part in matmuls if isinstance(part, FP8Matmuls)}
        self.histories = {name: amax for name, part in self.matmuls.items() if (amax := part.history(device))}
        for history in self.histories.values():
            history.shared = True

    def _give_outliers(self, built: _Built, outliers: Mapping[str, Sequence[int]]) -> None:
        """Those of a linear's channels that this rank has."""
        if (matmuls := built.fp8_matmuls) is not None:
            first = built.placement.col_offset
            channels = (channel - first for channel in outliers.get(built.entry.module, ()))
            own = [channel for channel in channels if 0 <= channel < built.param.shape[1]]
            matmuls.outlier_channels = as_channels(own, self.device)

    def _cut_matrices(self, built: dict[str, _Built]) -> dict[str, list[range]]:
        """For each matrix, the rows of each rank of its shard group."""
        by_link: defaultdict[Link, dict[str, _Built]] = defaultdict(dict)
        for name, parameter in built.items():
            if parameter.entry.is_matrix:
                by_link[self.shard_group(parameter.entry)][name] = parameter
        cuts: dict[str, list[range]] = {}
        for link, matrices in by_link.items():
            sizes = [(matrix.placement.local_shape, matrix.dtypes) for matrix in matrices.values()]
            cuts |= zip(matrices, cut_rows(sizes, link.size), strict=True)
        return cuts

    def _allocate(self, built: _Built, cut: list[range] | None) -> ParameterState:
        """Also puts the new parameter in its module. A vector has no `cut`."""
        owns = range(len(built.param))
        if self.is_sharded and cut is not None:
            owns = cut[self.shard_group(built.entry).rank]
        state = ParameterState(
            built.entry,
            built.placement,
            built.dtypes,
            owns,
            dtype=built.param.dtype,
            device=self.device,
            outlier_channels=built.outlier_channels,
        )
        built.replace_with(state.param)
        return state

    def _check_seat(self, state: ParameterState, config: RunConfig) -> None:
        """`Homes` works every member's place out from its number, and the process groups must agree."""
        seat = self.homes.seat(state.entry, self.links.homes.rank)
        is_placed = placement_of(state.entry, config, seat.tensor, seat.expert) == state.placement
        if not is_placed or seat.shard != self.shard_group(state.entry).rank:
            raise AssertionError(f"this rank's part of {state.entry.name} is not that of {seat}")

    def _freeze(self, built: _Built) -> FrozenState:
        state = FrozenState(
            built.entry,
            built.placement,
            built.dtypes,
            shard_group=self.shard_group(built.entry),
            dtype=built.param.dtype,
            device=self.device,
            outlier_channels=built.outlier_channels,
        )
        built.replace_with(state.param)
        return state

    def _plan_buckets(self, cuts: dict[ParameterState, list[range]], bucket_size: int) -> dict[Bucket, Link]:
        """Each with its link, in the order in which a forward pass needs them."""
        by_link: defaultdict[Link, dict[ParameterState, list[range]]] = defaultdict(dict)
        for state, cut in cuts.items():
            by_link[self.shard_group(state.entry)][state] = cut
        links: dict[Bucket, Link] = {}
        for link, shards in by_link.items():
            if link.size > 1 and next(iter(shards)).dtypes.whole_weight:
                links |= dict.fromkeys(plan_buckets(shards, link.size, bucket_size), link)
        order = {state: index for index, state in enumerate(self.states)}
        in_order = sorted(links, key=lambda bucket: min(order[state] for state in bucket.states))
        return {bucket: links[bucket] for bucket in in_order}

    def blocks(self) -> list[StateBlock]:
        """Views of the masters."""
        return [block for state in self.states for block in state.blocks(self._is_primary(state))]

    def moment_blocks(self) -> list[MomentBlock]:
        blocks = [block for state in self.states for block in state.moment_blocks(self._is_primary(state))]
        for matrix, moments in self.whole_moments.items():
            dtypes = self._whole_dtypes[matrix.held.name]
            blocks.append(
                MomentBlock(
                    name=matrix.stored.name,
                    shape=matrix.stored.shape,
                    offset=(0, 0),
                    rule=dtypes.rule,
                    form=dtypes.moments,
                    moments=moments,
                    primary=True,
                )
            )
        return blocks

    def _is_primary(self, state: ParameterState) -> bool:
        return not (state.placement.duplicate or any(link.rank for link in self.replicas(state)))

    def amax_histories(self) -> dict[str, torch.Tensor]:
        return {name: amax.history for name, amax in self.histories.items()}

    def buffers(self) -> dict[str, torch.Tensor]:
        """What is part of the model and has no gradient. All ranks of a stage hold the same."""
        biases = {f"{name}.expert_bias": router.expert_bias for name, router in self.routers.items()}
        return {name: bias for name, bias in biases.items() if bias is not None}

    def trained_buffers(self) -> dict[str, torch.Tensor]:
        return {name: buffer for name, buffer in self.buffers().items() if name not in self._frozen_buffers}

    def grad_group(self, entry: Parameter) -> Link:
        """Its members sum this parameter's gradient."""
        if entry.experts and self.links.expert_dp:
            return self.links.expert_dp
        return self.links.along(mesh.GRADIENTS)

    def shard_group(self, entry: Parameter) -> Link:
        """The same within an instance. They share a matrix's state if that is sharded."""
        within = self.links.expert_shards if entry.experts else self.links.shards
        return within if within and entry.is_matrix else self.grad_group(entry)

    def instances(self, entry: Parameter) -> Link | None:
        """Its members finish what each one's `shard_group` has summed."""
        across = self.links.expert_instances if entry.experts else self.links.instances
        return across if entry.is_matrix else None

    def replicas(self, state: ParameterState) -> list[Link]:
        """The links whose members hold the same rows of this state."""
        entry = state.entry
        links = []
        if entry.tp_axis is None:
            links.append(self.links.expert_tp if entry.experts and self.links.expert_tp else self.links.vocab)
        is_shard = self.is_sharded and entry.is_matrix
        if copies := self.instances(entry) if is_shard else self.grad_group(entry):
            links.append(copies)
        return links

    @property
    def num_parameters(self) -> int:
        return sum(state.param.numel() for state in self.weights)

    @property
    def nbytes(self) -> int:
        """The memory of this rank's weights, gradients, masters, moments, scales and histories."""
        tensors = [*(x for state in self.weights for x in state.tensors()), *self.amax_histories().values()]
        tensors += [moment for moments in self.whole_moments.values() for moment in moments]
        tensors += [long_sum.part for long_sum in self.long_sums.values()]
        return sum({x.untyped_storage()._cdata: x.untyped_storage().nbytes() for x in tensors}.values())

    @property
    def weight_cache_bytes(self) -> int:
        """Of the weights' FP8 casts that exist now, which live from a step's first micro-batch to its update."""
        return sum(matmuls.cached_bytes for matmuls in self.matmuls.values())


def _match_with_table(
    chunks: Sequence[nn.Module], config: RunConfig, vocab_size: int, links: Links
) -> dict[str, _Built]:
    """By name, in the model's order. Raises unless the model has just the table's parameters, in its shapes."""
    table = dict(stage_parameters(config, vocab_size, links.pp.rank))
    expert_rank = links.ep_dispatch.rank if links.ep_dispatch else 0
    placements = {
        name: placement_of(entry, config, links.vocab.rank, expert_rank, duplicate=name != entry.name)
        for name, entry in table.items()
    }
    found = {
        with_separate_norms(f"{prefix}.{attribute}"): (module, attribute, param)
        for prefix, module in named_modules(chunks)
        for attribute, param in module.named_parameters(recurse=False)
    }
    built_shapes = {name: tuple(param.shape) for name, (_, _, param) in found.items()}
    table_shapes = {name: placement.local_shape for name, placement in placements.items()}
    if odd := built_shapes.items() ^ table_shapes.items():
        raise AssertionError(f"the model and its table of parameters disagree on {sorted(odd)}")
    return {
        name: _Built(
            module=module,
            attribute=attribute,
            param=param,
            entry=table[name],
            placement=placements[name],
            dtypes=dtypes_of(table[name], config),
        )
        for name, (module, attribute, param) in found.items()
    }


def stage_parameters(config: RunConfig, vocab_size: int, stage: int) -> Iterator[tuple[str, Parameter]]:
    """By the names of their modules. A last stage's copy of the embedding has the embedding's entry."""
    return (
        (name, entry) for name, entry in stage_table(config, vocab_size, stage) if entry.role != Role.BUFFER
    )


def stage_table(config: RunConfig, vocab_size: int, stage: int) -> Iterator[tuple[str, Parameter]]:
    """The same with the buffers."""
    model = config.model
    tuning = Tuning(model, config.tuning)
    layout = Layout.of(config.parallel, config.model)
    is_tied = not model.untie_embeddings_and_output_weights

    def as_embedding(head: Parameter) -> Parameter:
        words = dataclasses.replace(head, name=WORD_EMBEDDINGS)
        return dataclasses.replace(words, is_frozen=tuning.is_frozen(words))

    for layers in layout.chunks(model.num_layers, stage):
        has_copy = is_tied and layers.start > 0
        described = (
            dataclasses.replace(model, untie_embeddings_and_output_weights=True) if has_copy else model
        )
        entries = parameters(described, model.padded_vocab_size(vocab_size, layout.tensor), layers)
        for entry in tuning.rewritten(entries):
            is_head = entry.name == OUTPUT_WEIGHT
            yield entry.name, as_embedding(entry) if is_head and has_copy else entry
            if is_head and layers.start > 0 and model.mtp_num_layers and not is_tied:
                yield _LATER_EMBEDDING, as_embedding(entry)


def named_modules(chunks: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module by its name in the whole model, where layers are numbered across all stages."""
    for chunk in chunks:
        number = 0
        for name, module in chunk.named_modules():
            if isinstance(module, TransformerLayer):
                number = module.layer_number - 1
            yield re.sub(r"\.layers\.\d+", f".layers.{number}", name), module
