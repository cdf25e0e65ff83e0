"""LayerNorm and RMSNorm as a GPU computes them: in FP32, with FP32 statistics."""

import torch

from simulated_gpu.products import widened
from simulated_gpu.registry import computes

aten = torch.ops.aten


def forward(x, gain, shift, eps, centered):
    """The output, the mean and the rstd. Only the last dimension is normalized."""
    x = widened(x)
    mean = x.mean(-1, keepdim=True) * centered
    rstd = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    y = (x - mean) * rstd
    return y * (1 if gain is None else gain) + (0 if shift is None else shift), mean, rstd


def backward(dy, x, gain, mean, rstd):
    """The gradients of the input, the gain and the shift. Without a `mean` it is an RMSNorm."""
    dy, x = (widened(matrix).reshape(-1, x.shape[-1]) for matrix in (dy, x))
    rstd = rstd.reshape(-1, 1)
    normed = (x if mean is None else x - mean.reshape(-1, 1)) * rstd
    d_normed = dy if gain is None else dy * gain
    dx = d_normed - normed * (d_normed * normed).mean(1, keepdim=True)
    if mean is not None:
        dx -= d_normed.mean(1, keepdim=True)
    return dx * rstd, (dy * normed).sum(0), dy.sum(0)


@computes(aten.native_layer_norm.default)
def layer_norm(input, weight, bias, eps, normalized_shape):
    assert len(normalized_shape) == 1
    return forward(input, weight, bias, eps, centered=True)


@computes(aten.native_layer_norm_backward.default)
def layer_norm_backward(grad_out, input, weight, mean, rstd, **unused):
    return backward(grad_out, input, weight, mean, rstd)


@computes(aten._fused_rms_norm.default)
def rms_norm(input, weight, eps, normalized_shape):
    assert len(normalized_shape) == 1
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    y, _, rstd = forward(input, weight, None, eps, centered=False)
    return y, rstd


@computes(aten._fused_rms_norm_backward.default)
def rms_norm_backward(grad_out, input, weight, rstd, **unused):
    return backward(grad_out, input, weight, None, rstd)[:2]
