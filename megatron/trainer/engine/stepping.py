"""One rank's model and optimizer, stepped through Megatron Core's own schedules."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from fp8 import delayed
from fp8.mcore import P2PCommunicator
from fp8.mcore.graphs import CudaRecorder, StepGraphs
from fp8.mcore.models import LanguageModel
from fp8.optim.keys import key_of
from megatron.trainer.cluster.ranks import Rank, from_every_rank
from megatron.trainer.config.progress import Progress
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.engine.balance import Balancer, StepFields
from megatron.trainer.engine.initialization import initialize, initialize_adapters
from megatron.trainer.engine.inputs import inputs_of
from megatron.trainer.engine.losses import MicroBatchLoss, ObjectiveLoss, weighing_tokens_equally
from megatron.trainer.engine.memory import check_state_fits
from megatron.trainer.engine.models import build_chunks
from megatron.trainer.engine.totals import Totals
from megatron.trainer.interface.objective import Batch, Objective
from megatron.trainer.model.costs import choose_loss_tiles
from megatron.trainer.objectives import pretraining_objective
from megatron.trainer.state.deferral import DeferralRoom
from megatron.trainer.state.layer_gather import LayerGather
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.state.optimizer import Optimizer, takes
from megatron.trainer.state.reducer import GradientReducer
from megatron.trainer.state.weight_gather import WeightGather
from megatron.trainer.support.errors import UserError

_META = torch.device("meta")


class Engine:
    """Starts with the initial weights of `--seed`. Every rank calls every method, in the same order.

    Without `draw_weights`, and on the meta device, all weights but the adapters are left for the caller to write.
    Without an `objective` it has the model's own. Without `deferral` it computes its weights' gradients at once.
    `outliers` are `ModelState`'s.
    """

    def __init__(
        self,
        config: RunConfig,
        rank: Rank,
        vocab_size: int,
        draw_weights: bool = True,
        objective: Objective | None = None,
        deferral: DeferralRoom | None = None,
        outliers: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.config = config = choose_loss_tiles(config, vocab_size, rank.target.gpu)
        self.rank = rank
        self.vocab_size = vocab_size
        self.weight_cache_bytes = 0
        self.last_update = 0  # the latest step whose update has begun
        if rank.device != _META:
            _, outline = self._build(_META, outliers)
            check_state_fits(outline.nbytes, config, rank)
        self.chunks, self.state = self._build(rank.device, outliers)
        self.reducer = GradientReducer(self.state, config, deferral)
        self.gather = WeightGather(self.state)
        self.layer_gather = LayerGather(self.state, self.chunks)
        self.optimizer = Optimizer(self.state, config.optimizer)
        self.balancer = Balancer(self.state, config)
        objective = objective or pretraining_objective(config.model.family)
        self.loss = ObjectiveLoss(self.chunks[-1], objective, rank.links, config)
        if config.parallel.overlap_param_gather:
            for chunk in self.chunks:
                self.gather.wait_before_use(chunk)
        megatron_config = self.chunks[0].config
        megatron_config.no_sync_func = self.reducer.no_sync
        megatron_config.finalize_model_grads_func = self.reducer.finalize
        self._schedule = get_forward_backward_func()
        self._groups = ProcessGroupCollection.use_mpu_process_groups()
        self._p2p = P2PCommunicator(rank.links.pp, megatron_config, rank.device)
        if self.reducer.deferred is not None:
            self._p2p.while_gradient_travels = self.reducer.deferred.end_pass
        self._p2p.waits_for_lone_sends = False
        self.graphs = self._new_graphs()
        if draw_weights and rank.device != _META:
            initialize(self.state, config.model, vocab_size, config.training.seed)
        if rank.device != _META:
            initialize_adapters(self.state.states, config.training.seed)
        self._seed_dropout(config.training.seed, 0)
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """To be called after writing masters or histories. It rebuilds the weights and the delayed scales."""
        self.gather.finish()
        self.layer_gather.free()
        for state in self.state.states:
            state.read_master()
        delayed.update_scales(list(self.state.histories.values()))
        self.gather.start()
        self.gather.finish()

    def finish(self) -> None:
        """To be called before the ranks part."""
        self.gather.finish()
        if self.graphs is not None:
            self.graphs.close()

    def train_step(
        self,
        batches: list[Batch],
        progress: Progress,
        lr: float,
        embedding_lr: float | None = None,
        most_norm: float = math.inf,
    ) -> StepFields:
        """Returns the losses and `grad_norm`. If that is over `most_norm` or not finite, nothing was updated."""
        sums = self.backward(batches, progress.seed, progress.iteration)
        norm = self.update(progress, lr, embedding_lr, most_norm)
        balance = self.balancer.end_step(len(batches), takes(norm, most_norm))
        try:
            means = self.totals(sums).means()
        except UserError:
            # The objective has failed, and its gradient of NaN should have kept the step from counting.
            if not takes(norm, most_norm):
                self.last_update = progress.iteration
            raise
        return {**means, "grad_norm": norm, **balance}

    def backward(self, batches: list[Batch], seed: int, iteration: int) -> Tensor:
        """Leaves the batch's reduced gradients in the optimizer, and returns this rank's sums for `totals`."""
        self._seed_dropout(seed, iteration)
        additions = len(batches) * self.config.training.mlp_tiles
        if additions > self.config.additions and self.config.has_long_sums(additions):
            have_moved = self.optimizer.widen_gradients()  # only for a larger batch than the config's
            if have_moved and self.graphs is not None:
                self.graphs.close()  # they add to the old addresses
        self.reducer.begin_step((seed, iteration))
        if self.reducer.deferred is not None:
            self.reducer.deferred.begin_step(len(batches))
        self.balancer.begin_step(batches)
        if self.config.training.calculate_per_token_loss:
            batches = weighing_tokens_equally(batches, self.rank.links.stage)
        sums = self._run(batches, step=iteration + 1, training=True)
        self.weight_cache_bytes = self.state.weight_cache_bytes
        return sums

    def update(
        self, progress: Progress, lr: float, embedding_lr: float | None = None, most_norm: float = math.inf
    ) -> float:
        """Returns the gradient's norm."""
        self.last_update = progress.iteration + 1
        self.gather.finish()
        self.layer_gather.free()
        norm = self.optimizer.step(
            number=progress.optimizer_steps + 1,
            key=(progress.seed, progress.iteration),
            lr=lr,
            embedding_lr=embedding_lr,
            most_norm=most_norm,
        )
        if takes(norm, most_norm):
            self.gather.start()
            if not self.config.parallel.overlap_param_gather:
                self.gather.finish()
        return norm

    @torch.no_grad()
    def evaluate(self, global_batches: Iterable[list[Batch]], step: int = 0) -> Totals:
        sums = self.loss.no_sums(self.rank.device)
        for batches in global_batches:
            sums += self._run(batches, step, training=False)
        return self.totals(sums)

    def totals(self, sums: Tensor) -> Totals:
        """Over all ranks. If the objective has failed on any of them, all raise its error here."""
        failure = self.loss.guard.failure
        numbers = torch.nn.functional.pad(sums, (0, 1), value=float(failure is not None))
        *numbers_of_all, failures = self.rank.links.world.all_reduce_exact(numbers).tolist()
        if failures and self.rank.device != _META:
            for text in filter(None, from_every_rank(failure)):
                raise UserError(text)
        copies = self.rank.links.vocab.size  # the TP ranks each add the same sums
        return Totals(self.loss.names, [number / copies for number in numbers_of_all])

    def _build(
        self, device: torch.device, outliers: Mapping[str, Sequence[int]] | None
    ) -> tuple[list[LanguageModel], ModelState]:
        """The chunks are always those for the rank's own device. Their state is allocated on this one."""
        links = self.rank.links
        chunks = build_chunks(self.config, links, self.vocab_size, self.rank.device)
        return chunks, ModelState(chunks, self.config, self.vocab_size, links, device, outliers)

    def _new_graphs(self) -> StepGraphs | None:
        if self.config.training.cuda_graph_impl != "local" or self.rank.device.type != "cuda":
            return None
        if self.rank.target.torch_release < (2, 7):  # whose recording waits for a pipeline's posted receives
            raise UserError(
                f"--cuda-graph-impl local needs torch 2.7 or later, and this is {torch.__version__}"
            )
        return StepGraphs(self.chunks, self.rank.links.ledger, CudaRecorder())

    def _run(self, batches: list[Batch], step: int, training: bool) -> Tensor:
        for chunk in self.chunks:
            if chunk.training != training:
                chunk.train(training)
        if self.graphs is not None:
            self.graphs.begin_step(len(batches) if training else 0)
        with self.layer_gather.passes(len(batches), training):
            reports: list[Tensor] = self._schedule(
                forward_step_func=functools.partial(self._forward_step, step),
                data_iterator=[iter(batches) for _ in self.chunks],
                model=self.chunks,
                num_microbatches=len(batches),
                seq_length=self.config.rank_seq_length,
                micro_batch_size=self.config.training.micro_batch_size,
                forward_only=not training,
                p2p_communicator=self._p2p,
                pg_collection=self._groups,
            )
        self._p2p.finish()
        if not reports:  # only the last stage has losses
            return self.loss.no_sums(self.rank.device)
        return torch.stack(reports).sum(0)

    def _forward_step(
        self, step: int, batches: Iterator[Batch], chunk: LanguageModel
    ) -> tuple[Tensor, Callable[[Tensor], MicroBatchLoss]]:
        """What the schedules call for each micro-batch. Every stage reads it, so all know the documents' edges."""
        batch = next(batches)
        hidden_states = chunk(inputs_of(batch, self.rank.links.cp))
        return hidden_states, functools.partial(
            self.loss.of, batch=batch, step=step, is_training=chunk.training
        )

    def _seed_dropout(self, seed: int, iteration: int) -> None:
        tensor_parallel.model_parallel_cuda_manual_seed(key_of(seed, iteration, *self.rank.links.seed) >> 1)
