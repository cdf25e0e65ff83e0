"""`pretrain_gpt.py` and `pretrain_bert.py`: checks the flags, then imports torch and trains."""

import os
import time

from megatron.trainer.config.run import RunConfig, parse_flags, parse_run
from megatron.trainer.data.tokenizers import Tokenizer, build_tokenizer
from megatron.trainer.errors import UserError
from megatron.trainer.quiet import quiet_megatron
from megatron.trainer.stopping import StopRequests

# How long the other ranks of a host leave its first rank to report an error that they probably share.
_TURN_SECONDS = 10


def pretrain_gpt(argv: list[str]) -> None:
    pretrain(argv, "gpt")


def pretrain_bert(argv: list[str]) -> None:
    pretrain(argv, "bert")


def pretrain(argv: list[str], family: str) -> None:
    started = time.monotonic()
    try:
        values, _ = parse_flags(argv, family)
        if values.get("build_data_cache_only"):
            _build_data_cache(parse_run(argv, family, world_size=_model_ranks(values)))
            return
        config = parse_run(argv, family, world_size=int(os.environ.get("WORLD_SIZE", 1)))
        stops = StopRequests(config, started)
        with stops.listening():
            _train(config, build_tokenizer(config.tokenizer), stops)
    except UserError:
        # torchrun ends the others as soon as one rank exits, so a shared error is printed once.
        if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(_TURN_SECONDS)
        raise


def _train(config: RunConfig, tokenizer: Tokenizer, stops: StopRequests) -> None:
    with quiet_megatron():
        from fp8.comm import LinkError
        from megatron.trainer import memory, ranks
        from megatron.trainer.loop import Trainer
    try:
        with ranks.join(config) as rank:
            Trainer(config, rank, tokenizer, stops).run()
    except LinkError as error:
        raise UserError(f"a rank died or froze: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if memory.is_out_of_memory(error):
            raise memory.out_of_memory(config) from error
        raise


def _model_ranks(values: dict) -> int:
    return values.get("tensor_model_parallel_size", 1) * values.get("pipeline_model_parallel_size", 1)


def _build_data_cache(config: RunConfig) -> None:
    with quiet_megatron():
        from megatron.trainer.data.datasets import build_data_cache
    tokenizer, samples = build_tokenizer(config.tokenizer), config.samples_needed()
    print(build_data_cache(config.data, config.model, tokenizer, seed=config.training.seed, samples=samples))
