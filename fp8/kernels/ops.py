"""The kernels as `torch.library` operators, in the namespace `megatron_fp8`.

Operators write into tensors that the caller allocated, so their fake implementations have nothing to
compute. Plain eager calls skip the dispatcher, which would cost more than a small cast does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fp8.kernels.dispatch import kernels_for
from fp8.kernels.operand import AdamConstants, AdamState, Operand
from fp8.kernels.producers import Produced, Production

_LIBRARY = torch.library.Library("megatron_fp8", "DEF")
_SOURCE = "Tensor x, Tensor? x_scale, int x_block_rows, int x_block_cols"
_RESULTS = (
    "Tensor(a!)? q, Tensor(b!)? q_scale, Tensor(c!)? qt, Tensor(d!)? qt_scale, "
    "int block_rows, int block_cols, Tensor? given, Tensor(e!)? amax, Tensor(f!)? saturated"
)


def _traced(x: Tensor) -> bool:
    """Whether the compiler, a dispatch mode or a fake tensor has to see this call."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_meta
    )


def _operator(name: str, arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    written = [i for i, argument in enumerate(arguments.split(", ")) if "!" in argument]

    def register(kernel: Callable[..., None]) -> Callable[..., None]:
        def run(*args: Any) -> None:
            kernel(*args)
            # Autograd and caches notice in-place writes by the version, which a raw pointer bypasses.
            increment_version([args[i] for i in written if args[i] is not None])

        _LIBRARY.define(f"{name}({arguments}) -> ()")
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, lambda *args: None, "Meta")
        operator = getattr(torch.ops.megatron_fp8, name).default

        def call(*args: Any) -> None:
            (operator if _traced(args[0]) else run)(*args)

        return call

    return register


def _results(
    q: Tensor | None,
    q_scale: Tensor | None,
    qt: Tensor | None,
    qt_scale: Tensor | None,
    block_rows: int,
    block_cols: int,
    *given_amax_saturated: Tensor | None,
) -> tuple[Any, ...]:
    return (
        None if q is None else Operand(q, q_scale, block_rows, block_cols),
        None if qt is None else Operand(qt, qt_scale, block_rows, block_cols),
        *given_amax_saturated,
    )


@_operator("cast", f"{_SOURCE}, {_RESULTS}")
def cast(x: Tensor, scale: Tensor | None, block_rows: int, block_cols: int, *results: Any) -> None:
    kernels_for(x.device).cast(Operand(x, scale, block_rows, block_cols), *_results(*results))


@_operator(
    "cast_produced",
    "Tensor x, Tensor? shift, Tensor? upstream, Tensor? gain, Tensor? mean, Tensor? rstd, int kind, "
    f"Tensor(g!)? column_sums, {_RESULTS}",
)
def cast_produced(*arguments: Any) -> None:
    inputs, (kind, column_sums, *results) = arguments[:6], arguments[6:]
    produced = Produced(Production(kind), *inputs)
    kernels_for(produced.device).cast_produced(produced, column_sums, *_results(*results))


@_operator("row_statistics", "Tensor x, float eps, bool centered, Tensor(a!) mean, Tensor(b!) rstd")
def row_statistics(x: Tensor, eps: float, centered: bool, mean: Tensor, rstd: Tensor) -> None:
    kernels_for(x.device).row_statistics(x, eps, centered, mean, rstd)


@_operator("raise_amax", f"{_SOURCE}, Tensor(a!) amax")
def raise_amax(x: Tensor, scale: Tensor | None, block_rows: int, block_cols: int, amax: Tensor) -> None:
    kernels_for(x.device).raise_amax(Operand(x, scale, block_rows, block_cols), amax)


@_operator("decode", f"{_SOURCE}, Tensor(a!) out")
def decode(x: Tensor, scale: Tensor, block_rows: int, block_cols: int, out: Tensor) -> None:
    kernels_for(x.device).decode(Operand(x, scale, block_rows, block_cols), out)


@_operator("decode_sum", "Tensor data, Tensor scale, float multiplier, Tensor(a!) out")
def decode_sum(data: Tensor, scale: Tensor, multiplier: float, out: Tensor) -> None:
    kernels_for(data.device).decode_sum(data, scale, multiplier, out)


@_operator("accumulate", f"{_SOURCE}, Tensor(a!) acc, Tensor(b!) acc_scale, int key, bool overwrite")
def accumulate(
    x: Tensor,
    scale: Tensor | None,
    block_rows: int,
    block_cols: int,
    acc: Tensor,
    acc_scale: Tensor,
    key: int,
    overwrite: bool,
) -> None:
    source = Operand(x, scale, block_rows, block_cols)
    kernels_for(x.device).accumulate(Operand(acc, acc_scale, 1, 128), source, key, overwrite)


@_operator("add_squares", f"{_SOURCE}, Tensor(a!) partials")
def _add_squares(x: Tensor, scale: Tensor | None, block_rows: int, block_cols: int, partials: Tensor) -> None:
    kernels_for(x.device).add_squares([Operand(x, scale, block_rows, block_cols)], partials)


def add_squares(tensors: Sequence[Operand], partials: Tensor) -> None:
    """One call for all tensors; a trace sees one operator for each."""
    if _traced(partials):
        for x in tensors:
            _add_squares(*x, partials)
    else:
        kernels_for(partials.device).add_squares(tensors, partials)


@_operator(
    "adamw",
    f"{_SOURCE}, Tensor(a!) master, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor(d!)? weight, "
    "Tensor(e!)? amax, int key, int first_index, int full_cols, float decay, float[] constants",
)
def _adamw(grad: Tensor, scale: Tensor | None, block_rows: int, block_cols: int, *rest: Any) -> None:
    master, *state, constants = rest
    slot = AdamState(master, Operand(grad, scale, block_rows, block_cols), *state)
    kernels_for(grad.device).adamw([slot], AdamConstants(*constants))


def adamw(states: Sequence[AdamState], constants: AdamConstants) -> None:
    """One call for all slots; a trace sees one operator for each."""
    if _traced(states[0].master):
        for master, grad, *rest in states:
            _adamw(*grad, master, *rest, list(constants))
    else:
        kernels_for(states[0].master.device).adamw(states, constants)
        written = (t for s in states for t in (s.master, s.exp_avg, s.exp_avg_sq, s.weight, s.amax))
        increment_version([t for t in written if t is not None])
