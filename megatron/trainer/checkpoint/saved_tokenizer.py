"""The copy of its tokenizer that a run's checkpoints get, from the run's own and the loaded checkpoint's."""

from collections.abc import Callable

import tokenizers

from megatron.trainer.checkpoint.loading import Loader
from megatron.trainer.checkpoint.same_tokenizer import check_same_tokenizer
from megatron.trainer.checkpoint.team import Team
from megatron.trainer.checkpoint.trained_template import files_with, require_same_template, templates_in
from megatron.trainer.checkpoint.writer import capture_tokenizer
from megatron.trainer.config.progress import Resumed
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.storage.files import retried
from megatron.trainer.storage.manifest import Description
from megatron.trainer.tokenizers.fingerprint import OF_BARE_IDS
from megatron.trainer.tokenizers.kinds import Tokenizer
from megatron.trainer.tokenizers.template_files import Templates


class SavedTokenizer:
    """Held in memory: the tokenizer's files may lie in a checkpoint that this run will delete."""

    def __init__(
        self, tokenizer: Tokenizer, config: RunConfig, team: Team, notify: Callable[[str], None]
    ) -> None:
        self.flags, self.files = team.first(lambda: capture_tokenizer(tokenizer))
        self.is_replacement = False  # whether the loaded checkpoint has another vocabulary
        self._trained_templates: Templates | None = None  # the loaded checkpoint's
        self._config = config
        self._team = team
        self._notify = notify

    def follow(self, loader: Loader, saved: Description, tokenizer: Tokenizer) -> None:
        """Refuses a tokenizer that does not suit the checkpoint, and keeps what only the checkpoint's files have.

        If `tokenizer` has tokens that the checkpoint has not learned, a new run's vocabulary grows. For a run that
        resumes, the tokenizer's `vocab_size` is lowered.
        """
        checkpoint = loader.checkpoint
        theirs = self._team.first(lambda: retried(checkpoint.read_tokenizer_files))
        self._team.first(
            lambda: check_same_tokenizer(
                checkpoint, tokenizer, self._config, source=loader.source, notify=self._notify
            )
        )
        if saved.trained_on_chats:
            self._trained_templates = templates_in(theirs)
        now = _vocabulary(self.files)
        before = _vocabulary(theirs)
        lacks_last_rows = tokenizer.special_ids.get("eod", 0) < saved.vocab_size < tokenizer.vocab_size
        is_known = (
            theirs and tokenizer.fingerprint != OF_BARE_IDS
        ) or self._config.checkpoint.override_checkpoint_args
        learned = saved.vocab_size
        if before and before < now:  # an import may have spare rows, which the added tokens take
            learned = min(learned, tokenizer.vocab_size - len(now - before))
        if loader.resumed is None and is_known and tokenizer.vocab_size > learned:
            loader.added_tokens = range(learned, tokenizer.vocab_size)
        if now and now == before:
            self._merge(theirs, tokenizer)
        elif before and before < now and lacks_last_rows and loader.resumed:
            self._notify(
                "the checkpoint has no rows for the tokenizer's last added tokens, so the data must lack them. "
                "A new run from it, with --pretrained-checkpoint, would add them"
            )
            tokenizer.vocab_size = saved.vocab_size
            self.files = theirs
        elif theirs:
            self.is_replacement = True
            if self._config.checkpoint.override_checkpoint_args and loader.source.weights_only:
                self._trained_templates = None  # a new tokenizer may lack their tokens

    def choose_templates(self, of_data: Templates | None, resumed: Resumed | None) -> Templates | None:
        """The data's chat templates, or else those that the weights know, or else the tokenizer's own."""
        trained = self._trained_templates
        before = resumed.arguments if resumed else {}
        if before.get("sft") or "train" in before.get("chat_splits", ()):
            if of_data and trained:
                require_same_template(of_data, trained, self._config)
        elif self._config.data.trains_on_chats:
            trained = None  # conversations that do not record a template are taken to have the tokenizer's
        return of_data or trained or templates_in(self.files)

    def set_templates(self, templates: Templates, source: str) -> None:
        """`source` says whose they are."""
        self.files = files_with(self.files, templates, source, self._notify)

    def _merge(self, theirs: dict[str, bytes], tokenizer: Tokenizer) -> None:
        """The checkpoint's files of the same vocabulary are kept: an import's also hold its chat template."""
        if tokenizer.chat_templates:  # a file of the checkpoint's would come before one in the settings
            theirs = {name: content for name, content in theirs.items() if "chat_template" not in name}
        self.files = theirs | self.files if tokenizer.has_own_settings else self.files | theirs


def _vocabulary(files: dict[str, bytes]) -> set[object]:
    """Versions of the library write one tokenizer.json in different ways."""
    if content := files.get("tokenizer/tokenizer.json"):
        return set(tokenizers.Tokenizer.from_buffer(content).get_vocab().items())
    return {content for name, content in files.items() if name == "tokenizer/tokenizer.model"}
