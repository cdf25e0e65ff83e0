"""The kernels that cast to FP8, and the one that measures a tensor for them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.cast_results import RESULTS, Results
from fp8.kernels.dispatch import kernels_for
from fp8.kernels.fields import NO_HEADS, SOURCE, Field, matrix, only_shape, readable
from fp8.kernels.heads import HEADS, Heads
from fp8.kernels.launch import Cost, Kernel, bytes_of
from fp8.kernels.operand import (
    RUN_BLOCKS,
    SEGMENT,
    Operand,
    block_count,
    check_operand,
    check_tensor,
    matrix_operand,
    matrix_shape,
)
from fp8.kernels.producers import Produced, Production
from fp8.kernels.reference import band_sums, raise_to_amax, values

_SUMS = "Tensor(g!)? partial_sums"
_JOIN = 0  # kJoin in csrc/common/api.h


def _is_whole(x: Tensor | Produced | Heads) -> bool:
    """Whether cast_whole.cu takes this source, at the addresses that torch allocates."""
    return x.dtype == torch.bfloat16 and not any(side % SEGMENT for side in matrix_shape(x.shape))


def _cast_layout(*args: Any) -> list[Field] | None:
    x, results = Operand(*args[:4]), Results(*args[4:])
    check_operand("x", x)
    if results.guess is not None and x.scale is not None:
        raise ValueError("a guess is for casts from floats; FP8 has its scale already")
    fields = results.fields(x.data.shape, x.data.device)
    return [*matrix(x), *fields] if fields is not None and readable(x, results[4:6] in RUN_BLOCKS) else None


cast = Kernel(
    "cast",
    f"{SOURCE}, {RESULTS}",
    layout=_cast_layout,
    reference=lambda *args: Results(*args[4:]).write(values(matrix_operand(*args[:4]))),
    cost=lambda *args: Results(*args[4:]).cost(bytes_of(*args[:2]), _is_whole(args[0]), produced=False),
)


def _computed_fields(x: Produced | Heads, sums: Tensor | None, results: Results) -> list[Field] | None:
    """The `CastArgs` that a `ProducedCastArgs` begins with."""
    rows, cols = x.shape
    if sums is not None:
        check_tensor("partial_sums", sums, (block_count(rows, SEGMENT), cols), torch.float32, x.device)
    fields = results.fields(x.shape, x.device)
    return None if fields is None else [*only_shape(torch.float32, rows, cols), *fields]


def _computed_reference(x: Produced | Heads, sums: Tensor | None, *results: Any) -> None:
    source = x.values()
    if sums is not None:
        sums.copy_(band_sums(source, SEGMENT))
    Results(*results).write(source)


def _produced(*args: Any) -> Produced:
    return Produced(Production(args[6]), *args[:6])


def _produced_layout(*args: Any) -> list[Field] | None:
    x, sums = _produced(*args), args[7]
    x.check()
    fields = _computed_fields(x, sums, Results(*args[8:]))
    # A CUDA thread takes 8 columns, which must all lie in one half of a SwiGLU.
    if x.kind == Production.SWIGLU and x.x.shape[1] % 16 and kernels_for(x.device).variant == "cuda":
        warnings.warn(
            "fp8: a SwiGLU whose width is no multiple of 8 is not fused into its cast.", stacklevel=2
        )
        return None
    inputs = [field for part in (x.x, x.upstream, x.gain, x.shift) for field in matrix(part)]
    return None if fields is None else [*fields, x.kind, *inputs, x.mean, x.rstd, sums, *NO_HEADS]


def _produced_cost(*args: Any) -> Cost:
    x, sums, results = _produced(*args), args[7], Results(*args[8:])
    if x.kind == Production.COPY:
        specialized = x.shift is None
    elif x.upstream is not None and x.kind != Production.NORM:
        specialized = True
    else:
        specialized = sums is None and all(
            q is None or q.data.dtype == E4M3.dtype for q in results.operands()
        )
    return results.cost(bytes_of(*args[:8]), specialized and _is_whole(x), produced=True)


cast_produced = Kernel(
    "cast_produced",
    f"Tensor x, Tensor? shift, Tensor? upstream, Tensor? gain, Tensor? mean, Tensor? rstd, int kind, {_SUMS}, "
    + RESULTS,
    layout=_produced_layout,
    reference=lambda *args: _computed_reference(_produced(*args), *args[7:]),
    cost=_produced_cost,
)


def _heads_layout(*args: Any) -> list[Field] | None:
    x, sums = Heads(*args[:3]), args[3]
    heads, fields = x.fields(), _computed_fields(x, sums, Results(*args[4:]))
    if not all(result.is_contiguous() for result in args[3:] if isinstance(result, Tensor)):
        raise ValueError("the results of a cast of heads must be contiguous")
    if heads is None or fields is None or x.query.shape[3] % 8:
        return None
    shape = only_shape(x.dtype, *x.shape)
    return [*fields, _JOIN, *shape, *matrix(None) * 3, None, None, sums, *heads]


cast_heads = Kernel(
    "cast_heads",
    f"{HEADS}, {_SUMS}, {RESULTS}",
    function="cast_produced",
    layout=_heads_layout,
    reference=lambda *args: _computed_reference(Heads(*args[:3]), *args[3:]),
    cost=lambda *args: Results(*args[4:]).cost(
        bytes_of(*args[:4]), _is_whole(Heads(*args[:3])), produced=True
    ),
    strided=True,
)


def _amax_layout(*args: Any) -> list[Field] | None:
    x, amax = Operand(*args[:4]), args[4]
    check_operand("x", x)
    check_tensor("amax", amax, (), torch.float32, x.data.device)
    return [*matrix(x), amax] if readable(x) else None


def _amax_reference(*args: Any) -> None:
    raise_to_amax(args[4], values(matrix_operand(*args[:4])))


raise_amax = Kernel(
    "raise_amax", f"{SOURCE}, Tensor(a!) amax", layout=_amax_layout, reference=_amax_reference
)
