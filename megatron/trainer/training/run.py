"""One start of a run on one rank: joins the others, locks `--save`, checks that all have the same data, trains."""

import contextlib
from collections.abc import Iterator

from megatron.trainer.cluster import ranks
from megatron.trainer.cluster.attention_backend import stores_scores
from megatron.trainer.cluster.signals import StopRequests
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.engine import memory
from megatron.trainer.interface.script import Script
from megatron.trainer.storage.folder import Folder
from megatron.trainer.tokenizers.base import Tokenizer
from megatron.trainer.tokenizers.kinds import build_tokenizer
from megatron.trainer.training.agreeing import require_same_everywhere
from megatron.trainer.training.loop import Trainer


def join_and_train(
    script: Script, config: RunConfig, tokenizer: Tokenizer | None, stops: StopRequests
) -> None:
    # The lock outlasts `join`: a rank that fails holds it for as long as its threads might write.
    with (
        contextlib.ExitStack() as lock,
        ranks.join(config, stops.interruption) as rank,
        _memory_advice(config, rank),
    ):
        tokenizer = tokenizer or build_tokenizer(config.tokenizer)
        if rank.is_first and config.checkpoint.save is not None and not config.training.skip_train:
            lock.enter_context(Folder(config.checkpoint.save, "--save").locked())
        require_same_everywhere(
            {
                "the size of the vocabulary": tokenizer.vocab_size,
                "the objective": script.objective_name,
                "the callbacks": [type(callback).__name__ for callback in script.callbacks],
            }
        )
        trainer = Trainer(config, rank, tokenizer, stops, script)
        held_out = {
            split: [once.count for once in passes] for split, passes in trainer.datasets.passes.items()
        }
        require_same_everywhere(
            {
                "the fingerprint of the training data": trainer.datasets.fingerprint,
                "the count of held-out samples": held_out,
            }
        )
        if reason := next(filter(None, ranks.from_every_rank(stops.interruption())), None):
            trainer.console.notify(
                f"stopping before any step because of {reason}; there is nothing new to save"
            )
        else:
            trainer.run()


@contextlib.contextmanager
def _memory_advice(config: RunConfig, rank: ranks.Rank) -> Iterator[None]:
    # Asked now, while there is memory to ask with.
    is_unfused = stores_scores(config, rank.target, rank.device)
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if memory.is_out_of_memory(error):
            raise memory.out_of_memory(config, is_unfused) from error
        raise
