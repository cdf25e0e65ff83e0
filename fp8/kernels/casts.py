"""The kernels that cast to FP8, and the one that measures a tensor for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.cast_results import RESULTS, Results
from fp8.kernels.fields import SOURCE, Field, matrix, only_shape, readable
from fp8.kernels.heads import HEADS, Heads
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
from fp8.kernels.producers import PRODUCED, Produced, Production, producer_fields, values_and_sums
from fp8.kernels.reference import raise_to_amax, values

_SUMS = "Tensor(g!)? partial_sums"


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


def _computed_layout(x: Produced | Heads, sums: Tensor | None, *results: Any) -> list[Field] | None:
    source = producer_fields(x, sums)
    fields = Results(*results).fields(x.shape, x.device)
    if source is None or fields is None:
        return None
    return [*only_shape(torch.float32, *x.shape), *fields, *source]


def _computed_reference(x: Produced | Heads, sums: Tensor | None, *results: Any) -> None:
    Results(*results).write(values_and_sums(x, sums))


def _produced_cost(*args: Any) -> Cost:
    x, sums, results = Produced.from_arguments(*args), args[7], Results(*args[8:])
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
    f"{PRODUCED}, {_SUMS}, {RESULTS}",
    layout=lambda *args: _computed_layout(Produced.from_arguments(*args), *args[7:]),
    reference=lambda *args: _computed_reference(Produced.from_arguments(*args), *args[7:]),
    cost=_produced_cost,
)


def _heads_layout(*args: Any) -> list[Field] | None:
    if not all(result.is_contiguous() for result in args[3:] if isinstance(result, Tensor)):
        raise ValueError("the results of a cast of heads must be contiguous")
    return _computed_layout(Heads(*args[:3]), *args[3:])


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
