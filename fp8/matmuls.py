"""The three matrix multiplies of a linear layer, and the casts that feed them.

    output          [m, n] = x [m, k]     @ weight [n, k].T
    input gradient  [m, k] = dy [m, n]    @ weight [n, k]
    weight gradient [n, k] = dy [m, n].T  @ x [m, k]

FP8 tensor cores want both operands contiguous along the summed dimension, so each of x, weight and dy is
needed once as it is and once transposed. `FP8Matmuls` and `PlainMatmuls` are both `Matmuls`, and a layer
is written once for the two. Without a `target` they work for the device of their tensors.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypedDict

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fp8 import delayed
from fp8.cast import new_guess, new_partial_sums, quantize, quantize_both, quantize_transposed
from fp8.delayed import GRADIENT, INPUT, AmaxHistory
from fp8.formats import E4M3, Format, format_of
from fp8.gemm import gemm, reads_either_order
from fp8.kernels.heads import Heads
from fp8.kernels.operand import Block
from fp8.kernels.outliers import Outliers
from fp8.kernels.producers import Produced, put_together, taken_apart
from fp8.kernels.replay import replayed
from fp8.recipes import Recipe
from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import widened
from fp8.target import Target
from fp8.weights import ManagedParameter, WeightCache

Source = Tensor | Produced | Heads  # what a cast reads: values, or a description of how to compute them
Operand = Tensor | ScaledTensor  # what a GEMM reads
# Sees what is cast, by the operand's name, beside what it became.
Probe = Callable[[str, Tensor, ScaledTensor], None]
_OPERAND_NAMES = {INPUT: "input", GRADIENT: "gradient"}
_NO_SCALING = (None, None, None, None)  # see `FP8Matmuls._scaling`
# These are plain tuples, since one is made for every launch.
# Of a cast: the source's kind, the format's dtype, the block, whether it is packed, and whether it sums the columns.
# Its tensors end with those of `FP8Matmuls._scaling` and the input's outlier channels.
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


class Matmuls(Protocol):
    """One linear's casts and products. The products take only operands that the same object has cast.

    `operand` is `INPUT` or `GRADIENT`. Only with `record` does a cast count towards the next step's scale.
    """

    target: Target | None

    def cast(self, x: Source, operand: int, record: bool) -> Operand: ...

    def cast_and_sum(
        self, x: Source, operand: int, record: bool, summed: bool
    ) -> tuple[Operand, Tensor | None]:
        """If `summed`, also rows that add up to the sums of the columns, which are a bias's gradient."""

    def cast_both(
        self, x: Source, operand: int, record: bool, summed: bool = False
    ) -> tuple[Operand, Operand, Tensor | None]:
        """The same, with the operand's transpose between the two."""

    def retile(self, x: Source | ScaledTensor, operand: int, scale: Tensor | None = None) -> Operand:
        """The transposed operand, from values that were already cast once, with `scale` if that was per tensor."""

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
        """With a `part`, only that of the result is written: in `out`, or without it in a new tensor."""

    def input_grad(
        self,
        dy: Operand,
        weight: Tensor,
        dtype: torch.dtype,
        training: bool,
        part: Part | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...

    def weight_operand(self, weight: Tensor, transposed: bool, dtype: torch.dtype, training: bool) -> Operand:
        """What `output`, or `input_grad`, multiplies by."""

    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: Operand, x_t: Operand) -> None: ...


