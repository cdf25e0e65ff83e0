"""Muon's one moment, in FP32 or in one byte.

The compact form is an int8 for each value, with a power of two as the scale of each 128 in a row. Orthogonalization
lifts a matrix's faint directions as high as its strong ones, and its rounding errors with them. So equal steps suit
it better than E4M3's, which are coarse for the largest values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.kernels.muon import advance_momentum, exponents_for, scales_of
from fp8.kernels.operand import SEGMENT, block_count, signed_key


class Momentum(NamedTuple):
    values: Tensor  # [rows, cols]: FP32, or int8 codes
    exponents: Tensor | None = None  # uint8 [rows, ceil(cols / 128)]; a scale is 2^(exponent - 127)

    @classmethod
    def zeros(cls, shape: Sequence[int], device: torch.device, compact: bool) -> "Momentum":
        rows, cols = shape
        if not compact:
            return cls(torch.zeros(rows, cols, device=device))
        exponents = torch.zeros(rows, block_count(cols, SEGMENT), dtype=torch.uint8, device=device)
        return cls(torch.zeros(rows, cols, dtype=torch.int8, device=device), exponents)

    @classmethod
    def of(cls, m: Tensor, compact: bool) -> "Momentum":
        """A copy, rounded to nearest. What `decoded` gave comes back exactly, even through BF16."""
        m = m.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not compact:
            return cls(m)
        exponents = exponents_for(m)
        codes = m.nan_to_num_(0, 0, 0).div_(scales_of(exponents, m.shape[1])).round_()
        return cls(codes.to(torch.int8), exponents)

    def decoded(self) -> Tensor:
        """In FP32."""
        if self.exponents is None:
            return self.values
        return self.values * scales_of(self.exponents, self.values.shape[1])

    def advance(
        self,
        grad: Tensor,
        direction: Tensor,
        *,
        beta: float,
        nesterov: bool,
        key: int,
        grad_scale: float = 1.0,
    ) -> None:
        """Averages `grad * grad_scale` in, and writes what is to be orthogonalized into `direction`.

        Codes are rounded stochastically, by `key` and their place. The direction is taken before that rounding.
        """
        lookahead = 1.0 - beta if nesterov else 0.0
        advance_momentum(
            grad, self.values, self.exponents, direction, signed_key(key), grad_scale, 1.0 - beta, lookahead
        )
