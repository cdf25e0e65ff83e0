"""The three matrix multiplies of a linear layer, and the casts that feed them.

    output          [m, n] = x [m, k]     @ weight [n, k].T
    input gradient  [m, k] = dy [m, n]    @ weight [n, k]
    weight gradient [n, k] = dy [m, n].T  @ x [m, k]

FP8 tensor cores want both operands contiguous along the summed dimension, so each of x, weight and dy is
needed once as it is and once transposed. `FP8Matmuls` and `PlainMatmuls` have the same methods, and a layer
is written once for both. Without a `target` they work for the device of their tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fp8 import delayed
from fp8.cast import new_guess, new_partial_sums, quantize, quantize_both, quantize_transposed
from fp8.delayed import GRADIENT, INPUT, AmaxHistory
from fp8.formats import E4M3, Format, format_of
from fp8.gemm import gemm
from fp8.kernels.heads import Heads
from fp8.kernels.operand import Block
from fp8.kernels.producers import Produced, put_together, taken_apart
from fp8.kernels.replay import replayed
from fp8.recipes import Recipe
from fp8.scaled_tensor import ScaledTensor
from fp8.target import Target
from fp8.weights import ManagedParameter, WeightCache, deliver_weight_grad

__all__ = [
    "CastSettings",
    "FP8Matmuls",
    "Part",
    "Probe",
    "ProductSettings",
    "Source",
    "deliver_weight_grad",
    "multiply",
    "quantize_arguments",
]

Source = Tensor | Produced | Heads
# Sees what is cast, by the operand's name, beside what it became.
Probe = Callable[[str, Tensor, ScaledTensor], None]
_OPERAND_NAMES = {INPUT: "input", GRADIENT: "gradient"}
_SCALING, _NO_SCALING = ("scale", "amax", "saturated", "guess"), (None,) * 4
# These are plain tuples, since one is made for every launch.
# Of a cast: the source's kind, the format's dtype, the block, whether it is packed, and whether it sums the columns.
CastSettings = tuple[int | None, torch.dtype, Block | None, bool, bool]
# Of a GEMM: the result's dtype, whether it accumulates fast, and the target.
ProductSettings = tuple[torch.dtype, bool, Target | None]


class Part(NamedTuple):
    """Of a product: rows [start, stop) of the operand give the rows of the result from `to` on.

    The result has `shape`, which the product's columns follow. All those dimensions count as its rows.
    """

    start: int
    stop: int
    to: int
    shape: tuple[int, ...]

    def rows_of(self, out: Tensor) -> Tensor:
        return out.flatten(0, -2)[self.to : self.to + self.stop - self.start]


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
        self._is_delayed, self.is_fast = recipe.scaling.delayed, recipe.scaling.fast_accumulate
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
        amax = None if is_dynamo_compiling() else self.history(weight.device)
        if amax is not None and not amax.shared:
            amax.follow(weight, training)

    def format(self, operand: int) -> Format:
        return self._formats[operand]

    def cast(self, x: Source, operand: int, record: bool) -> ScaledTensor:
        """Casts `INPUT` or `GRADIENT`. Only with `record` does it count towards the next step's scale."""
        return self.cast_and_sum(x, operand, record, summed=False)[0]

    def cast_and_sum(
        self, x: Source, operand: int, record: bool, summed: bool
    ) -> tuple[ScaledTensor, Tensor | None]:
        """If `summed`, also rows that add up to the sums of the columns, which are a bias's gradient."""
        tensors, settings = self.cast_arguments(x, operand, record, summed)
        data, scale, sums = _cast(*tensors, settings=settings)
        cast = ScaledTensor.unchecked(data, scale, self.block)
        if record and self.probe is not None:
            self.show(x, operand, cast)
        return cast, sums

    def cast_both(
        self, x: Source, operand: int, record: bool, summed: bool = False
    ) -> tuple[ScaledTensor, ScaledTensor, Tensor | None]:
        """The operand, the transposed operand, and those sums."""
        tensors, settings = self.cast_arguments(x, operand, record, summed)
        data, scale, data_t, scale_t, sums = _cast_both(*tensors, settings=settings)
        cast = ScaledTensor.unchecked(data, scale, self.block)
        if record and self.probe is not None:
            self.show(x, operand, cast)
        return cast, ScaledTensor.unchecked(data_t, scale_t, self.block), sums

    def cast_arguments(
        self, x: Source, operand: int, record: bool, summed: bool
    ) -> tuple[tuple[Tensor | None, ...], CastSettings]:
        """All that a cast needs, as a `replayed` function takes it. `quantize_arguments` makes `quantize`'s of it."""
        kind, parts = taken_apart(x)
        scaling = _NO_SCALING if self.block is not None else self._scaling(parts[0].device, operand, record)
        return (*parts, *scaling), (kind, self._formats[operand].dtype, self.block, self._packed, summed)

    def show(self, x: Source, operand: int, cast: ScaledTensor) -> None:
        if self.probe is not None:
            self.probe(_OPERAND_NAMES[operand], x if isinstance(x, Tensor) else x.values(), cast)

    def retile(self, x: Source | ScaledTensor, operand: int, scale: Tensor | None = None) -> ScaledTensor:
        """The transposed operand, from values that were already cast once, with `scale` if that was per tensor."""
        format, block, packed = self._formats[operand], self.block, self._packed
        if isinstance(x, ScaledTensor):
            return quantize_transposed(
                x, format, block, scale=x.scale if block is None else scale, packed=packed
            )
        kind, parts = taken_apart(x)
        data_t, scale_t = _cast_transposed(*parts, scale, settings=(kind, format.dtype, block, packed, False))
        return ScaledTensor.unchecked(data_t, scale_t, block)

    def output(
        self,
        x: ScaledTensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        training: bool,
        part: Part | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """With a `part`, only that of the result is written: in `out`, or without it in a new tensor."""
        held = weight.quantized if type(weight) is ManagedParameter else None
        cast = held or self._cached(weight, False, training, training)
        settings = (dtype, self.is_fast, self.target), x.block, cast.block, part
        return _product(x.data, x.scale, cast.data, cast.scale, bias, out, settings=settings)

    def input_grad(
        self,
        dy: ScaledTensor,
        weight: Tensor,
        dtype: torch.dtype,
        training: bool,
        part: Part | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        cast = self._cached(weight, True, training, False)
        settings = (dtype, False, self.target), dy.block, cast.block, part
        return _product(dy.data, dy.scale, cast.data, cast.scale, None, out, settings=settings)

    def weight_operand(
        self, weight: Tensor, transposed: bool, dtype: torch.dtype, training: bool
    ) -> ScaledTensor:
        """What `output`, or `input_grad`, multiplies by."""
        held = weight.quantized if type(weight) is ManagedParameter and not transposed else None
        return held or self._cached(weight, transposed, training, training and not transposed)

    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: ScaledTensor, x_t: ScaledTensor) -> None:
        tensors = dy_t.data, dy_t.scale, x_t.data, x_t.scale, total
        _add_product(*tensors, blocks=(dy_t.block, x_t.block), overwrite=overwrite, target=self.target)

    def end_step(self) -> None:
        super().end_step()
        if self.amax is not None and not self.amax.history.is_meta:
            delayed.advance([self.amax])

    def _scaling(self, device: torch.device, operand: int, record: bool) -> tuple[Tensor | None, ...]:
        """The arguments of `quantize` that `_SCALING` names."""
        observed = saturated = guess = None
        if self._is_delayed and (amax := self.history(device)) is not None:
            if record:
                observed, saturated = amax.observed[operand], amax.saturated
            if amax.known[operand] and not amax.is_stale and (record or amax.training):
                return amax.scale[operand], observed, saturated, None
        if (record or self._exclusive) and not is_dynamo_compiling():
            guess = self.guesses.get((operand, device))
            if guess is None:
                guess = self.guesses[operand, device] = new_guess(device)
        return None, observed, saturated, guess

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


def quantize_arguments(tensors: Sequence[Any], settings: CastSettings) -> dict[str, Any]:
    kind, dtype, block, packed, summed = settings
    x = put_together(kind, tensors[: -len(_SCALING)])
    arguments = {"x": x, "format": format_of(dtype), "block": block, "packed": packed}
    arguments["partial_sums"] = new_partial_sums(x.shape, x.device) if summed else None
    for name, tensor in zip(_SCALING, tensors[-len(_SCALING) :], strict=True):
        arguments[name] = tensor
    return arguments


def multiply(
    x: ScaledTensor,
    weight: ScaledTensor,
    bias: Tensor | None,
    settings: ProductSettings,
    part: Part | None,
    out: Tensor | None,
) -> Tensor:
    """As `FP8Matmuls.output` does, by a weight that has been cast."""
    dtype, is_fast, target = settings
    if part is None:
        return gemm(x, weight, dtype, bias, is_fast, target=target)
    if out is None:
        out = x.data.new_empty(*part.shape, weight.shape[0], dtype=dtype)
    gemm(x.rows(part.start, part.stop), weight, dtype, bias, is_fast, out=part.rows_of(out), target=target)
    return out


@replayed
def _cast(*tensors: Tensor | None, settings: CastSettings) -> tuple[Tensor, Tensor, Tensor | None]:
    arguments = quantize_arguments(tensors, settings)
    q = quantize(**arguments)
    return q.data, q.scale, arguments["partial_sums"]


@replayed
def _cast_both(
    *tensors: Tensor | None, settings: CastSettings
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    arguments = quantize_arguments(tensors, settings)
    q, qt = quantize_both(**arguments)
    return q.data, q.scale, qt.data, qt.scale, arguments["partial_sums"]


@replayed
def _cast_transposed(*tensors: Tensor | None, settings: CastSettings) -> tuple[Tensor, Tensor]:
    kind, dtype, block, packed, _ = settings
    x, scale = put_together(kind, tensors[:-1]), tensors[-1]
    qt = quantize_transposed(x, format_of(dtype), block, scale=scale, packed=packed)
    return qt.data, qt.scale


@replayed
def _product(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    *,
    settings: tuple[ProductSettings, Block | None, Block | None, Part | None],
) -> Tensor:
    product, a_block, b_block, part = settings
    x, weight = ScaledTensor.unchecked(a, a_scale, a_block), ScaledTensor.unchecked(b, b_scale, b_block)
    return multiply(x, weight, bias, product, part, out)


@replayed
def _add_product(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    total: Tensor,
    *,
    blocks: tuple[Block | None, Block | None],
    overwrite: bool,
    target: Target | None,
) -> None:
    left, right = ScaledTensor.unchecked(a, a_scale, blocks[0]), ScaledTensor.unchecked(b, b_scale, blocks[1])
    gemm(left, right, total.dtype, out=total, accumulate=not overwrite, target=target)
