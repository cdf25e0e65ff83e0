"""Steps a run's first, last and fullest stages, and counts one layer, the loss and the update by themselves."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.transformer.transformer_layer import TransformerLayer

from fp8.kernels.tensor_cores import CUDA_RELEASE, TORCH_RELEASE
from fp8.mcore.blocks.prediction import PredictionLayer
from fp8.mcore.layers.vocabulary import cross_entropy
from fp8.target import Target
from megatron.trainer.cluster.attention_backend import restricted
from megatron.trainer.cluster.ranks import Rank, make_groups, make_links
from megatron.trainer.config.progress import Progress
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.data.loader import Batch
from megatron.trainer.engine.outliers import evenly_spread
from megatron.trainer.engine.stepping import Engine
from megatron.trainer.plan.deferral import deferral_of
from megatron.trainer.plan.dry_run.meter import Counts, Meter
from megatron.trainer.plan.dry_run.rules import Refusal
from megatron.trainer.plan.dry_run.stand_ins import META, as_one_rank
from megatron.trainer.plan.stages import Stage
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.quiet import quiet_megatron

_CUDA_RELEASE = (12, 9)  # taken for a torch that was built without CUDA


@dataclass(frozen=True)
class StageTrace:
    """Of the stage's first rank, or under Muon of the one that orthogonalizes most."""

    stage: int
    peak_memory_bytes: int  # of tensors, without the allocator's slack or the libraries' own buffers
    host_syncs: int  # in all forward and backward passes of a step
    layer: Counts  # forward and backward, for a later micro-batch
    update: Counts  # the gradients' reduction, the optimizer's step and the weights' gather
    loss_bytes_per_logit: float | None
    late_gathers: int = 0  # in a step: fully sharded layers whose weights were not asked for a layer ahead


@dataclass(frozen=True)
class Trace:
    layer: Counts
    loss_bytes_per_logit: float
    peak_memory_bytes: int
    stages: list[StageTrace]


def gpu_target(capability: tuple[int, int]) -> Target:
    """With the torch that is installed here."""
    return Target(True, capability, TORCH_RELEASE, CUDA_RELEASE if torch.version.cuda else _CUDA_RELEASE)


def trace(config: RunConfig, vocab_size: int, target: Target, ranks_per_host: int) -> Trace:
    if config.precision.uses_te:
        raise UserError(
            "--trace cannot run Transformer Engine's layers, which need a GPU; use --transformer-impl local"
        )
    layers = config.parallel.stage_layers(config.model.num_layers)
    chosen = sorted({0, layers.index(max(layers)), len(layers) - 1})
    stages = [
        trace_stage(config, vocab_size, target, ranks_per_host=ranks_per_host, stage=stage)
        for stage in chosen
    ]
    return Trace(
        layer=stages[0].layer,
        loss_bytes_per_logit=stages[-1].loss_bytes_per_logit or 0.0,
        peak_memory_bytes=max(stage.peak_memory_bytes for stage in stages),
        stages=stages,
    )


def trace_stage(
    config: RunConfig, vocab_size: int, target: Target, ranks_per_host: int, stage: int
) -> StageTrace:
    with dry_engine(config, vocab_size, target, ranks_per_host=ranks_per_host, stage=stage) as (
        engine,
        meter,
    ):
        return _measure(engine, meter, stage)


def peak_memory(config: RunConfig, vocab_size: int, target: Target, ranks_per_host: int, stage: int) -> int:
    """A `StageTrace`'s `peak_memory_bytes`, without the work of its other counts."""
    with dry_engine(config, vocab_size, target, ranks_per_host=ranks_per_host, stage=stage) as (
        engine,
        meter,
    ):
        _two_steps(engine, meter)
        return meter.peak_bytes


