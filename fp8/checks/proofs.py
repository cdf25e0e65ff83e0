"""Quick comparisons of single native kernels with their references, for the start of a run.

A case is a kernel's arguments on the CPU. The kernel gets copies on the device, the reference the originals, and
afterwards all of them must agree. No case needs another kernel, so a failure names the one at fault.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from fp8.cast import new_guess, new_partial_sums
from fp8.formats import E4M3, E5M2, Format
from fp8.kernels import (
    attention,
    casts,
    decoding,
    experts,
    gradients,
    heads,
    messages,
    muon,
    produce,
    product,
    residual,
    shards,
    statistics,
    update,
    vocabulary,
)
from fp8.kernels.cast_results import Results
from fp8.kernels.dispatch import kernels_for
from fp8.kernels.launch import Kernel, flattened
from fp8.kernels.operand import PACKED, RUN_BLOCKS, SEGMENT, WHOLE, Block, Operand, block_count, scale_shape
from fp8.kernels.packing import packed_scales
from fp8.kernels.producers import Produced, Production
from fp8.kernels.saved import new_saved
from fp8.scaling import widened

Arguments = tuple[object, ...]  # in the order of a kernel's schema
_RAGGED = 21, 144
_WHOLE_TILES = 384, 256  # which have CUDA kernels of their own
_NORM_ROWS = 21
_NORM_WIDTHS = 259, 600  # the second has a CUDA kernel of its own


class Example(NamedTuple):
    """What a run's kernels will be given. `blocks` are those of its casts."""

    dtype: torch.dtype = torch.bfloat16
    blocks: tuple[Block | None, ...] = (None,)
    gradient_format: Format = E5M2
    activation: Production = Production.GELU
    compact_state: bool = True
    packed: bool = False
    saves_fp8: bool = False  # whether the inputs of norms and activations are kept in FP8
    has_outliers: bool = False  # whether casts append channels


def prove(kernel: Kernel, example: Example, device: torch.device) -> None:
    """Raises AssertionError if the kernel's results are not the reference's."""
    cases = PROOFS[kernel]
    shapes = [_RAGGED, _WHOLE_TILES] if kernels_for(device).variant == "cuda" else [_RAGGED]
    for arguments in cases.make(_Draw(example.dtype, shapes, example.packed), example):
        copies: dict[int, Tensor] = {}
        kernel(*(_copied(argument, device, copies) for argument in arguments))
        kernel.reference(*arguments)
        has_residuals = kernel is casts.cast_produced and _results_in(arguments).channels is not None
        for x in flattened(arguments):
            if isinstance(x, Tensor):
                _compare(copies[id(x)].cpu(), x, cases.exact, has_residuals and x.dtype == E4M3.dtype)


def _results_in(arguments: Arguments) -> Results:
    """A cast's, which come last."""
    return Results._make(arguments[-len(Results._fields) :])


def _copied(x: object, device: torch.device, copies: dict[int, Tensor]) -> object:
    if isinstance(x, list):
        return [_copied(item, device, copies) for item in x]
    if not isinstance(x, Tensor):
        return x
    return copies.setdefault(
        id(x), torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
    )


def _compare(got: Tensor, expected: Tensor, exact: bool, has_residuals: bool = False) -> None:
    dtype = got.dtype
    a = got.double()
    b = expected.double()
    wrong = (a != b) & ~(a.isnan() & b.isnan())
    if not wrong.any():
        return
    if not exact and dtype.is_floating_point:
        # Within a unit of the dtype, or of FP32's noise in a sum. Rounding to 8 or 16 bits seldom shows that noise.
        info = torch.finfo(dtype)
        # Where a value half-way between two codes rounds the other way, its residual changes sign.
        if has_residuals:
            a, b = a.abs(), b.abs()
        near = (a - b).abs() <= info.eps * (b.abs() + info.tiny) + 1e-5 * b.nan_to_num(0, 0, 0).abs().max()
        if (near | ~wrong).all() and (dtype.itemsize > 2 or wrong.double().mean() < 0.01):
            return
    raise AssertionError(
        f"{int(wrong.sum())} of {b.numel()} values of a {dtype} result differ from PyTorch's"
    )


