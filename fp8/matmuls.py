"""The three matrix multiplies of a linear layer, and the casts that feed them.

    output          [m, n] = x [m, k]     @ weight [n, k].T
    input gradient  [m, k] = dy [m, n]    @ weight [n, k]
    weight gradient [n, k] = dy [m, n].T  @ x [m, k]

FP8 tensor cores want both operands contiguous along the summed dimension, so each of x, weight and dy is
needed once as it is and once transposed. `FP8Matmuls` and `PlainMatmuls` have the same methods, and a layer
is written once for both. Without a `target` they work for the device of their tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8 import delayed
from fp8.cast import new_guess, new_partial_sums, quantize, quantize_both, quantize_transposed
from fp8.delayed import GRADIENT, INPUT, AmaxHistory
from fp8.formats import E4M3, Format
from fp8.gemm import gemm
from fp8.kernels.heads import Heads
from fp8.kernels.producers import Produced
from fp8.recipes import Recipe
from fp8.scaled_tensor import ScaledTensor
from fp8.target import Target
from fp8.weights import ManagedParameter, WeightCache, deliver_weight_grad

__all__ = ["FP8Matmuls", "Probe", "Source", "deliver_weight_grad"]

Source = Tensor | Produced | Heads
# Sees what is cast, by the operand's name, beside what it became.
Probe = Callable[[str, Tensor, ScaledTensor], None]
_OPERAND_NAMES = {INPUT: "input", GRADIENT: "gradient"}


class FP8Matmuls(WeightCache):
    """Casts with one fresh scale guess it; see `new_guess`. Unless `exclusive` promises that the layer never runs
    on two threads or streams at once, only a training step's do.
    """

    def __init__(self, recipe: Recipe, target: Target | None = None, exclusive: bool = False) -> None:
        super().__init__(recipe.cache_weights)
        self.recipe, self.target, self._exclusive = recipe, target, exclusive
        self.amax: AmaxHistory | None = None
        self.probe: Probe | None = None
        self.guesses: dict[tuple[int, torch.device], Tensor] = {}  # by operand and device
        self._is_delayed, self._is_fast = recipe.scaling.delayed, recipe.scaling.fast_accumulate
        self.block, self._formats = recipe.activation_block, (E4M3, recipe.gradient_format)
        self._packed = recipe.scaling.packed

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy starts without guesses and casts, which may be stale. An older pickle lacks some attributes."""
        FP8Matmuls.__init__(self, state["recipe"])
        self.__dict__.update(state, guesses={}, _casts={})

    def history(self, device: torch.device) -> AmaxHistory | None:
        """The state of delayed scaling, made at first use; None under the other recipes."""
        if self._is_delayed and (self.amax is None or self.amax.scale.device != device):
            self.amax = AmaxHistory(self.recipe, device)
        return self.amax

    def begin_pass(self, weight: Tensor, training: bool) -> None:
        amax = None if torch.compiler.is_dynamo_compiling() else self.history(weight.device)
        if amax is not None and not amax.shared:
            amax.follow(weight, training)

    def format(self, operand: int) -> Format:
        return self._formats[operand]

    def new_sums(self, x: Source) -> Tensor:
        """Room for a cast's `partial_sums`: rows that add up to the sums of the columns, a bias's gradient."""
        return new_partial_sums(x.shape, x.device)

    def cast(
        self,
        x: Source,
        operand: int,
        record: bool,
        out: ScaledTensor | None = None,
        partial_sums: Tensor | None = None,
    ) -> ScaledTensor:
        """Casts `INPUT` or `GRADIENT`. Only with `record` does it count towards the next step's scale."""
        scaling = self._scaling(x, operand, record)
        cast = quantize(x, self._formats[operand], self.block, out=out, partial_sums=partial_sums, **scaling)
        if record and self.probe is not None:
            self.probe(_OPERAND_NAMES[operand], x if isinstance(x, Tensor) else x.values(), cast)
        return cast

    def cast_both(
        self,
        x: Source,
        operand: int,
        record: bool,
        column_sums: Tensor | None = None,
        partial_sums: Tensor | None = None,
    ) -> tuple[ScaledTensor, ScaledTensor]:
        """Also the transposed operand."""
        options = self._scaling(x, operand, record)
        options.update(column_sums=column_sums, partial_sums=partial_sums)
        cast, transposed = quantize_both(x, self._formats[operand], self.block, **options)
        if record and self.probe is not None:
            self.probe(_OPERAND_NAMES[operand], x if isinstance(x, Tensor) else x.values(), cast)
        return cast, transposed

    def retile(self, x: Source | ScaledTensor, operand: int, scale: Tensor | None = None) -> ScaledTensor:
        """The transposed operand, from values that were already cast once, with `scale` if that was per tensor."""
        scale = x.scale if isinstance(x, ScaledTensor) and self.block is None else scale
        return quantize_transposed(x, self._formats[operand], self.block, scale=scale, packed=self._packed)

    def output(
        self,
        x: ScaledTensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        training: bool,
        out: Tensor | None = None,
    ) -> Tensor:
        held = weight.quantized if type(weight) is ManagedParameter else None
        cast = held or self._cached(weight, False, training, training)
        return gemm(x, cast, dtype, bias, self._is_fast, out=out, target=self.target)

    def input_grad(
        self, dy: ScaledTensor, weight: Tensor, dtype: torch.dtype, training: bool, out: Tensor | None = None
    ) -> Tensor:
        return gemm(dy, self._cached(weight, True, training, False), dtype, out=out, target=self.target)

    def weight_operand(
        self, weight: Tensor, transposed: bool, dtype: torch.dtype, training: bool
    ) -> ScaledTensor:
        """What `output`, or `input_grad`, multiplies by."""
        held = weight.quantized if type(weight) is ManagedParameter and not transposed else None
        return held or self._cached(weight, transposed, training, training and not transposed)

    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: ScaledTensor, x_t: ScaledTensor) -> None:
        gemm(dy_t, x_t, total.dtype, out=total, accumulate=not overwrite, target=self.target)

    def end_step(self) -> None:
        super().end_step()
        if self.amax is not None and not self.amax.history.is_meta:
            delayed.advance([self.amax])

    def _scaling(self, x: Source, operand: int, record: bool) -> dict[str, Any]:
        if self.block is not None:
            return {"packed": self._packed}
        device = x.device
        scaling: dict[str, Any] = {}
        if self._is_delayed and (amax := self.history(device)) is not None:
            if record:
                scaling.update(amax=amax.observed[operand], saturated=amax.saturated)
            if amax.known[operand] and not amax.is_stale and (record or amax.training):
                return {**scaling, "scale": amax.scale[operand]}
        if (record or self._exclusive) and not torch.compiler.is_dynamo_compiling():
            if (guess := self.guesses.get((operand, device))) is None:
                guess = self.guesses[operand, device] = new_guess(device)
            scaling["guess"] = guess
        return scaling

    def _cast_weight(self, weight: Tensor, transposed: bool, out: Any, show: bool) -> ScaledTensor:
        block, packed = self.recipe.weight_block, self._packed
        if type(weight) is ManagedParameter and (held := weight.quantized) is not None:
            return quantize_transposed(
                held, E4M3, block, scale=held.scale if block is None else None, out=out, packed=packed
            )
        if transposed:
            return quantize_transposed(weight.detach(), E4M3, block, out=out, packed=packed)
        cast = quantize(weight.detach(), E4M3, block, out=out, packed=packed)
        if show and self.probe is not None:
            self.probe("weight", weight, cast)
        return cast
