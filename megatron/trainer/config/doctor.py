"""The flags that `megatron-fp8 doctor` has beside the trainer's."""

from dataclasses import dataclass

from megatron.trainer.config.flags import flag


@dataclass
class DoctorOptions:
    """Doctor."""

    check_kernels: bool = flag(False, "also compare every kernel and GEMM with its reference")
    message_size: int | None = flag(
        None, "values in a message, instead of the sizes that the trainer's flags give", at_least=1
    )
    repeats: int = flag(5, "timed runs of each operation, of which the best counts", at_least=1)
    slow_factor: float = flag(1.5, "a host is slow if it takes this many times the usual time", at_least=1.01)
    fail_on_slow_host: bool = flag(False, "count a slow host as a failure instead of a warning")
    json: bool = flag(False, "print one JSON object instead of the text")
