"""The products that torch runs on kernels of its own instead of cuBLAS: grouped ones, and some with a scale per row."""

import itertools

import torch

from simulated_gpu.products import microscales, round_up, widened
from simulated_gpu.registry import computes

aten = torch.ops.aten


@computes(aten._scaled_mm.default)
@computes(aten._scaled_mm.out)
def scaled_by_rows(self, mat2, scale_a, scale_b, bias, **unused):
    assert scale_a.shape == (self.shape[0], 1) and scale_b.shape == (1, mat2.shape[1])
    return [widened(self) @ widened(mat2) * scale_a * scale_b + (0 if bias is None else bias)]


@computes(aten._grouped_mm.default)
@computes(aten._scaled_grouped_mm.default)
def grouped(self, mat2, offs, scale_a=None, scale_b=None, **unused):
    """With a stack of matrices the groups divide the rows of `self`. With one matrix they divide the sums."""
    assert self.dim() == 2
    spans = list(itertools.pairwise([0, *offs.tolist()]))
    if mat2.dim() == 2:
        left, right = (_cut_along_k(x, scale, spans) for x, scale in ((self, scale_a), (mat2.T, scale_b)))
        return [torch.stack([a @ b.T for a, b in zip(left, right, strict=True)])]
    left = _cut_into_rows(self, scale_a, spans)
    right = [_values(b.T, None if scale_b is None else scale_b[group]) for group, b in enumerate(mat2)]
    unwritten = torch.full((self.shape[0] - spans[-1][1], mat2.shape[2]), torch.nan, device="cpu")
    return [torch.cat([*(a @ b.T for a, b in zip(left, right, strict=True)), unwritten])]


def _cut_into_rows(x, scale, spans):
    if scale is None:
        return [widened(x[start:end]) for start, end in spans]
    if scale.dtype == torch.float32:
        return [_values(x[start:end], scale[start:end]) for start, end in spans]
    return _microscaled([x[start:end] for start, end in spans], scale)


def _cut_along_k(x, scale, spans):
    parts = [x[:, start:end] for start, end in spans]
    if scale is None:
        return [widened(part) for part in parts]
    if scale.dtype == torch.float32:
        return [_values(part, own) for part, own in zip(parts, scale.view(len(parts), -1), strict=True)]
    return _microscaled(parts, scale)


def _microscaled(parts, scale):
    """Each part's scales are padded to whole tiles, and follow those of the part before."""
    sizes = [round_up(part.shape[0], 128) * round_up(part.shape[1], 128) // 32 for part in parts]
    scales = scale.reshape(-1)[: sum(sizes)].split(sizes)
    return [_values(part, own) for part, own in zip(parts, scales, strict=True)]


def _values(codes, scale):
    """Of [outer, k]."""
    if scale is None or not codes.numel():
        return widened(codes)
    if scale.dtype == torch.float32:
        return widened(codes) * scale.view(-1, 1)
    return widened(codes) * microscales(scale, *codes.shape)
