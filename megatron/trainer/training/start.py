"""Sets a run up on ranks that have joined: its checkpoint, its data, its model and its place in the schedule."""

import dataclasses
from dataclasses import dataclass

from megatron.trainer.checkpoint.manager import Checkpoints
from megatron.trainer.cluster.device_paths import gemm_mode
from megatron.trainer.cluster.ranks import Rank
from megatron.trainer.config.progress import Progress, counted_from, starting_point
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.data.blending import Samples
from megatron.trainer.data.datasets import Datasets, build_datasets
from megatron.trainer.data.frames import trained_frame
from megatron.trainer.engine.memory import release_memory
from megatron.trainer.engine.outliers import Channels, choose_outliers
from megatron.trainer.engine.stepping import Engine
from megatron.trainer.interface.run_info import RunInfo
from megatron.trainer.interface.script import Script
from megatron.trainer.model.costs import choose_loss_tiles
from megatron.trainer.plan.deferral import deferral_of
from megatron.trainer.report.console import Console
from megatron.trainer.tokenizers.base import Tokenizer
from megatron.trainer.training.adapting import adapted
from megatron.trainer.training.recomputing import with_recomputation
from megatron.trainer.training.script_run import ScriptRun
from megatron.trainer.training.unsaved import require_saving

# An objective's own function of the logits holds several FP32 copies of them, where cross-entropy holds one in 16 bits.
_LOGIT_COPIES = 16


@dataclass(frozen=True)
class Start:
    engine: Engine  # whose config is the run's from here on
    checkpoints: Checkpoints
    datasets: Datasets
    progress: Progress
    info: RunInfo


def start(script: Script, config: RunConfig, rank: Rank, tokenizer: Tokenizer) -> Start:
    """Every rank calls it."""
    config = adapted(config, rank)
    notify = Console(config, rank).notify
    checkpoints = Checkpoints(config, tokenizer, notify)
    resumed = checkpoints.resumed
    vocab_size = checkpoints.vocab_size
    own = ScriptRun(script, config, rank, tokenizer=tokenizer, vocab_size=vocab_size, resumed=resumed)
    if own.data is not None:
        config = own.data.fitted(config)
    config = counted_from(config, resumed)
    checkpoints.record_arguments(config)
    progress = own.recorded_in(starting_point(config, resumed, notify))
    require_saving(config, progress.iteration, progress.consumed_samples)

    # These choices are for this launch's devices. No checkpoint records them, so a resume makes its own.
    on_devices = with_recomputation(
        _with_tiles_for(script, config, rank, vocab_size), rank, vocab_size, notify
    )
    samples = config.samples_needed(progress.iteration, progress.consumed_samples)
    if own.data is None:
        datasets = _token_datasets(config, tokenizer, checkpoints, samples)
    else:
        datasets = own.data.datasets(config, samples[0], resumed)
    progress.data_fingerprint = datasets.fingerprint
    progress.data_phases = [dataclasses.asdict(phase) for phase in datasets.phases]
    for notice in (*config.notices, *own.notices, *datasets.notices):
        notify(notice)

    own.set_objective_up()
    outliers = _outliers(config, rank, checkpoints)
    engine = Engine(
        on_devices,
        rank,
        vocab_size,
        draw_weights=not checkpoints.has_weights,
        objective=script.objective,
        deferral=deferral_of(on_devices, vocab_size, rank.target, rank.links.pp.rank),
        outliers=outliers,
    )
    Console(engine.config, rank).banner(vocab_size, datasets.account)
    has_moments = checkpoints.restore(engine.state)
    if not has_moments:
        progress.optimizer_steps = 0
    engine.refresh()
    return Start(engine, checkpoints, datasets, progress, own.info)


def _outliers(config: RunConfig, rank: Rank, checkpoints: Checkpoints) -> Channels:
    """A run chooses them once, and its checkpoints keep them."""
    if not config.precision.outlier_channels or gemm_mode(config.precision, rank.target) == "absent":
        return {}
    if not checkpoints.outliers:
        load = checkpoints.load_weights if checkpoints.has_weights else None
        checkpoints.record_outliers(choose_outliers(config, rank, checkpoints.vocab_size, load))
        release_memory(rank.device)
    return checkpoints.outliers


def _with_tiles_for(script: Script, config: RunConfig, rank: Rank, vocab_size: int) -> RunConfig:
    """An objective that reads the logits has all TP ranks', and needs tiles as a far larger vocabulary would."""
    if not script.objective.token_value_names:
        return config
    as_if = vocab_size * config.parallel.tensor_model_parallel_size * _LOGIT_COPIES
    return choose_loss_tiles(config, as_if, rank.target.gpu)


def _token_datasets(
    config: RunConfig, tokenizer: Tokenizer, checkpoints: Checkpoints, samples: tuple[int, int, int]
) -> Datasets:
    """The checkpoints learn how their documents and conversations are framed, which an export needs."""
    datasets = build_datasets(
        config.data,
        config.model,
        tokenizer,
        seed=config.training.seed,
        samples=samples,
        arguments=config.flat(),
        resumed=checkpoints.resumed,
        single_passes=config.training.evaluates_once,
    )
    if isinstance(train := datasets.train, Samples):
        blend = [(part.tokens, share) for part, share in zip(train.parts, train.shares, strict=True)]
        checkpoints.record_frame(trained_frame(blend, tokenizer))
        checkpoints.record_templates(datasets.templates, tokenizer)
    return datasets
