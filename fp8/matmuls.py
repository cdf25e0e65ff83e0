"""The three matrix multiplies of a linear layer, and the casts that feed them.

    output          [m, n] = x [m, k]     @ weight [n, k].T
    input gradient  [m, k] = dy [m, n]    @ weight [n, k]
    weight gradient [n, k] = dy [m, n].T  @ x [m, k]

FP8 tensor cores want both operands contiguous along the summed dimension, so each of x, weight and dy is
needed once as it is and once transposed. `FP8Matmuls` and `PlainMatmuls` have the same methods, and a layer
is written once for both.

An optimizer can take charge of a weight by setting attributes on it:
- `fp8_users`, a set. Matmuls join it, and may then keep the weight's casts until it calls their `end_step`.
- `quantized`, a `ScaledTensor` that is the weight. The parameter itself then holds no values.
- `accumulate_grad`, a function that takes the gradient in autograd's place, and `grad_precision`, its dtype.
- `accumulate_with(add, *operands)`, which calls `add(total, overwrite, *operands)` to have the gradient added
  to a plain tensor of the weight's shape, or written over it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8 import delayed
from fp8.cast import quantize, quantize_both, quantize_transposed
from fp8.delayed import GRADIENT, INPUT, AmaxHistory
from fp8.formats import E4M3, Format
from fp8.gemm import gemm
from fp8.kernels.producers import Produced
from fp8.recipes import Recipe
from fp8.scaled_tensor import ScaledTensor

Source = Tensor | Produced  # only FP8Matmuls take the second
# Sees what is cast, by the operand's name, beside what it became.
Probe = Callable[[str, Tensor, ScaledTensor], None]
_OPERAND_NAMES = {INPUT: "input", GRADIENT: "gradient"}


class FP8Matmuls:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.amax: AmaxHistory | None = None
        self.probe: Probe | None = None
        self._casts: dict[bool, ScaledTensor] = {}  # by "is transposed"
        self._cast_of: tuple[int, int] | None = None

    def history(self, device: torch.device) -> AmaxHistory | None:
        """The state of delayed scaling, made at first use; None under the other recipes."""
        if self.recipe.name == "delayed" and (self.amax is None or self.amax.scale.device != device):
            self.amax = AmaxHistory(self.recipe, device)
        return self.amax

    def format(self, operand: int) -> Format:
        return E4M3 if operand == INPUT else self.recipe.gradient_format

    def cast(self, x: Source, operand: int, record: bool, out: ScaledTensor | None = None) -> ScaledTensor:
        """Casts `INPUT` or `GRADIENT`. Only with `record` does it count towards the next step's scale."""
        block = self.recipe.activation_block
        cast = quantize(x, self.format(operand), block, out=out, **self._scaling(x, operand, record))
        self._show(_OPERAND_NAMES[operand], x, cast, record)
        return cast

    def cast_both(
        self, x: Source, operand: int, record: bool, column_sums: Tensor | None = None
    ) -> tuple[ScaledTensor, ScaledTensor]:
        """Also the transposed operand, and into `column_sums` what a bias's gradient is."""
        block, scaling = self.recipe.activation_block, self._scaling(x, operand, record)
        cast, transposed = quantize_both(x, self.format(operand), block, column_sums=column_sums, **scaling)
        self._show(_OPERAND_NAMES[operand], x, cast, record)
        return cast, transposed

    def retile(self, x: Source | ScaledTensor, operand: int, scale: Tensor | None = None) -> ScaledTensor:
        """The transposed operand, from values that were already cast once, with `scale` if that was per tensor."""
        block = self.recipe.activation_block
        scale = x.scale if isinstance(x, ScaledTensor) and block is None else scale
        return quantize_transposed(x, self.format(operand), block, scale=scale)

    def output(
        self, x: ScaledTensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, training: bool
    ) -> Tensor:
        fast = self.recipe.name != "blockwise"
        return gemm(x, self._weight(weight, False, training), dtype, bias, fast_accumulate=fast)

    def input_grad(self, dy: ScaledTensor, weight: Tensor, dtype: torch.dtype, training: bool) -> Tensor:
        return gemm(dy, self._weight(weight, True, training), dtype)

    def weight_grad(self, dy_t: ScaledTensor, x_t: ScaledTensor, dtype: torch.dtype) -> Tensor:
        return gemm(dy_t, x_t, dtype)

    @property
    def cached_bytes(self) -> int:
        return sum(cast.nbytes for cast in self._casts.values())

    def drop_casts(self) -> None:
        self._casts = {}

    def end_step(self) -> None:
        """To be called when the weight has been updated."""
        self.drop_casts()
        if self.amax is not None:
            delayed.advance([self.amax])

    def _scaling(self, x: Source, operand: int, record: bool) -> dict[str, Any]:
        amax = self.history(x.device)
        if amax is None:
            return {}
        scaling = {"scale": amax.scale[operand]} if amax.known[operand] else {}
        return {**scaling, "amax": amax.observed[operand], "saturated": amax.saturated} if record else scaling

    def _weight(self, weight: Tensor, transposed: bool, training: bool) -> ScaledTensor:
        held: ScaledTensor | None = getattr(weight, "quantized", None)
        if held is not None and not transposed:
            return held
        # Optimizers that write through `.data` leave no trace on a tensor, so a cast is kept only for one
        # that has promised to say when it steps. Evaluation often swaps weights in the same way.
        users = None if torch.compiler.is_compiling() else getattr(weight, "fp8_users", None)
        if users is not None:
            users.add(self)
        if users is None or not (training and self.recipe.cache_weights):
            return self._cast_weight(weight, held, transposed, training)
        if self._cast_of != (identity := (weight.data_ptr(), weight._version)):
            self._casts, self._cast_of = {}, identity
        if transposed not in self._casts:
            self._casts[transposed] = self._cast_weight(weight, held, transposed, training)
        return self._casts[transposed]

    def _cast_weight(
        self, weight: Tensor, held: ScaledTensor | None, transposed: bool, show: bool
    ) -> ScaledTensor:
        block = self.recipe.weight_block
        if held is not None:
            return quantize_transposed(held, E4M3, block, scale=held.scale if block is None else None)
        if transposed:
            return quantize_transposed(weight.detach(), E4M3, block)
        cast = quantize(weight.detach(), E4M3, block)
        self._show("weight", weight, cast, show)
        return cast

    def _show(self, name: str, x: Source, cast: ScaledTensor, wanted: bool) -> None:
        if wanted and self.probe is not None:
            self.probe(name, x if isinstance(x, Tensor) else x.values(), cast)


