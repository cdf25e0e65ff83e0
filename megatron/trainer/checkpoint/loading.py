"""The checkpoint that a run starts from: finding a whole one, and filling the run's state from it."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from fp8.optim.placement import WeightBlock
from megatron.trainer.checkpoint import live_state
from megatron.trainer.checkpoint.base import Lineage
from megatron.trainer.checkpoint.compatibility import check_model
from megatron.trainer.checkpoint.growth import grown
from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.checkpoint.source import Source, find_source
from megatron.trainer.checkpoint.team import Team
from megatron.trainer.config.progress import Progress, Resumed
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.blocks.parameter import LORA_A, LORA_B, Role
from megatron.trainer.model.update_rules import rule_of
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.storage.files import Damaged, reading, retried
from megatron.trainer.storage.manifest import MANIFEST, Description, precision_name, typed
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText


class Loader:
    """Of a checkpoint that has passed its checksums. Every rank makes every call."""

    def __init__(
        self,
        lineage: Lineage,
        config: RunConfig,
        *,
        source: Source,
        team: Team,
        notify: Callable[[str], None],
    ) -> None:
        self.lineage = lineage
        self.checkpoint = checkpoint = lineage.checkpoint
        self.added_tokens = range(0)  # the run's ids that the checkpoint has not learned
        self.source = source
        self.resumed: Resumed | None = None  # None for a run that starts at iteration 0
        self._config = config
        self._team = team
        self._notify = notify
        saved = checkpoint.description
        if saved and saved.progress is not None and not source.weights_only:
            with reading(checkpoint.directory / MANIFEST):
                self.resumed = Resumed(typed(Progress, saved.progress), saved.arguments)

    @classmethod
    def find(cls, config: RunConfig, team: Team, notify: Callable[[str], None]) -> "Loader | None":
        """None for a run that starts from scratch."""
        source = team.first(lambda: retried(lambda: find_source(config.checkpoint, notify)))
        lineage = _first_whole(source, config.checkpoint.pretrained_checkpoint, team, notify)
        if lineage is None:
            return None
        if config.origin is None:
            raise UserError(
                f"{lineage.checkpoint.directory} could not be read when the flags were, so the run lacks its "
                "settings; start it again"
            )
        return cls(lineage, config, source=source, team=team, notify=notify)

    def check(self, run: Description) -> None:
        """Refuses tensors that are not those of the run's model and optimizer."""
        vocab_size = self.added_tokens.start or run.vocab_size
        self._team.first(lambda: check_model(self.checkpoint, run.model, vocab_size, self._notify))
        if self._loads_moments:
            self._team.first(lambda: self._check_rules(run))

    @property
    def _loads_moments(self) -> bool:
        is_wanted = not (self._config.checkpoint.no_load_optim or self._config.training.skip_train)
        return is_wanted and self.resumed is not None and self.checkpoint.has_moments

    def _check_rules(self, run: Description) -> None:
        checkpoint = self.checkpoint
        for entry in checkpoint.own_parameters(run.model, run.vocab_size):
            if entry.role == Role.BUFFER:
                continue
            saved, _ = checkpoint.form_of(entry.name)
            wanted = rule_of(entry, self._config.optimizer)
            if saved != wanted:
                raise UserError(
                    f"{checkpoint.directory} has {saved.name}'s state for {entry.name}, which these flags would "
                    f"update with {wanted.name}; leave --optimizer and --moe-router-skip-muon as they were, or add "
                    "--no-load-optim for one launch to start the optimizer afresh"
                )

    def load_weights(self, state: ModelState, run: Description, *, with_adapters: bool) -> None:
        """Otherwise the checkpoint's adapters are merged into its weights, and the state's stay as they are."""
        weights = self.lineage.weights() if with_adapters else self.lineage.merged_weights()
        if self.added_tokens:
            weights = grown(weights, self.added_tokens)

        def write(blocks: Sequence[WeightBlock]) -> None:
            stored = [block for block in blocks if with_adapters or not block.name.endswith((LORA_A, LORA_B))]
            live_state.load_weights(weights, stored, run.vocab_size, self.checkpoint.directory)

        faults: list[Exception] = []

        def write_frozen(blocks: Sequence[WeightBlock]) -> None:
            """A fault waits, since the ranks that share a weight still have its scale to agree on."""
            try:
                if not faults:
                    retried(lambda: write(blocks))
            except Exception as fault:
                faults.append(fault)

        def write_the_rest() -> None:
            if faults:
                raise faults[0]
            write(state.blocks())
            for name, buffer in state.buffers().items():
                buffer.copy_(weights[name].read(Box.whole(weights[name].shape)))

        for frozen in state.frozen:
            frozen.fill(write_frozen)
        self._team.each(lambda: retried(write_the_rest))

    def load(self, state: ModelState, run: Description) -> bool:
        """Returns whether the moments were among what it loaded."""
        checkpoint = self.checkpoint
        with_moments = self._loads_moments

        def fill() -> None:
            if with_moments:
                live_state.load_moments(checkpoint, state.moment_blocks())
            live_state.load_histories(checkpoint, state.amax_histories())

        self.load_weights(state, run, with_adapters=self.resumed is not None)
        if self.resumed:
            self._team.each(lambda: retried(fill))
        self._report(run)
        return with_moments

    def _report(self, run: Description) -> None:
        directory = self.checkpoint.directory
        saved = self.checkpoint.description
        if self.resumed is None or saved is None:
            self._notify(f"loaded the weights of {directory}; the optimizer and the data start afresh")
            if saved and saved.tuning.lora_rank:
                self._notify("its adapters are merged into those weights")
            if added := self.added_tokens:
                self._notify(
                    f"the vocabulary grows from {added.start:,} to {added.stop:,} tokens; each new row starts as the "
                    "mean of the others"
                )
            return
        self._notify(f"resumed from {directory}")
        if saved.layout != run.layout:
            self._notify(f"the checkpoint was saved at {saved.layout}, and is loaded at {run.layout}")
        before = precision_name(saved.precision)
        after = precision_name(run.precision)
        if before != after:
            self._notify(f"the checkpoint was saved in {before}; its state is converted for {after}")
        if self._config.training.skip_train:
            return
        if not self.checkpoint.has_moments:
            self._notify(
                "the checkpoint has no moments, as --no-save-optim asked: the optimizer starts afresh"
            )
        elif self._config.checkpoint.no_load_optim:
            self._notify("--no-load-optim: the optimizer starts afresh")


def _first_whole(
    source: Source, pretrained: str | None, team: Team, notify: Callable[[str], None]
) -> Lineage | None:
    """For a run that resumes, `pretrained` says where its base is."""
    if source.weights_only:
        with_base = functools.partial(Lineage, flag="")
    else:
        with_base = functools.partial(Lineage, moved_to=pretrained, flag="--pretrained-checkpoint")
    faults: list[str] = []
    for directory in source.candidates:
        if faults:
            notify(WarningText(f"damaged checkpoint: {faults[-1]}. Going back to {directory}"))
        try:
            return _open_and_verify(directory, with_base, team)
        except Damaged as fault:
            faults.append(str(fault))
    if faults:
        raise UserError("no checkpoint is whole: " + "; ".join(faults))
    return None


def _open_and_verify(directory: Path, with_base: Callable[[Checkpoint], Lineage], team: Team) -> Lineage:
    """The ranks share the checksums among them, so that checking reads each byte once in all."""
    opened = []  # `each` would send a result to rank 0, and every rank needs its own

    def work() -> None:
        opened.append(with_base(Checkpoint(directory)))
        opened[-1].verify(team.rank, team.size)

    team.each(lambda: retried(work))
    return opened[-1]
