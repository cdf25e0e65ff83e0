"""How many queues the driver opens to the GPU. This module imports no torch."""

import os

from megatron.trainer.cluster.driver import is_blackwell_or_later
from megatron.trainer.config.parallel import ParallelConfig

_VARIABLE = "CUDA_DEVICE_MAX_CONNECTIONS"


def limit_connections(parallel: ParallelConfig) -> None:
    """With one queue, a collective of TP's starts before the GEMM that was issued to hide it.

    The driver reads the variable once, at the first CUDA call. Call this before importing torch: the packages
    that come with it make such calls as they are imported.
    """
    if _VARIABLE in os.environ or parallel.tensor_model_parallel_size == 1:
        return
    if parallel.fsdp_shards("grads"):  # whose transfers would hold up TP's
        return
    if not is_blackwell_or_later():  # where Megatron-LM no longer asks for it
        os.environ[_VARIABLE] = "1"