class PlainMatmuls:
    """The same three products with no FP8. An operand's transposed form is a view."""

    def cast(self, x: Tensor, operand: int, record: bool) -> Tensor:
        return x

    def cast_both(
        self, x: Tensor, operand: int, record: bool, column_sums: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if column_sums is not None:
            torch.sum(x, 0, dtype=torch.float32, out=column_sums)
        return x, x.T

    def retile(self, x: Tensor, operand: int) -> Tensor:
        return x.T

    def output(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, training: bool
    ) -> Tensor:
        bias = None if bias is None else _widen(bias.to(dtype))
        return torch.nn.functional.linear(_widen(x), _widen(_values(weight, dtype)), bias).to(dtype)

    def input_grad(self, dy: Tensor, weight: Tensor, dtype: torch.dtype, training: bool) -> Tensor:
        return (_widen(dy) @ _widen(_values(weight, dtype))).to(dtype)

    def weight_grad(self, dy_t: Tensor, x_t: Tensor, dtype: torch.dtype) -> Tensor:
        """In `dtype`, or narrower if that is all the device's product gives."""
        product = _widen(dy_t) @ _widen(x_t).T
        return product.to(dtype) if product.dtype.itemsize > dtype.itemsize else product


def deliver_weight_grad(matmuls: Any, weight: Tensor, dy_t: Any, x_t: Any) -> Tensor | None:
    """Computes the weight's gradient. Returns it for autograd, unless an optimizer takes it directly."""
    accumulate = getattr(weight, "accumulate_grad", None)
    if accumulate is None:
        return matmuls.weight_grad(dy_t, x_t, weight.dtype)
    accumulate(matmuls.weight_grad(dy_t, x_t, weight.grad_precision))  # type: ignore[attr-defined]
    return None


def _values(weight: Tensor, dtype: torch.dtype) -> Tensor:
    held: ScaledTensor | None = getattr(weight, "quantized", None)
    return weight.to(dtype) if held is None else held.dequantize(dtype)


def _widen(x: Tensor) -> Tensor:
    # Without BF16 instructions a CPU multiplies BF16 up to 70 times slower than FP32, and sums in FP32 anyway.
    return x.float() if x.device.type == "cpu" and x.dtype.itemsize == 2 else x
