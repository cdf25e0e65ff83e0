"""Device memory as CPU tensors, for work that is running on a stream."""

import ctypes

import torch

from simulated_gpu.native import simulator


def view(pointer, dtype, shape, strides=None, writes=False):
    """It counts as an access of the running work. Without `strides` it is contiguous."""
    strides = strides or torch.empty(shape, device="meta").stride()
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    simulator.simulated_access(pointer, span * dtype.itemsize, writes)
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(pointer)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
