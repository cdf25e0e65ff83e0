"""The Newton-Schulz iteration, which brings a matrix's singular values near 1 and keeps its singular vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8.kernels.cpu_arithmetic import Arithmetic
from fp8.kernels.dispatch import kernels_for
from fp8.polynomials import Polynomial

USUAL_EPS = 1e-7


def orthogonalized(
    x: Tensor, polynomials: Sequence[Polynomial], scale: float = 1.0, eps: float = USUAL_EPS
) -> Tensor:
    """Each matrix of [batch, rows, cols], times `scale`. It iterates in the type of `x`, which it may overwrite.

    A matrix whose norm is below `eps` is not lifted all the way.
    """
    dtype = x.dtype
    if x.is_cpu and kernels_for(x.device).arithmetic == Arithmetic.FP32:
        x = x.float()  # torch's BF16 products would take up to 70 times as long
    # Row by row, since a CPU's one long sum can fall short, and a singular value above 1 would diverge.
    row_norms = torch.linalg.vector_norm(x, dim=2, keepdim=True, dtype=torch.float32)
    x.div_(torch.linalg.vector_norm(row_norms, dim=1, keepdim=True).clamp_(min=eps))
    is_tall = x.shape[1] > x.shape[2]
    for step, (a, b, c) in enumerate(polynomials, 1):
        gram = torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)  # the smaller of the two
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor = scale if step == len(polynomials) else 1.0
        left, right = (x, gram) if is_tall else (gram, x)
        x = torch.baddbmm(x, left, right, beta=a * factor, alpha=factor)
    return x.to(dtype)
