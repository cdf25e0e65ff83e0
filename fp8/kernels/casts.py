"""The kernels that cast to FP8, and the one that measures a tensor for them."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.cast_results import RESULTS, Results
from fp8.kernels.fields import SOURCE, Field, matrix, on_operand, only_shape, readable
from fp8.kernels.heads import HEADS, Heads, on_heads
from fp8.kernels.launch import Cost, Kernel, bytes_of
from fp8.kernels.operand import (
    RUN_BLOCKS,
    SEGMENT,
    Operand,
    check_operand,
    check_tensor,
    matrix_operand,
    matrix_shape,
)
from fp8.kernels.producers import (
    PRODUCED,
    Produced,
    Production,
    on_produced,
    producer_fields,
    values_and_sums,
)
from fp8.kernels.reference import raise_to_amax, values

_SUMS = "Tensor(g!)? partial_sums"


def _is_whole(x: Tensor | Produced | Heads) -> bool:
    """Whether cast_whole.cu takes this source, at the addresses that torch allocates."""
    return x.dtype == torch.bfloat16 and not any(side % SEGMENT for side in matrix_shape(x.shape))


def _cast_layout(x: Operand, *arguments: object) -> list[Field] | None:
    results = Results.from_arguments(arguments)
    check_operand("x", x)
    if results.guess is not None and x.scale is not None:
        raise ValueError("a guess is for casts from floats; FP8 has its scale already")
    if results.channels is not None and x.scale is not None:
        raise ValueError("outlier channels are for casts from floats; FP8 has no residuals")
    fields = results.fields(x.data.shape, x.data.device)
    if fields is None or not readable(x, with_runs=results.block in RUN_BLOCKS):
        return None
    return [*matrix(x), *fields]


def _cast_reference(x: Operand, *results: object) -> None:
    Results.from_arguments(results).write(values(matrix_operand(*x)))


def _cast_cost(x: Operand, *results: object) -> Cost:
    return Results.from_arguments(results).cost(bytes_of(*x), _is_whole(x.data), produced=False)


cast = Kernel(
    "cast",
    f"{SOURCE}, {RESULTS}",
    layout=on_operand(_cast_layout),
    reference=on_operand(_cast_reference),
    cost=on_operand(_cast_cost),
)


def _computed_layout(x: Produced | Heads, sums: Tensor | None, *results: object) -> list[Field] | None:
    source = producer_fields(x, sums)
    given = Results.from_arguments(results)
    is_input = isinstance(x, Produced) and x.upstream is None and x.x_scale is None
    if given.channels is not None and not is_input:
        raise ValueError("outlier channels are for a norm, an activation or a copy of floats")
    fields = given.fields(x.shape, x.device)
    if source is None or fields is None:
        return None
    return [*only_shape(torch.float32, *x.shape), *fields, *source]


def _computed_reference(x: Produced | Heads, sums: Tensor | None, *results: object) -> None:
    Results.from_arguments(results).write(values_and_sums(x, sums))


def _produced_cost(x: Produced, sums: Tensor | None, *arguments: object) -> Cost:
    results = Results.from_arguments(arguments)
    if x.kind == Production.COPY:
        specialized = x.shift is None
    elif x.upstream is not None and x.kind != Production.NORM:
        specialized = True
    else:
        writes_e4m3 = all(q is None or q.data.dtype == E4M3.dtype for q in results.operands())
        specialized = sums is None and writes_e4m3
    return results.cost(bytes_of(*x, sums), specialized and _is_whole(x), produced=True)


cast_produced = Kernel(
    "cast_produced",
    f"{PRODUCED}, {_SUMS}, {RESULTS}",
    layout=on_produced(_computed_layout),
    reference=on_produced(_computed_reference),
    cost=on_produced(_produced_cost),
)


def _heads_layout(x: Heads, sums: Tensor | None, *results: object) -> list[Field] | None:
    if not all(result.is_contiguous() for result in (sums, *results) if isinstance(result, Tensor)):
        raise ValueError("the results of a cast of heads must be contiguous")
    return _computed_layout(x, sums, *results)


def _heads_cost(x: Heads, sums: Tensor | None, *results: object) -> Cost:
    return Results.from_arguments(results).cost(bytes_of(*x, sums), _is_whole(x), produced=True)


cast_heads = Kernel(
    "cast_heads",
    f"{HEADS}, {_SUMS}, {RESULTS}",
    function="cast_produced",
    layout=on_heads(_heads_layout),
    reference=on_heads(_computed_reference),
    cost=on_heads(_heads_cost),
    strided=True,
)


def _amax_layout(x: Operand, amax: Tensor) -> list[Field] | None:
    check_operand("x", x)
    check_tensor("amax", amax, (), torch.float32, x.data.device)
    return [*matrix(x), amax] if readable(x) else None


def _amax_reference(x: Operand, amax: Tensor) -> None:
    raise_to_amax(amax, values(matrix_operand(*x)))


raise_amax = Kernel(
    "raise_amax",
    f"{SOURCE}, Tensor(a!) amax",
    layout=on_operand(_amax_layout),
    reference=on_operand(_amax_reference),
)