@contextlib.contextmanager
def dry_engine(
    config: RunConfig, vocab_size: int, target: Target, ranks_per_host: int, stage: int
) -> Iterator[tuple[Engine, Meter]]:
    """A `StageTrace`'s rank, on the meta device. This process must have no process group."""
    deferral = deferral_of(config, vocab_size, target, stage)
    # Graphs replay the launches that are counted here.
    config = config.with_fields(cuda_graph_impl="none")
    world = config.world_size
    first_rank = stage * world // config.parallel.pipeline_model_parallel_size
    flops = Stage.on_target(config, vocab_size, stage, target).homes.flops
    busiest = first_rank + flops.index(max(flops))
    with quiet_megatron(), as_one_rank(busiest, world, target.gpu) as meter:
        try:
            make_groups(config)
            hosts = [rank // ranks_per_host for rank in range(world)]
            with meter:
                links = make_links(config, META, restricted(target, config), hosts)
                rank = Rank(META, "nccl", links)
                yield (
                    Engine(config, rank, vocab_size, deferral=deferral, outliers=evenly_spread(config)),
                    meter,
                )
        except Refusal as refusal:
            raise UserError(
                f"the dry run of stage {stage} failed in {_place(refusal)}: {refusal}"
            ) from refusal
        finally:
            parallel_state.destroy_model_parallel()


def filling_micro_batches(config: RunConfig) -> int:
    """Memory has reached its peak once the pipeline is full and has run on a little."""
    stages = config.parallel.pipeline_model_parallel_size
    is_interleaved = config.parallel.virtual_stages(config.model.num_layers)
    whole_step = config.micro_batches(config.training.global_batch_size)
    return min(4 * stages if is_interleaved else stages + 2, whole_step)


def _two_steps(engine: Engine, meter: Meter) -> int:
    """Returns the host syncs of the second's forward and backward passes."""
    config = engine.config
    batches = [blank_batch(config) for _ in range(config.micro_batches(config.training.global_batch_size))]
    enough = batches[: filling_micro_batches(config)]
    meter.peak_bytes = meter.live_bytes
    engine.train_step(enough, Progress(), lr=1e-4)
    meter.restart()
    engine.layer_gather.late = 0
    engine.backward(enough, seed=0, iteration=1)
    host_syncs = meter.restart().host_syncs
    engine.update(Progress(iteration=1), lr=1e-4)
    engine.gather.finish()
    return host_syncs


def _measure(engine: Engine, meter: Meter, stage: int) -> StageTrace:
    layers = [
        module
        for chunk in engine.chunks
        for module in chunk.modules()
        if isinstance(module, TransformerLayer) and not isinstance(module, PredictionLayer)
    ]
    layers = [layer for layer in layers if layer.is_moe_layer] or layers
    layer = layers[len(layers) // 2]
    arguments: dict[str, object] = {}
    shapes: list[torch.Size] = []

    def note_arguments(module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        arguments.update(kwargs)
        hidden_states = args[0] if args else arguments.pop("hidden_states")
        assert isinstance(hidden_states, torch.Tensor)
        shapes.append(hidden_states.shape)

    with layer.register_forward_pre_hook(note_arguments, with_kwargs=True):
        host_syncs = _two_steps(engine, meter)
    is_last = stage == engine.config.parallel.pipeline_model_parallel_size - 1
    return StageTrace(
        stage=stage,
        peak_memory_bytes=meter.peak_bytes,
        host_syncs=host_syncs,
        late_gathers=engine.layer_gather.late,
        layer=_count_layer(engine, meter, functools.partial(layer, **arguments), shapes[-1]),
        update=_count_update(engine, meter),
        loss_bytes_per_logit=_count_loss(engine, meter, blank_batch(engine.config)) if is_last else None,
    )


def blank_batch(config: RunConfig, device: torch.device = META) -> Batch:
    samples = config.training.micro_batch_size
    length = config.model.seq_length
    is_gpt = config.model.family == "gpt"
    names = ("tokens", "labels", "position_ids") if is_gpt else ("tokens", "labels", "types", "padding_mask")
    batch = {name: torch.empty(samples, length, dtype=torch.int64, device=device) for name in names}
    batch["loss_mask"] = torch.empty(samples, length, device=device)
    if not is_gpt:
        batch["is_random"] = torch.empty(samples, dtype=torch.int64, device=device)
    if config.has_documents or not is_gpt:  # two in each sample
        batch["edges"] = torch.tensor(
            sorted({n * length // 2 for n in range(2 * samples + 1)}), dtype=torch.int32
        )
    return batch


def _count_layer(
    engine: Engine, meter: Meter, layer: Callable[[torch.Tensor], Sequence[torch.Tensor]], shape: torch.Size
) -> Counts:
    dtype = engine.chunks[0].config.params_dtype
    deferred = engine.reducer.deferred
    engine.reducer.begin_step((0, 2))
    with engine.reducer.no_sync():
        for _ in range(2):  # the first micro-batch also casts the weights
            x, dy = torch.empty(2, *shape, dtype=dtype, device=META)
            x = x.detach().requires_grad_()
            meter.restart()
            with meter.counting_python_calls():
                torch.autograd.backward(layer(x)[0], dy)
                if deferred is not None:
                    deferred.finish()
    return meter.restart()


def _count_update(engine: Engine, meter: Meter) -> Counts:
    engine.reducer.begin_step((0, 3))
    for state in engine.state.states:
        state.contributions = 1
    meter.restart()
    with meter.counting_python_calls():
        engine.reducer.finalize()
        engine.update(Progress(iteration=3), lr=1e-4)
        engine.gather.finish()
    return meter.restart()


def _count_loss(engine: Engine, meter: Meter, batch: Batch) -> float:
    model = engine.chunks[-1]
    labels = batch["labels"]
    shape = (*labels.T.shape, model.vocab_size // engine.rank.links.vocab.size)
    logits = torch.empty(shape, dtype=model.config.params_dtype, device=META, requires_grad=True)
    meter.restart()
    losses = cross_entropy(logits, labels.T, model.vocabulary.link, model.vocabulary.size, overwrite=True)
    torch.autograd.grad(losses, logits, batch["loss_mask"].T)
    return meter.restart().bytes / logits.numel()


def _place(error: BaseException) -> str:
    """The innermost line that is neither torch's nor the dry run's."""
    passed_over = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(passed_over)
    ]
    return f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else "the engine"