class FP8Matmuls(WeightCache[ScaledTensor, bool]):
    """`Matmuls` in FP8. A cast with one fresh scale guesses it; see `new_guess`.

    Outside a training step it does so only if `exclusive` promises that the layer never runs on two threads or
    streams at once.

    With `outlier_channels`, the forward GEMM's two operands are wider than the linear; see `fp8.kernels.outliers`.
    """

    def __init__(self, recipe: Recipe, target: Target | None = None, exclusive: bool = False) -> None:
        super().__init__(recipe.cache_weights)
        self.recipe = recipe
        self.target = target
        self.block = recipe.activation_block
        self.is_fast = recipe.scaling.fast_accumulate
        self.amax: AmaxHistory | None = None
        self.probe: Probe | None = None
        self.outlier_channels: Tensor | None = None  # int32, on the weight's device
        self.guesses: dict[tuple[int, torch.device], Tensor] = {}  # by operand and device
        self._exclusive = exclusive
        self.is_delayed = recipe.scaling.delayed
        self._formats = (E4M3, recipe.gradient_format)  # by operand
        self._packed = recipe.scaling.packed
        self._needs_no_transpose = target is not None and reads_either_order(target, recipe.weight_block)

    def __getstate__(self) -> dict[str, object]:
        """A copy starts without guesses, which may be stale."""
        return {**super().__getstate__(), "guesses": {}}

    def history(self, device: torch.device) -> AmaxHistory | None:
        """The state of delayed scaling, made at first use; None under the other recipes."""
        if self.is_delayed and (self.amax is None or self.amax.scale.device != device):
            self.amax = AmaxHistory(self.recipe, device)
        return self.amax

    def begin_pass(self, weight: Tensor, training: bool) -> None:
        amax = None if is_dynamo_compiling() else self.history(weight.device)
        if amax is not None and not amax.shared:
            amax.follow(weight, training)

    def input_width(self, cols: int) -> int:
        """Of the operand that an input of so many columns is cast to."""
        channels = self.outlier_channels
        return cols if channels is None else widened(cols, len(channels), self.block)

    def format(self, operand: int) -> Format:
        return self._formats[operand]

    def cast(self, x: Source, operand: int, record: bool) -> ScaledTensor:
        cast, _ = self.cast_and_sum(x, operand, record, summed=False)
        return cast

    def cast_and_sum(
        self, x: Source, operand: int, record: bool, summed: bool
    ) -> tuple[ScaledTensor, Tensor | None]:
        tensors, settings = self.cast_arguments(x, operand, record, summed)
        data, scale, sums = _cast(*tensors, settings=settings)
        cast = ScaledTensor.unchecked(data, scale, self.block)
        if record and self.probe is not None:
            self.send_to_probe(x, operand, cast)
        return cast, sums

    def cast_both(
        self, x: Source, operand: int, record: bool, summed: bool = False
    ) -> tuple[ScaledTensor, ScaledTensor, Tensor | None]:
        tensors, settings = self.cast_arguments(x, operand, record, summed)
        data, scale, data_t, scale_t, sums = _cast_both(*tensors, settings=settings)
        cast = ScaledTensor.unchecked(data, scale, self.block)
        if record and self.probe is not None:
            self.send_to_probe(x, operand, cast)
        return cast, ScaledTensor.unchecked(data_t, scale_t, self.block), sums

    def cast_arguments(
        self, x: Source, operand: int, record: bool, summed: bool
    ) -> tuple[tuple[Tensor | None, ...], CastSettings]:
        """All that a cast needs, as a `replayed` function takes it. `quantize_arguments` makes `quantize`'s of it."""
        kind, parts = taken_apart(x)
        scaling = _NO_SCALING if self.block is not None else self._scaling(parts[0].device, operand, record)
        channels = self.outlier_channels if operand == INPUT else None
        settings = kind, self._formats[operand].dtype, self.block, self._packed, summed
        return (*parts, *scaling, channels), settings

    def send_to_probe(self, x: Source, operand: int, cast: ScaledTensor) -> None:
        if self.probe is not None:
            exact = x if isinstance(x, Tensor) else x.values()
            self.probe(_OPERAND_NAMES[operand], exact, cast.first_columns(x.shape[-1]))

    def retile(self, x: Source | ScaledTensor, operand: int, scale: Tensor | None = None) -> ScaledTensor:
        format = self._formats[operand]
        block = self.block
        packed = self._packed
        if isinstance(x, ScaledTensor):
            return quantize_transposed(
                x, format, block, scale=x.scale if block is None else scale, packed=packed
            )
        kind, parts = taken_apart(x)
        data_t, scale_t = _cast_transposed(*parts, scale, settings=(kind, format.dtype, block, packed, False))
        return ScaledTensor.unchecked(data_t, scale_t, block)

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
        assert isinstance(x, ScaledTensor)
        cast = self.weight_operand(weight, False, dtype, training)
        settings = (dtype, self.is_fast, self.target), x.block, cast.block, part
        return _product(x.data, x.scale, cast.data, cast.scale, bias, out, settings=settings)

    def input_grad(
        self,
        dy: Operand,
        weight: Tensor,
        dtype: torch.dtype,
        training: bool,
        part: Part | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(dy, ScaledTensor)
        cast = self.weight_operand(weight, True, dtype, training)
        settings = (dtype, False, self.target), dy.block, cast.block, part
        return _product(dy.data, dy.scale, cast.data, cast.scale, None, out, settings=settings)

    def weight_operand(
        self, weight: Tensor, transposed: bool, dtype: torch.dtype, training: bool
    ) -> ScaledTensor:
        held = weight.quantized if type(weight) is ManagedParameter else None
        is_wider = self.outlier_channels is not None
        if transposed and (is_wider or not self._needs_no_transpose):
            # A frozen weight is held in FP8 to save memory, which a kept transpose would double.
            is_kept = training and (held is None or weight.requires_grad)
            cast = self._cached(weight, True, is_kept, False)
            return cast.rows(0, weight.shape[1]) if is_wider else cast
        cast = held or self._cached(weight, False, training, training and not transposed)
        return ScaledTensor.unchecked(cast.data.T, cast.scale) if transposed else cast

    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: Operand, x_t: Operand) -> None:
        assert isinstance(dy_t, ScaledTensor) and isinstance(x_t, ScaledTensor)
        if self.outlier_channels is not None:  # an operand that was gathered has their columns
            x_t = x_t.rows(0, total.shape[1])
        tensors = dy_t.data, dy_t.scale, x_t.data, x_t.scale, total
        _add_product(*tensors, blocks=(dy_t.block, x_t.block), overwrite=overwrite, target=self.target)

    def end_step(self) -> None:
        super().end_step()
        if self.amax is not None and not self.amax.history.is_meta:
            delayed.advance([self.amax])

    def _scaling(self, device: torch.device, operand: int, record: bool) -> tuple[Tensor | None, ...]:
        """`quantize`'s `scale`, `amax`, `saturated` and `guess`."""
        observed = saturated = guess = None
        if self.is_delayed and (amax := self.history(device)) is not None:
            if record:
                observed, saturated = amax.observed[operand], amax.saturated
            if amax.known[operand] and not amax.is_stale and (record or amax.training):
                return amax.scale[operand], observed, saturated, None
        if (record or self._exclusive) and not is_dynamo_compiling():
            guess = self.guesses.get((operand, device))
            if guess is None:
                guess = self.guesses[operand, device] = new_guess(device)
        return None, observed, saturated, guess

    def _cast_weight(
        self, weight: Tensor, transposed: bool, out: ScaledTensor | None, is_probed: bool
    ) -> ScaledTensor:
        block = self.recipe.weight_block
        packed = self._packed
        exact = weight.quantized if type(weight) is ManagedParameter else None
        if exact is None and transposed and block is None:
            exact = self._present_cast(weight)  # which has half the bytes to read, and its scale already
        if exact is not None and out is None:
            data, scale = _transposed_codes(exact.data, exact.scale, settings=(block, packed))
            return ScaledTensor.unchecked(data, scale, block)
        if exact is not None:
            return quantize_transposed(exact, E4M3, block, out=out, packed=packed)
        if transposed:
            return quantize_transposed(weight.detach(), E4M3, block, out=out, packed=packed)
        if out is None:
            data, scale = _weight_codes(weight.detach(), self.outlier_channels, settings=(block, packed))
            cast = ScaledTensor.unchecked(data, scale, block)
        else:
            outliers = weight_outliers(self.outlier_channels)
            cast = quantize(weight.detach(), E4M3, block, out=out, outliers=outliers)
        if is_probed and self.probe is not None:
            self.probe("weight", weight, cast.first_columns(weight.shape[1]))
        return cast


