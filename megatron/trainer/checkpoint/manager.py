"""What the training loop calls: `restore` once, `save` now and then, and `wait` before it ends."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path

from megatron.trainer.checkpoint.base import protect, reference_to
from megatron.trainer.checkpoint.loading import Loader
from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.checkpoint.saved_tokenizer import SavedTokenizer
from megatron.trainer.checkpoint.saver import Occasion
from megatron.trainer.checkpoint.saving import StateSaver
from megatron.trainer.checkpoint.source import check_destination
from megatron.trainer.checkpoint.team import Team
from megatron.trainer.config.progress import Progress, Resumed
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.settings import settings_to_store
from megatron.trainer.families.fitting import export_warning
from megatron.trainer.model.parameters import parameters
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.storage.files import reading
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description
from megatron.trainer.storage.schema import Layout
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText
from megatron.trainer.tokenizers.kinds import Frame, Tokenizer
from megatron.trainer.tokenizers.template_files import Templates
from megatron.trainer.tuning.table import Tuning

# How long a rank that has failed waits for the others to fail too. They may be waiting for it inside a step.
_RESCUE_SECONDS = 5.0


class Checkpoints:
    """Every rank makes every call, and a `UserError` is raised on all of them alike."""

    def __init__(self, config: RunConfig, tokenizer: Tokenizer, notify: Callable[[str], None]) -> None:
        self.resumed: Resumed | None = None  # None for a run that starts at iteration 0
        self.vocab_size = tokenizer.vocab_size  # the model's
        self._config = config
        self._notify = notify
        self._will_save = bool(config.checkpoint.save) and not config.training.skip_train
        self._saved_at = time.monotonic()
        self.outliers: dict[str, list[int]] = {}  # the run's channels, if it has chosen them
        self._team: Team | None = None  # None for a run that neither loads nor saves
        self._loader: Loader | None = None
        self._saver: StateSaver | None = None  # from `restore` on
        if config.checkpoint.save or config.checkpoint.load or config.checkpoint.pretrained_checkpoint:
            self._open(tokenizer)
        if self._loader is None and (freezing_flag := config.tuning.freezing_flag):
            raise UserError(
                f"{freezing_flag} needs trained weights to start from; give --pretrained-checkpoint"
            )

    def record_arguments(self, config: RunConfig) -> None:
        """Once the data has settled the run's length."""
        if self._team is not None:
            self._description.arguments = config.flat()

    def record_frame(self, frame: Frame | None) -> None:
        """That of the training data, for an export. With None, the loaded checkpoint's stays."""
        if self._team is not None and frame is not None:
            self._description.frame = frame._asdict()

    def record_outliers(self, channels: dict[str, list[int]]) -> None:
        self.outliers = channels
        if self._team is not None:
            self._description.outlier_channels = {
                name: " ".join(map(str, own)) for name, own in channels.items()
            }

    def record_templates(self, of_data: Templates | None, tokenizer: Tokenizer) -> None:
        """Gives the tokenizer and its files the data's chat template, or else the one that the weights know."""
        if self._team is None:
            return
        templates = self._tokenizer.choose_templates(of_data, self.resumed)
        if templates and self._description.trained_on_chats:
            self._tokenizer.set_templates(templates, "the data" if of_data else "the checkpoint")
            tokenizer.chat_templates = templates.texts

    @property
    def has_weights(self) -> bool:
        """Whether `restore` will write all the masters."""
        return self._loader is not None

    def load_weights(self, state: ModelState) -> None:
        """Only those, into a model without adapters."""
        assert self._loader is not None
        self._loader.load_weights(state, self._description, with_adapters=False)

    def restore(self, state: ModelState) -> bool:
        """Fills a new state. Returns whether the moments were among what it loaded."""
        if self._team is None:
            return False
        if self._will_save:
            self._saver = StateSaver(
                self._config.checkpoint,
                state,
                start=self._start,
                extras=self._tokenizer.files,
                team=self._team,
                notify=self._notify,
            )
        if self._loader is None:
            return False
        return self._loader.load(state, self._description)

    @property
    def is_due_by_clock(self) -> bool:
        """By this rank's clock."""
        age = time.monotonic() - self._saved_at
        return self._saver is not None and age >= self._config.checkpoint.seconds_between_saves

    def save(self, state: ModelState, progress: Progress) -> None:
        """With `--async-save` it returns once the state is copied, and a failure is raised by the next call."""
        self._save(state, progress, Occasion.ASKED)

    def save_by_clock(self, state: ModelState, progress: Progress) -> None:
        self._save(state, progress, Occasion.CLOCK)

    def rescue(self, state: ModelState, progress: Progress | None) -> None:
        """After an error, saves if every rank calls it at the same step. `progress` is None if the state is torn.

        It raises nothing that would hide that error.
        """
        with contextlib.suppress(Exception):  # which the background save has reported
            self.wait()
        if progress is None or self._saver is None or self._team is None:
            return
        if progress.iteration <= (self._saver.last_iteration or self._start):
            return
        if self._team.all_bring(progress.iteration, _RESCUE_SECONDS):
            try:
                self._save(state, progress, Occasion.ERROR)
            except Exception as error:
                self._notify(WarningText(f"iteration {progress.iteration} was not saved: {error}"))

    def wait(self) -> None:
        """Finishes a background save, and raises its error."""
        if self._saver is not None:
            self._saver.wait()

    @property
    def _start(self) -> int:
        return self.resumed.progress.iteration if self.resumed else 0

    def _open(self, tokenizer: Tokenizer) -> None:
        config = self._config
        if self._will_save and (warning := export_warning(config.model)):
            self._notify(warning)
        self._team = Team(config.parallel.distributed_timeout_minutes)
        self._tokenizer = SavedTokenizer(tokenizer, config, self._team, self._notify)
        self._loader = Loader.find(config, self._team, self._notify)
        self.resumed = self._loader.resumed if self._loader else None
        if self._will_save:
            self._team.first(self._check_destination)
        self._description = self._describe_run()
        if self._loader and (saved := self._loader.checkpoint.description):
            self._tokenizer.follow(self._loader, saved, tokenizer)
            self._inherit(saved, tokenizer)
        if self._loader:
            self._loader.check(self._description)
        if self._loader and config.tuning.freezing_flag:
            self._refer_to_base(self._loader, self._team)

    def _refer_to_base(self, loader: Loader, team: Team) -> None:
        config = self._config
        tuning = Tuning(config.model, config.tuning)
        tables = (entry for entry in parameters(config.model, self.vocab_size) if entry.has_vocab_rows)
        if loader.added_tokens and (frozen := next(filter(tuning.is_frozen, tables), None)):
            needs_flag = config.tuning.lora_rank and not config.tuning.lora_train_embeddings
            raise UserError(
                f"the tokenizer has {len(loader.added_tokens):,} tokens more than "
                f"{loader.checkpoint.directory}, whose rows cannot be learned while {frozen.name} is frozen; "
                + ("add --lora-train-embeddings" if needs_flag else "take it out of --freeze")
            )
        base = loader.lineage.base if self.resumed else loader.lineage
        assert base is not None
        self._description.base = team.first(
            lambda: reference_to(base.checkpoint, config.checkpoint.save or ".")
        )
        if self._will_save:
            team.first(lambda: self._protect(base.checkpoint))

    def _protect(self, base: Checkpoint) -> None:
        try:
            protect(base, self._config.checkpoint.save or "")
        except OSError as error:
            self._notify(
                WarningText(
                    f"this run's checkpoints need {base.directory}, which could not be marked as needed: "
                    f"{error.strerror}. If its own run may delete it, start from a copy"
                )
            )

    def _check_destination(self) -> None:
        folder = Folder(self._config.checkpoint.save or "", "--save")
        start = self._loader.checkpoint.directory if self._loader else None
        check_destination(folder, start, resumes=self.resumed is not None)

    def _describe_run(self) -> Description:
        """What all of its checkpoints have in common."""
        config = self._config
        arguments = config.flat()
        return Description(
            model=config.model,
            vocab_size=self.vocab_size,
            format=config.checkpoint.ckpt_format,
            layout=Layout.of(config.parallel, config.model, config.data_parallel_size),
            tokenizer=self._tokenizer.flags,
            precision={field.name: arguments[field.name] for field in dataclasses.fields(config.precision)},
            arguments=arguments,
            trained_on_chats=config.data.trains_on_chats,
            settings=settings_to_store(config),
            data_folder=config.data_folder or os.getcwd(),
            overruled=dict(config.overruled),
            tuning=config.tuning,
        )

    def _inherit(self, saved: Description, tokenizer: Tokenizer) -> None:
        """Takes over what the loaded checkpoint says about its weights."""
        description = self._description
        description.frame = saved.frame
        count = self._config.precision.fp8_outlier_channels
        if self.resumed and saved.precision.get("fp8_outlier_channels") == count:
            with reading(Path(self._config.origin or "")):
                self.record_outliers(
                    {name: [*map(int, text.split())] for name, text in saved.outlier_channels.items()}
                )
        description.trained_on_chats |= saved.trained_on_chats
        self.vocab_size = tokenizer.vocab_size
        if saved.huggingface:
            description.huggingface = dict(saved.huggingface)
            if self._tokenizer.is_replacement:
                description.huggingface["tokenizer_replaced"] = bool(self._tokenizer.files)
            # An imported model's rows beyond the tokenizer's take part in its softmax.
            self.vocab_size = max(self.vocab_size, saved.vocab_size)
        description.vocab_size = self.vocab_size

    def _save(self, state: ModelState, progress: Progress, occasion: Occasion) -> None:
        self.wait()
        if self._saver is None or progress.iteration == self._saver.last_iteration:
            return
        description = dataclasses.replace(
            self._description, iteration=progress.iteration, progress=dataclasses.asdict(progress)
        )
        self._saver.save(state, description, occasion)
        self._saved_at = time.monotonic()
