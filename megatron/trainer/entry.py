"""`pretrain_gpt.py` and `pretrain_bert.py`: checks the flags, then imports torch and trains."""

import os
import time

from megatron.trainer.config.run import RunConfig, parse_flags, parse_run
from megatron.trainer.data.tokenizers import build_tokenizer
from megatron.trainer.imports import heavy_imports
from megatron.trainer.stopping import StopRequests


def pretrain_gpt(argv: list[str]) -> None:
    pretrain(argv, "gpt")


def pretrain_bert(argv: list[str]) -> None:
    pretrain(argv, "bert")


def pretrain(argv: list[str], family: str) -> None:
    started = time.monotonic()
    if "--build-data-cache-only" in argv:
        _build_data_cache(parse_run(argv, family, world_size=_model_ranks(parse_flags(argv, family)[0])))
        return
    config = parse_run(argv, family, world_size=int(os.environ.get("WORLD_SIZE", 1)))
    stops = StopRequests(config, started)
    with stops.listening():
        # Alone, a wrong path is best reported at once. Among others, only when they can be told of it.
        tokenizer = build_tokenizer(config.tokenizer) if config.world_size == 1 else None
        with heavy_imports():
            from megatron.trainer.attempt import train
        train(config, tokenizer, stops)


def _model_ranks(values: dict) -> int:
    return values.get("tensor_model_parallel_size", 1) * values.get("pipeline_model_parallel_size", 1)


def _build_data_cache(config: RunConfig) -> None:
    with heavy_imports():
        from megatron.trainer.data.datasets import build_data_cache
    tokenizer, samples = build_tokenizer(config.tokenizer), config.samples_needed()
    print(build_data_cache(config.data, config.model, tokenizer, seed=config.training.seed, samples=samples))