def weight_outliers(channels: Tensor | None) -> Outliers | None:
    """For the cast of a weight whose linear has these outlier channels."""
    return None if channels is None else Outliers(channels, residual_first=False)


class QuantizeArguments(TypedDict):
    x: Source
    format: Format
    block: Block | None
    packed: bool
    partial_sums: Tensor | None
    scale: Tensor | None
    amax: Tensor | None
    saturated: Tensor | None
    guess: Tensor | None
    outliers: Outliers | None


def quantize_arguments(tensors: Sequence[Tensor | None], settings: CastSettings) -> QuantizeArguments:
    kind, dtype, block, packed, summed = settings
    *parts, scale, amax, saturated, guess, channels = tensors
    x = put_together(kind, parts)
    return {
        "x": x,
        "format": format_of(dtype),
        "block": block,
        "packed": packed,
        "partial_sums": new_partial_sums(x.shape, x.device) if summed else None,
        "scale": scale,
        "amax": amax,
        "saturated": saturated,
        "guess": guess,
        "outliers": None if channels is None else Outliers(channels, residual_first=True),
    }


def multiply(
    x: ScaledTensor,
    weight: ScaledTensor,
    bias: Tensor | None,
    settings: ProductSettings,
    *,
    part: Part | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `FP8Matmuls.output` does, by a weight that has been cast."""
    dtype, is_fast, target = settings
    if part is None:
        return gemm(x, weight, dtype, bias, fast_accumulate=is_fast, target=target)
    if out is None:
        out = x.data.new_empty(*part.shape, weight.shape[0], dtype=dtype)
    rows = x.rows(part.start, part.stop)
    gemm(rows, weight, dtype, bias, fast_accumulate=is_fast, out=part.rows_of(out), target=target)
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
    *parts, scale = tensors
    x = put_together(kind, parts)
    qt = quantize_transposed(x, format_of(dtype), block, scale=scale, packed=packed)
    return qt.data, qt.scale


@replayed
def _weight_codes(
    weight: Tensor, channels: Tensor | None, *, settings: tuple[Block | None, bool]
) -> tuple[Tensor, Tensor]:
    block, packed = settings
    q = quantize(weight, E4M3, block, packed=packed, outliers=weight_outliers(channels))
    return q.data, q.scale


@replayed
def _transposed_codes(
    data: Tensor, scale: Tensor, *, settings: tuple[Block | None, bool]
) -> tuple[Tensor, Tensor]:
    block, packed = settings
    qt = quantize_transposed(ScaledTensor.unchecked(data, scale, block), E4M3, block, packed=packed)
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
    x = ScaledTensor.unchecked(a, a_scale, a_block)
    weight = ScaledTensor.unchecked(b, b_scale, b_block)
    return multiply(x, weight, bias, product, part=part, out=out)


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
    a_block, b_block = blocks
    left = ScaledTensor.unchecked(a, a_scale, a_block)
    right = ScaledTensor.unchecked(b, b_scale, b_block)
    gemm(left, right, total.dtype, out=total, accumulate=not overwrite, target=target)