class _Draw:
    def __init__(self, dtype: torch.dtype, shapes: list[tuple[int, int]], packed: bool) -> None:
        self._packed = packed
        self.shapes = shapes  # of the matrices to cast
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self._dtype)

    def wide(self, *shape: int) -> Tensor:
        return self(*shape, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def scaled(self, shape: tuple[int, int], block: Block | None, format: Format = E4M3) -> Operand:
        scale = 2.0 ** self.integers(-3, 4, *scale_shape(shape, block))
        if self._packs(block):
            scale = packed_scales(scale, block[0], shape[0])
        return Operand(self(*shape, dtype=format.dtype), scale, *(block or (WHOLE, WHOLE)))

    def segments(self, *shape: int) -> tuple[Tensor, Tensor | None]:
        """E4M3 codes, and a scale for each 128 of a row."""
        rows, cols = shape
        x = self.scaled((rows, cols), (1, SEGMENT))
        return x.data, x.scale

    def results(
        self, shape: tuple[int, int], format: Format, block: Block | None, given: Tensor | None = None
    ) -> Results:
        """Both orientations, and for a fresh scale per tensor a guess that is wrong."""
        packed = self._packs(block)
        scale_dtype = PACKED if packed else torch.float32
        block_rows, block_cols = block or (WHOLE, WHOLE)
        return Results(
            q=torch.zeros(shape, dtype=format.dtype),
            q_scale=torch.ones(scale_shape(shape, block, packed), dtype=scale_dtype),
            qt=torch.zeros(shape[::-1], dtype=format.dtype),
            qt_scale=torch.ones(scale_shape(shape[::-1], block, packed), dtype=scale_dtype),
            block_rows=block_rows,
            block_cols=block_cols,
            given=given,
            # The kernels that write MXFP8's operands are not used where an amax is asked for.
            amax=None if packed else torch.zeros(()),
            saturated=None if packed else torch.zeros((), dtype=torch.int64),
            guess=new_guess(torch.device("cpu")) if block is None and given is None else None,
        )

    def with_outliers(self, shape: tuple[int, int], block: Block | None, residual_first: bool) -> Results:
        """The same in E4M3, with every third of the first channels appended."""
        rows, cols = shape
        channels = torch.arange(1, min(cols, 200), 3, dtype=torch.int32)
        wide = self.results((rows, widened(cols, len(channels), block)), E4M3, block)
        return self.results(shape, E4M3, block)._replace(
            q=wide.q, q_scale=wide.q_scale, channels=channels, residual_first=residual_first
        )

    def _packs(self, block: Block | None) -> TypeGuard[Block]:
        return self._packed and block in RUN_BLOCKS


def _casts(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for shape, format in itertools.product(draw.shapes, dict.fromkeys((E4M3, example.gradient_format))):
        x = draw(*shape)
        x[1, 2] = math.inf
        x[3, 40] = math.nan
        x[5, 6] = -0.0
        for block in example.blocks:
            yield *Operand(x), *draw.results(shape, format, block)
            uncounted = draw.results(shape, format, block)._replace(amax=None, saturated=None, guess=None)
            yield *Operand(x), *uncounted._replace(qt=None, qt_scale=None)
            if example.has_outliers and format == E4M3:
                yield *Operand(x), *draw.with_outliers(shape, block, residual_first=False)
            source = draw.scaled(shape, block, format)
            yield *source, *uncounted._replace(q=None, q_scale=None, given=None if block else source.scale)
        if None in example.blocks:  # as under delayed scaling, with values that are clipped
            yield *Operand(x), *draw.results(shape, format, None, given=torch.tensor(2 / format.max))


def _arguments_of(x: Produced) -> Arguments:
    return *x[1:], int(x.kind)


def _saving(x: Produced) -> Produced:
    codes, scale = new_saved(x.x, x.halves)
    return x._replace(saved=codes.zero_(), saved_scale=scale.zero_())


def _from_saved(draw: _Draw, x: Produced) -> Produced:
    rows, cols = x.x.shape
    codes, scale = draw.segments(rows * x.halves, cols // x.halves)
    assert scale is not None
    return x._replace(x=codes.view(rows, cols), x_scale=scale / 8)


def _sums_for(x: Produced | heads.Heads) -> Tensor:
    return new_partial_sums(x.shape, x.device).zero_()


def _dense_activation(example: Example) -> Production:
    """A run whose activation no cast computes still casts norms and gradients, so any other will do."""
    return example.activation if example.activation.is_in_casts else Production.GELU


def _produced_casts(draw: _Draw, example: Example) -> Iterator[Arguments]:
    block = example.blocks[0]
    for rows, cols in draw.shapes:
        x = draw(rows, cols)
        shift = draw(cols)
        norm = Produced(
            Production.NORM, x, shift, gain=draw(cols), mean=draw.wide(rows), rstd=draw.wide(rows)
        )
        yield *_arguments_of(norm), None, *draw.results((rows, cols), E4M3, block)
        activation = Produced(_dense_activation(example), x, shift)
        narrow = activation.shape[1]
        yield *_arguments_of(activation), None, *draw.results((rows, narrow), E4M3, block)
        if example.has_outliers:
            for source in (norm, activation):
                results = draw.with_outliers((rows, source.shape[1]), block, residual_first=True)
                yield *_arguments_of(source), None, *results
        backward = draw.results((rows, cols), example.gradient_format, block)
        for gradient in (activation._replace(upstream=draw(rows, narrow)), Produced(Production.COPY, x)):
            yield *_arguments_of(gradient), _sums_for(gradient), *backward
        if example.saves_fp8:
            for forward in (_saving(norm), _saving(activation), _from_saved(draw, activation)):
                yield *_arguments_of(forward), None, *draw.results((rows, forward.shape[1]), E4M3, block)
            gradient = _from_saved(draw, activation._replace(upstream=draw(rows, narrow)))
            backward = draw.results((rows, cols), example.gradient_format, block)
            yield *_arguments_of(gradient), _sums_for(gradient), *backward


def _heads(draw: _Draw, positions: int) -> heads.Heads:
    """Of two samples, in the order of dimensions that attention's kernels write."""
    return heads.Heads(*(draw(2, count, positions, 32).permute(2, 0, 1, 3) for count in (4, 2, 2)))


def _head_casts(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for positions in (rows // 2 for rows, _ in draw.shapes):
        x = _heads(draw, positions)
        yield (
            *x,
            _sums_for(x),
            *draw.results((2 * positions, 256), example.gradient_format, example.blocks[0]),
        )


def _produced(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for rows, cols in draw.shapes:
        x = draw(rows, cols)
        shift = draw(cols)
        norm = Produced(
            Production.NORM, x, shift, mean=draw.wide(rows), rstd=draw.wide(rows), gain=draw(cols)
        )
        yield *_arguments_of(norm), None, draw(rows, cols)
        activation = Produced(_dense_activation(example), x, shift)
        yield *_arguments_of(activation), None, draw(*activation.shape)
        gradient = activation._replace(upstream=draw(*activation.shape))
        yield *_arguments_of(gradient), _sums_for(gradient), draw(rows, cols)
        if example.saves_fp8:
            yield *_arguments_of(_saving(norm)), None, draw(rows, cols)
            yield *_arguments_of(_from_saved(draw, gradient)), _sums_for(gradient), draw(rows, cols)


def _joined_heads(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for positions in (rows // 2 for rows, _ in draw.shapes):
        x = _heads(draw, positions)
        yield *x, _sums_for(x), draw(*x.shape)


def _rotations(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for backward in (False, True):
        yield draw(10, 256), *_heads(draw, 5), draw.wide(5, 2, 12), backward


def _row_statistics(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for cols, centered in itertools.product(_NORM_WIDTHS, (True, False)):
        yield draw(_NORM_ROWS, cols), 1e-5, centered, draw.wide(_NORM_ROWS), draw.wide(_NORM_ROWS)


def _residual_sums(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for cols in _NORM_WIDTHS:
        shape = _NORM_ROWS, cols
        keep = draw.integers(0, 2, *shape).bool()
        means = (draw.wide(_NORM_ROWS), draw.wide(_NORM_ROWS))
        residual = draw(*shape)
        branch = draw(*shape)
        yield residual, branch, draw(2, *shape), draw(cols), keep, 2.0, draw(*shape), 1e-5, True, *means
        yield residual, branch, None, None, None, 1.0, draw(*shape), 0.0, False, None, None


def _norm_gradients(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for cols, centered in itertools.product(_NORM_WIDTHS, (True, False)):
        dy, x, residual_grad, dx = (draw(_NORM_ROWS, cols) for _ in range(4))
        sums = residual.norm_sums_shape(_NORM_ROWS, cols)
        mean, shift_sums = (draw.wide(_NORM_ROWS), draw.wide(*sums)) if centered else (None, None)
        yield dy, x, draw(cols), residual_grad, dx, mean, draw.wide(_NORM_ROWS), draw.wide(*sums), shift_sums
        if example.saves_fp8:
            codes, scale = draw.segments(_NORM_ROWS, cols)
            statistics = mean, draw.wide(_NORM_ROWS).exp()
            yield (
                dy,
                codes,
                draw(cols),
                residual_grad,
                dx,
                *statistics,
                draw.wide(*sums),
                shift_sums,
                scale,
                0.5,
            )


def _logits(draw: _Draw) -> Arguments:
    return 4 * draw(5, 2304), draw.integers(50, 2500, 5), 100, 2290


def _updates(draw: _Draw, example: Example) -> Iterator[Arguments]:
    # The dtypes of the master, the gradient and the two moments.
    kinds = [(torch.float32, torch.float32, torch.float32, torch.float32)]
    if example.compact_state:
        kinds.append((torch.float16, torch.bfloat16, E4M3.dtype, torch.bfloat16))
    slots = []
    for index, (master, grad, first, second) in enumerate(kinds):
        gradient = draw(9, 256, dtype=grad), None, WHOLE, WHOLE
        moments = draw(9, 256, dtype=first), draw(9, 256, dtype=second).abs()
        outputs = draw(9, 256), torch.zeros(())
        slots.append((draw(9, 256, dtype=master), *gradient, *moments, *outputs, index, 512, 256, 0.99))
    yield *map(list, zip(*slots, strict=True)), [0.5, 0.1, 0.95, 0.05, 1e-8, 0.01, 2.0]


def _momenta(draw: _Draw, example: Example) -> Iterator[Arguments]:
    shape = 9, 300
    numbers = 7, 0.5, 0.1, 0.1
    yield draw.wide(*shape), draw.wide(*shape), None, draw.wide(*shape), *numbers
    codes = draw.integers(-127, 128, *shape).to(torch.int8)
    exponents = draw.integers(116, 124, *scale_shape(shape, (1, SEGMENT))).to(torch.uint8)
    yield draw(*shape), codes, exponents, draw(*shape, dtype=torch.bfloat16), *numbers


def _descents(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for dtype in (torch.float32, torch.float16):
        yield draw(9, 300), draw(9, 300, dtype=dtype), draw(9, 300), torch.zeros(()), 7, 5, 600, 0.99, 0.01


def _squares(draw: _Draw, example: Example) -> Iterator[Arguments]:
    # They are small enough to land in the first partial sum, where the reference puts all.
    operands = [Operand(draw(7, 200)), draw.scaled((3, 200), (1, SEGMENT))]
    yield *map(list, zip(*operands, strict=True)), torch.zeros(gradients.PARTIAL_SUMS, dtype=torch.float64)


def _messages(draw: _Draw, *leading: int) -> Tensor:
    """Of 300 values, with their scales from byte 304, and room for corrections from byte 320."""
    codes = draw(*leading, 304, dtype=E4M3.dtype).view(torch.uint8)
    scales = draw.wide(*leading, block_count(300, SEGMENT) + 1).view(torch.uint8)
    places = draw.integers(0, 32, *leading, 12) * 4 + torch.arange(12) % 4  # no two alike in a segment
    words = draw.integers(0, 0x58, *leading, 12) << 8 | places << 1 | draw.integers(0, 2, *leading, 12)
    return torch.cat([codes, scales, words.short().view(torch.uint8)], -1)


def _picks(draw: _Draw, example: Example) -> Iterator[Arguments]:
    def rows(count: int, in_fp8: bool) -> Arguments:
        return draw.segments(count, 300) if in_fp8 else (draw(count, 300), None)

    for from_fp8, to_fp8 in itertools.product((False, True), repeat=2):
        yield draw.integers(-1, 9, 21, 3 if from_fp8 else 1), *rows(9, from_fp8), *rows(21, to_fp8)


def _weighed(draw: _Draw, example: Example) -> Iterator[Arguments]:
    kind = int(example.activation)
    narrow = 304 if example.activation.is_gated else 608
    gate_terms: list[tuple[float | None, float]] = [(None, 0.0)]  # a limit and an offset
    if example.activation.is_gated:
        gate_terms.append((0.75, 1.0))
    for limit, offset in gate_terms:
        x = draw(21, 608)
        x[1] = 0.75  # at the limit, where there still is a gradient
        x[2] = -0.75
        yield x, None, kind, limit, offset, draw.wide(21), draw(21, narrow), None
        yield x, draw(21, narrow), kind, limit, offset, draw.wide(21), draw(21, 608), draw.wide(21)


def _joins(draw: _Draw, example: Example) -> Iterator[Arguments]:
    """Three shards, of which one has the largest scale and one loses its small values to it."""
    for (rows, cols), format in itertools.product(
        draw.shapes, dict.fromkeys((E4M3, example.gradient_format))
    ):
        sent = draw(3, shards.shard_bytes(rows // 3 * cols), dtype=format.dtype)
        scales = torch.tensor([0.25, 4.0, 4 * format.min_normal])
        sent.view(torch.float32)[:, -shards.SCALE_FROM_END // 4] = scales
        q = torch.zeros(rows, cols, dtype=format.dtype)
        qt = torch.zeros(cols, rows, dtype=format.dtype)
        yield sent.view(torch.uint8), q, qt, torch.zeros(())


def _products(draw: _Draw, example: Example) -> Iterator[Arguments]:
    """Of small integers, so that every order of additions gives the same sums."""

    def operand(rows: int, block: Block | None, format: Format) -> Operand:
        x = draw.scaled((rows, 600), block, format)
        return x._replace(data=draw.integers(-2, 3, rows, 600).to(format.dtype))

    for block in example.blocks:
        left = operand(21, example.blocks[0], example.gradient_format)
        right = operand(70, block, E4M3)
        yield draw(21, 70), *left, *right, draw.integers(-9, 9, 70).to(example.dtype), False
    dy_t, x_t = (draw.integers(-2, 3, 600, rows).to(example.dtype).T for rows in (21, 70))
    total = draw.integers(-9, 9, 21, 70).float()
    yield total, *Operand(dy_t), *Operand(x_t), None, True


def _attention_call(draw: _Draw, inputs: heads.Heads, is_causal: bool) -> Arguments:
    return *inputs, draw(*inputs.query.shape), draw.wide(2, 4, 150), None, is_causal, 0.2


def _attentions(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for is_causal in (False, True):
        yield _attention_call(draw, _heads(draw, 150), is_causal)


def _attention_gradients(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for is_causal in (False, True):
        inputs = _heads(draw, 150)
        forward = _attention_call(draw, inputs, is_causal)
        attention.attention.reference(*forward)
        yield *forward, *(draw(*inputs.query.shape) for _ in range(4))


def _row_sums(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for overwrite in (False, True):
        yield draw.wide(200), overwrite, draw.wide(37, 200)


def _accumulations(draw: _Draw, example: Example) -> Iterator[Arguments]:
    yield *Operand(draw(9, 200)), *draw.segments(9, 200), 7, False


def _softmax_statistics(draw: _Draw, example: Example) -> Iterator[Arguments]:
    yield *_logits(draw), draw.wide(5), draw.wide(5), draw.wide(5)


def _softmax_gradients(draw: _Draw, example: Example) -> Iterator[Arguments]:
    yield *_logits(draw), draw.wide(5) + 9, draw.wide(5).exp(), draw.wide(5), draw(5, 2304)


def _indexed_rows(draw: _Draw, example: Example) -> Iterator[Arguments]:
    yield draw(30, 200), *draw.integers(-1, 6, 30).sort(stable=True), draw(5, 200)


def _amaxes(draw: _Draw, example: Example) -> Iterator[Arguments]:
    yield *Operand(draw(*_RAGGED)), torch.zeros(())


def _decodings(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for block in example.blocks:
        yield *draw.scaled(_RAGGED, block), draw(*_RAGGED)


def _encoded_messages(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for correction_start in (0, 320):
        yield draw(3, 300), _messages(draw, 3), 304, correction_start


def _summed_messages(draw: _Draw, example: Example) -> Iterator[Arguments]:
    for correction_start in (0, 320):
        yield _messages(draw, 3, 2), 304, 0.25, draw(2, 300), correction_start


def _decoded_sums(draw: _Draw, example: Example) -> Iterator[Arguments]:
    yield *draw.segments(3, 300), 0.25, draw(300)


class Cases(NamedTuple):
    make: Callable[[_Draw, Example], Iterable[Arguments]]
    exact: bool  # whether the kernel must give the reference's very bits


PROOFS: dict[Kernel, Cases] = {
    update.adamw: Cases(_updates, exact=True),
    muon.advance_momentum: Cases(_momenta, exact=True),
    muon.descend: Cases(_descents, exact=True),
    gradients.add_squares: Cases(_squares, exact=False),
    gradients.add_row_sums: Cases(_row_sums, exact=False),
    gradients.accumulate: Cases(_accumulations, exact=True),
    vocabulary.softmax_statistics: Cases(_softmax_statistics, exact=False),
    vocabulary.softmax_gradient: Cases(_softmax_gradients, exact=False),
    vocabulary.add_indexed_rows: Cases(_indexed_rows, exact=True),
    casts.cast: Cases(_casts, exact=True),
    casts.raise_amax: Cases(_amaxes, exact=True),
    decoding.decode: Cases(_decodings, exact=True),
    messages.encode_messages: Cases(_encoded_messages, exact=True),
    messages.sum_messages: Cases(_summed_messages, exact=True),
    decoding.decode_sum: Cases(_decoded_sums, exact=True),
    shards.join_shards: Cases(_joins, exact=True),
    casts.cast_produced: Cases(_produced_casts, exact=False),
    casts.cast_heads: Cases(_head_casts, exact=False),
    produce.produce: Cases(_produced, exact=False),
    produce.produce_heads: Cases(_joined_heads, exact=False),
    heads.rotary: Cases(_rotations, exact=True),
    statistics.row_statistics: Cases(_row_statistics, exact=False),
    residual.add_residual: Cases(_residual_sums, exact=False),
    residual.norm_backward: Cases(_norm_gradients, exact=False),
    experts.pick_rows: Cases(_picks, exact=True),
    experts.weigh_activation: Cases(_weighed, exact=False),
    product.product: Cases(_products, exact=False),
    attention.attention: Cases(_attentions, exact=False),
    attention.attention_backward: Cases(_attention_gradients, exact=False),
}
