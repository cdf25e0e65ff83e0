"""The three matrix multiplies of a linear layer without FP8."""

import torch
from torch import Tensor

from fp8.cast import new_partial_sums
from fp8.gemm import plain_gemm
from fp8.kernels.produce import materialize
from fp8.kernels.tensor_cores import target_of
from fp8.matmuls import Operand, Part, Source
from fp8.scaled_tensor import ScaledTensor
from fp8.target import Target
from fp8.weights import ManagedParameter, WeightCache


class PlainMatmuls(WeightCache[Tensor, torch.dtype]):
    """`Matmuls` with no FP8. A cast only computes its source, and the transposed form is a view."""

    def __init__(self, target: Target | None = None, cache_weights: bool = True) -> None:
        super().__init__(cache_weights)
        self.target = target

    def cast(self, x: Source, operand: int, record: bool) -> Tensor:
        return materialize(x)

    def cast_and_sum(
        self, x: Source, operand: int, record: bool, summed: bool
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(x, Tensor):
            return x, x.sum(0, keepdim=True, dtype=torch.float32) if summed else None
        sums = new_partial_sums(x.shape, x.device) if summed else None
        return materialize(x, sums), sums

    def cast_both(
        self, x: Source, operand: int, record: bool, summed: bool = False
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        values, sums = self.cast_and_sum(x, operand, record, summed)
        return values, values.T, sums

    def retile(self, x: Source | ScaledTensor, operand: int, scale: Tensor | None = None) -> Tensor:
        assert isinstance(x, Tensor)
        return x.T

    def output(
        self,
        x: Operand,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        training: bool,
        part: Part | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(x, Tensor)
        bias = None if bias is None else bias.detach().to(x.dtype)
        return self._product(x, self._values(weight, x.dtype, training), bias, dtype, part=part, out=out)

    def input_grad(
        self,
        dy: Operand,
        weight: Tensor,
        dtype: torch.dtype,
        training: bool,
        part: Part | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        return self._product(dy, self._values(weight, dtype, training).T, None, dtype, part=part, out=out)

    def weight_operand(self, weight: Tensor, transposed: bool, dtype: torch.dtype, training: bool) -> Tensor:
        values = self._values(weight, dtype, training)
        return values.T if transposed else values

    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: Operand, x_t: Operand) -> None:
        assert isinstance(dy_t, Tensor) and isinstance(x_t, Tensor)
        plain_gemm(dy_t, x_t, self._target(x_t), out=total, accumulate=not overwrite)

    def _product(
        self,
        a: Operand,
        b: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        part: Part | None,
        out: Tensor | None,
    ) -> Tensor:
        assert isinstance(a, Tensor)
        if part is None:
            return plain_gemm(a, b, self._target(a), bias, out=a.new_empty(len(a), len(b), dtype=dtype))
        if out is None:
            out = a.new_empty(*part.shape, b.shape[0], dtype=dtype)
        plain_gemm(a[part.start : part.stop], b, self._target(a), bias, out=part.rows_of(out))
        return out

    def _target(self, x: Tensor) -> Target:
        return self.target or target_of(x.device)

    def _values(self, weight: Tensor, dtype: torch.dtype, training: bool) -> Tensor:
        if type(weight) is ManagedParameter and weight.quantized is not None:
            # This is not cached, since the weight is held in FP8 to save memory.
            return weight.quantized.dequantize(dtype)
        return weight.detach() if weight.dtype == dtype else self._cached(weight, False, training, dtype)

    def _cast_weight(
        self, weight: Tensor, transposed: bool, out: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return weight.detach().to(dtype) if out is None else out.copy_(weight.detach())
