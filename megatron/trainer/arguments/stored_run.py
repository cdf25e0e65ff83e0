"""Reads the run that a command line resumes, evaluates or starts from. Our own checkpoints need no torch for it."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from megatron.trainer.checkpoint.source import Source, find_source
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.config.flags import FlagValues, Scope, build
from megatron.trainer.config.progress import Progress, Resumed
from megatron.trainer.config.schedule import Curve
from megatron.trainer.config.settings import inheritable, names_in
from megatron.trainer.config.tuning import TuningConfig
from megatron.trainer.storage.files import Damaged, exists, reading, retried
from megatron.trainer.storage.folder import RELEASE, Folder, iteration_of
from megatron.trainer.storage.manifest import MANIFEST, Description, read_manifest, typed
from megatron.trainer.storage.tokenizer_copy import tokenizer_flags
from megatron.trainer.storage.upgrades import settings_from_arguments
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.imports import heavy_imports


@dataclass(frozen=True)
class StoredRun:
    directory: Path
    weights_only: bool  # by --finetune or --pretrained-checkpoint
    description: Description | None = None  # None if a checkpoint of Megatron's has no args
    # By field. What followed from other settings is left at its default, and so follows from them again.
    settings: FlagValues = dataclasses.field(default_factory=dict)
    progress: Progress | None = None

    @property
    def arguments(self) -> FlagValues:
        """Every value as the run had it in the end."""
        return self.description.arguments if self.description else {}

    @property
    def is_a_run_of_megatrons(self) -> bool:
        """As it was saved, or reshaped. A release is only weights, as an import is."""
        if self.description and exists(self.directory / MANIFEST):
            return self.progress is None and bool(self.description.iteration)
        directory = self.directory.absolute()
        return directory.name != RELEASE and iteration_of(directory) != 0

    @property
    def resumed(self) -> Resumed | None:
        if self.progress is None or self.weights_only:
            return None
        return Resumed(self.progress, self.arguments)


def reachable_run(given: FlagValues) -> StoredRun | None:
    """Also None if the checkpoint cannot be read, and the flags describe a model without it.

    A plan is often made far from the files, and a run reports the fault from one rank when it loads.
    """
    config = _loading_flags(given)
    try:
        return find_stored_run(config)
    except UserError:
        if config.use_checkpoint_args or "hidden_size" not in given:
            raise
        return None


def restarted_run(given: FlagValues) -> StoredRun | None:
    """The run in `--save`, if the flags start from somewhere else.

    Such a launch is either refused or a restart, which goes on from there. The ranks learn which when they meet.
    """
    config = _loading_flags(given)
    if config.save is None or given.get("skip_train") or not Folder(config.save, "--save").iterations():
        return None
    if not config.finetune and config.load and _is_within(Path(config.load), Path(config.save)):
        return None
    return find_stored_run(CheckpointConfig(load=config.save))


def _is_within(load: Path, save: Path) -> bool:
    return save.resolve() in (load.resolve(), load.absolute().parent.resolve())


def _loading_flags(given: FlagValues) -> CheckpointConfig:
    return build(CheckpointConfig, {name: given[name] for name in given.keys() & names_in(Scope.LAUNCH)})


def find_stored_run(config: CheckpointConfig) -> StoredRun | None:
    """None for a new run."""
    source = retried(lambda: _source(config))
    faults = []
    for directory in source.candidates:
        try:
            return retried(functools.partial(_read, directory, source.weights_only))
        except Damaged as fault:
            faults.append(str(fault))
    if faults:
        raise UserError("no checkpoint is whole: " + "; ".join(faults))
    return None


def _source(config: CheckpointConfig) -> Source:
    try:
        return find_source(config, _quiet)
    except UserError:
        # A job that is restarted goes on from --save, and may have deleted its --ckpt-step. Any other is refused
        # when it loads.
        if config.save is None or not Folder(config.save, "--save").iterations():
            raise
        return Source(Folder(config.save, "--save").candidates(None, _quiet))


def _quiet(notice: str) -> None:
    """Loading finds the same things, and reports them from one rank."""


def _read(directory: Path, weights_only: bool) -> StoredRun:
    tokenizer = {}
    description: Description | None
    if exists(directory / MANIFEST):
        description, records = read_manifest(directory)
        tokenizer = tokenizer_flags(directory, description, records)
    else:
        with heavy_imports():
            from megatron.trainer.checkpoint.reader import Checkpoint
        description = Checkpoint(directory).description
    if description is None:
        return StoredRun(directory, weights_only)
    with reading(directory / MANIFEST):
        progress = None if description.progress is None else typed(Progress, description.progress)
        if progress:
            _check_history(Resumed(progress, description.arguments))
        settings = inheritable(description.settings)
        if progress and not settings:
            arguments = description.arguments | description.precision | progress.schedule_flags
            settings = settings_from_arguments(
                arguments, description.model.family, description.layout.world_size
            )
        # A new run starts from the weights with their adapters merged, and with none of them frozen.
        dropped = names_in(TokenizerConfig, TuningConfig) if weights_only else names_in(TokenizerConfig)
        settings = {name: settings[name] for name in settings.keys() - dropped}
        settings |= inheritable(dataclasses.asdict(description.model) | tokenizer)
    return StoredRun(directory, weights_only, description=description, settings=settings, progress=progress)


def _check_history(resumed: Resumed) -> None:
    """Raises what its later readers would."""
    resumed.timeline.tokens_at(resumed.progress.consumed_samples)
    typed(Curve, resumed.progress.curve)
