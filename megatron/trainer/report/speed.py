"""How fast a step was: in tokens, in FLOPs, and as a share of the GPUs' peak."""

import functools

from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.costs import flops_per_token
from megatron.trainer.model.gpus import peak_tflops
from megatron.trainer.report.metrics import Row
from megatron.trainer.tuning.table import Tuning


class Speedometer:
    """`mfu` is the model's FLOPs a second, without recomputation, over the dense BF16 peak of all the GPUs.

    The peak is BF16's whatever the run's precision, so that a faster run has a higher share. With FP8 it can pass 1.
    """

    def __init__(self, config: RunConfig, vocab_size: int, device_name: str) -> None:
        self._config = config
        self._peak_tflops = peak_tflops(device_name)
        self._flops_per_token = functools.cache(functools.partial(flops_per_token, config.model, vocab_size))
        self._spared_flops = Tuning(config.model, config.tuning).spared_flops_per_token(vocab_size)

    def fields(self, samples: int, length: int, seconds: float) -> Row:
        """For the step's row. `length` is that of the pieces into which a curriculum cuts each sample."""
        config = self._config
        tokens_per_second = samples * config.model.seq_length / seconds
        flops = self._flops_per_token(length) - self._spared_flops
        tflops_per_rank = flops * tokens_per_second / config.world_size / 1e12
        row = {"step_seconds": seconds, "tokens_per_second": tokens_per_second}
        if config.logging.log_throughput:
            row["tflops_per_rank"] = tflops_per_rank
        if self._peak_tflops is not None:
            row["mfu"] = tflops_per_rank / self._peak_tflops
        return row
