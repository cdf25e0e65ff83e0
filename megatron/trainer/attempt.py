"""One start of a run on one rank: joins the others, locks `--save`, checks that all have the same data, trains."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from fp8.comm.hosts import host_name
from megatron.trainer import memory, ranks
from megatron.trainer.agreement import require_same
from megatron.trainer.config.run import RunConfig
from megatron.trainer.data.tokenizers import Tokenizer, build_tokenizer
from megatron.trainer.loop import Trainer
from megatron.trainer.save_lock import lock_save_folder
from megatron.trainer.stopping import StopRequests


def train(config: RunConfig, tokenizer: Tokenizer | None, stops: StopRequests) -> None:
    # The lock outlasts `join`: a rank that fails holds it for as long as its threads might write.
    with (
        contextlib.ExitStack() as lock,
        ranks.join(config, stops.interruption) as rank,
        _memory_advice(config),
    ):
        tokenizer = tokenizer or build_tokenizer(config.tokenizer)
        if rank.is_first and config.checkpoint.save is not None and not config.training.skip_train:
            lock.enter_context(lock_save_folder(config.checkpoint.save, config.notices.append))
        _require_same({"the size of the vocabulary": tokenizer.vocab_size})
        trainer = Trainer(config, rank, tokenizer, stops)
        _require_same({"the fingerprint of the training data": trainer.datasets.fingerprint})
        if reason := next(filter(None, _gather(stops.interruption())), None):
            trainer.console.notify(
                f"stopping before any step because of {reason}; there is nothing new to save"
            )
        else:
            trainer.run()


def _require_same(facts: dict[str, Any]) -> None:
    everyone, hosts = zip(*_gather((facts, host_name())), strict=True)
    require_same(everyone, hosts)


def _gather(own: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


@contextlib.contextmanager
def _memory_advice(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if memory.is_out_of_memory(error):
            raise memory.out_of_memory(config) from error
        raise
