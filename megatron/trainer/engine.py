"""One rank's model and optimizer, stepped through Megatron Core's own schedules."""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from fp8.mcore import P2PCommunicator
from fp8.mcore.graphs import CudaRecorder, StepGraphs
from fp8.mcore.optimizer import Update
from fp8.optim import StateBlock
from fp8.optim.keys import key_of
from megatron.trainer import losses
from megatron.trainer.config.run import RunConfig
from megatron.trainer.data.loader import Batch
from megatron.trainer.errors import UserError
from megatron.trainer.initialization import initialize
from megatron.trainer.memory import check_state_fits
from megatron.trainer.models import build_chunks, build_optimizer
from megatron.trainer.progress import Progress
from megatron.trainer.ranks import Rank

_META = torch.device("meta")


class Engine:
    """Starts with the initial weights of `--seed`. Every rank calls every method, in the same order.

    Without `draw_weights`, and on the meta device, the masters are left for the caller to write.
    """

    def __init__(self, config: RunConfig, rank: Rank, vocab_size: int, draw_weights: bool = True) -> None:
        self.config, self.rank, self.vocab_size = config, rank, vocab_size
        links, device = rank.links, rank.device
        if device != _META:
            outline = build_optimizer(config, build_chunks(config, links, vocab_size, device), links, _META)
            check_state_fits(outline.state_bytes, config, rank)
        self.chunks = build_chunks(config, links, vocab_size, device)
        self.optimizer = build_optimizer(config, self.chunks, links, device)
        shared = self.chunks[0].config
        shared.no_sync_func = self.optimizer.reducer.no_sync
        shared.finalize_model_grads_func = self.optimizer.reducer.finalize
        self._schedule = get_forward_backward_func()
        self._groups = ProcessGroupCollection.use_mpu_process_groups()
        self._p2p = P2PCommunicator(links.pp, shared, device)
        self.weight_cache_bytes = 0
        self.graphs: StepGraphs | None = None
        if config.training.cuda_graph_impl == "local" and device.type == "cuda":
            if rank.target.torch_release < (2, 7):  # whose recording waits for a pipeline's posted receives
                raise UserError(
                    f"--cuda-graph-impl local needs torch 2.7 or later, and this is {torch.__version__}"
                )
            self.graphs = StepGraphs(self.chunks, links.ledger, CudaRecorder())
        if draw_weights and device != _META:
            initialize(self.state_blocks(), config.model, vocab_size, config.training.seed)
        self._seed_dropout(config.training.seed, 0)
        self.refresh()

    def state_blocks(self) -> list[StateBlock]:
        return self.optimizer.state_blocks()

    def amax_histories(self) -> dict[str, Tensor]:
        return {name: amax.history for name, amax in self.optimizer.histories.items()}

    def refresh(self) -> None:
        """To be called after writing masters or histories."""
        self.optimizer.refresh()

    def finish(self) -> None:
        """To be called before the ranks part."""
        self.optimizer.finish_gather()
        if self.graphs is not None:
            self.graphs.close()

    def backward(self, batches: list[Batch], seed: int, iteration: int) -> Tensor:
        """Leaves the batch's reduced gradients in the optimizer, and returns this rank's sums of losses."""
        self._seed_dropout(seed, iteration)
        if self.config.needs_wide_gradients(len(batches)):  # only for a larger batch than the config's
            self.optimizer.widen_gradients()
            if self.graphs is not None:
                self.graphs.close()  # they add to the old addresses
        self.optimizer.begin_step(seed, iteration)
        if self.config.training.calculate_per_token_loss:
            batches = losses.weighing_tokens_equally(batches, self.rank.links.stage)
        sums = self._run(batches, training=True)
        self.weight_cache_bytes = self.optimizer.weight_cache_bytes
        return sums

    def train_step(
        self, batches: list[Batch], progress: Progress, lr: float, embedding_lr: float | None = None
    ) -> dict[str, float]:
        """Returns the losses and `grad_norm`. If that is not finite, nothing was updated."""
        training = self.config.training
        sums = self.backward(batches, progress.seed, progress.iteration)
        update = Update(
            number=progress.optimizer_steps + 1,
            lr=lr,
            betas=(training.adam_beta1, training.adam_beta2),
            eps=training.adam_eps,
            weight_decay=training.weight_decay,
            clip_grad=training.clip_grad,
            embedding_lr=embedding_lr,
        )
        norm = self.optimizer.step(update)
        return {**self._means(sums), "grad_norm": norm}

    @torch.no_grad()
    def evaluate(self, global_batches: Iterable[list[Batch]]) -> dict[str, float]:
        return self._means(
            torch.stack([self._run(batches, training=False) for batches in global_batches]).sum(0)
        )

    def _run(self, batches: list[Batch], training: bool) -> Tensor:
        for chunk in self.chunks:
            if chunk.training != training:
                chunk.train(training)
        if self.graphs is not None:
            self.graphs.begin_step(len(batches) if training else 0)
        reports: list[Any] = self._schedule(
            forward_step_func=losses.gpt_step if self.config.model.family == "gpt" else losses.bert_step,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=self.config.model.seq_length,
            micro_batch_size=self.config.training.micro_batch_size,
            forward_only=not training,
            p2p_communicator=self._p2p,
            pg_collection=self._groups,
        )
        if not reports:  # only the last stage has losses
            return torch.zeros(losses.NUM_SUMS, dtype=torch.float64, device=self.rank.device)
        return torch.stack(reports).sum(0)

    def _means(self, sums: Tensor) -> dict[str, float]:
        # The TP ranks each add the same sums, which cancels in the means.
        return losses.means(self.rank.links.world.all_reduce_exact(sums).tolist())

    def _seed_dropout(self, seed: int, iteration: int) -> None:
        # The TP ranks share the seed: Megatron derives their separate streams from it.
        links = self.rank.links
        tensor_parallel.model_parallel_cuda_manual_seed(
            key_of(seed, iteration, links.pp.rank, links.dp.rank) >> 1
        )
