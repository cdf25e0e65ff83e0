"""Values for NVIDIA Apex's fused norms. Its own functions run first, with all their checks and allocations."""

import ctypes

import torch

from simulated_gpu import norms
from simulated_gpu.memory import view
from simulated_gpu.native import callback, simulator


def install(extension):
    for compute in (forward_affine, backward_affine, rms_forward_affine, rms_backward_affine):
        name = compute.__name__
        setattr(extension, name, with_values(getattr(extension, name), compute))


def with_values(real, compute):
    """`compute` takes the arguments of `real`, and returns what belongs in the tensors that `real` returns."""

    def call(*arguments):
        assert not torch.cuda.is_current_stream_capturing(), "Apex's kernels are not simulated in a graph"
        results = []

        @callback()
        def launch():
            results.extend(real(*arguments))

        @callback()
        def fill():
            values = compute(*(on_host(x) if torch.is_tensor(x) else x for x in arguments))
            for result, value in zip(results, values, strict=True):
                on_host(result, writes=True).copy_(value.reshape(result.shape))

        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        simulator.simulated_substitute(b"a norm of Apex", stream, launch, fill)
        return results

    return call


def on_host(x, writes=False):
    return view(x.data_ptr(), x.dtype, x.shape, x.stride(), writes)


def forward_affine(x, shape, gain, shift, eps):
    return norms.forward(x, gain, shift, eps, centered=True)


def backward_affine(dy, mean, rstd, x, shape, gain, shift, eps, memory_efficient):
    assert not memory_efficient, "`x` would be the output"
    return norms.backward(dy, x, gain, mean, rstd)


def rms_forward_affine(x, shape, gain, eps):
    y, _, rstd = norms.forward(x, gain, None, eps, centered=False)
    return y, rstd


def rms_backward_affine(dy, rstd, x, shape, gain, eps, memory_efficient):
    assert not memory_efficient, "`x` would be the output"
    return norms.backward(dy, x, gain, None, rstd)[:2]
