"""Convolutions, which the trainer lacks, but which a user of the library may have beside its linears."""

import torch

from simulated_gpu.products import widened
from simulated_gpu.registry import computes

aten = torch.ops.aten


@computes(aten.cudnn_convolution.default)
def convolution(self, weight, padding, stride, dilation, groups, **unused):
    no_padding = [0] * len(stride)
    x, weight = widened(self), widened(weight)
    return [aten.convolution(x, weight, None, stride, padding, dilation, False, no_padding, groups)]
