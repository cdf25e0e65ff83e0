"""The kernels before and after Muon's orthogonalization. `fp8.optim.momentum` describes the state."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.fields import Field, matrix, only_shape
from fp8.kernels.launch import Cost, Kernel, bytes_of
from fp8.kernels.operand import SEGMENT, block_count, check_float, check_tensor
from fp8.kernels.reference import logical_index, raise_to_amax
from fp8.kernels.rounding import finite_magnitude, random_bits, round_stochastic

_MIDDLE = 384  # around which FP32 has 15 bits behind the point


def exponents_for(m: Tensor) -> Tensor:
    """For each 128 values of a row: the biased exponent of the least power of two with amax / scale <= 127."""
    amaxes = F.pad(finite_magnitude(m), (0, -m.shape[1] % SEGMENT)).unflatten(1, (-1, SEGMENT)).amax(-1)
    # 127 is 1.984375 * 2^6. The sum carries into the exponent just when the mantissa exceeds that.
    return (((amaxes.view(torch.int32) + 0x1FFFF) >> 23) - 6).clamp(min=1).to(torch.uint8)


def scales_of(exponents: Tensor, cols: int) -> Tensor:
    """One for each value."""
    return (exponents.int() << 23).view(torch.float32).repeat_interleave(SEGMENT, 1)[:, :cols]


def _momentum_layout(
    grad: Tensor,
    momentum: Tensor,
    exponents: Tensor | None,
    direction: Tensor,
    key: int,
    grad_scale: float,
    one_minus_beta: float,
    lookahead: float,
) -> list[Field]:
    rows, cols = shape = grad.shape
    check_float("grad", grad.dtype)
    check_float("direction", direction.dtype)
    check_tensor("direction", direction, shape, direction.dtype, grad.device)
    check_tensor("momentum", momentum, shape, torch.float32 if exponents is None else torch.int8, grad.device)
    if exponents is not None:
        check_tensor("exponents", exponents, (rows, block_count(cols, SEGMENT)), torch.uint8, grad.device)
    _, *described = only_shape(torch.float32 if exponents is None else E4M3.dtype, rows, cols)
    numbers: list[Field] = [key, (grad_scale, one_minus_beta), (lookahead, 0.0)]
    return [*matrix(grad), momentum, *described, *matrix(direction), exponents, *numbers]


def _momentum_reference(
    grad: Tensor,
    momentum: Tensor,
    exponents: Tensor | None,
    direction: Tensor,
    key: int,
    grad_scale: float,
    one_minus_beta: float,
    lookahead: float,
) -> None:
    cols = grad.shape[1]
    g = grad.float() * grad_scale
    m = momentum if exponents is None else momentum * scales_of(exponents, cols)
    m = m + (g - m) * one_minus_beta
    direction.copy_(m + (g - m) * lookahead)
    if exponents is None:
        momentum.copy_(m)
        return
    exponents.copy_(exponents_for(m))
    fractions = (random_bits(key, logical_index(m, 0, cols))[2] >> 1) * 2.0**-15
    scaled = m.nan_to_num(0, 0, 0) * scales_of(exponents, cols).reciprocal()
    positions = scaled + (_MIDDLE + fractions.float())
    momentum.copy_(positions.floor() - _MIDDLE)


def _momentum_cost(grad: Tensor, momentum: Tensor, *others: object) -> Cost:
    return Cost(1, bytes_of(grad, momentum, momentum, *others))


# Moves the momentum towards grad x grad_scale, and writes the direction: `lookahead` of the way further on.
advance_momentum = Kernel(
    "advance_momentum",
    "Tensor grad, Tensor(a!) momentum, Tensor(b!)? exponents, Tensor(c!) direction, int key, float grad_scale, "
    "float one_minus_beta, float lookahead",
    layout=_momentum_layout,
    reference=_momentum_reference,
    cost=_momentum_cost,
    per_call=True,
)


def _descent_layout(
    update: Tensor,
    master: Tensor,
    weight: Tensor | None,
    amax: Tensor | None,
    key: int,
    first_index: int,
    full_cols: int,
    decay: float,
    rate: float,
) -> list[Field]:
    for name, x in (("update", update), ("master", master), ("weight", weight)):
        if x is not None:
            check_float(name, x.dtype)
            check_tensor(name, x, update.shape, x.dtype, update.device)
    if amax is not None:
        check_tensor("amax", amax, (), torch.float32, update.device)
    return [
        *matrix(update),
        *matrix(master),
        *matrix(weight),
        amax,
        key,
        first_index,
        full_cols,
        (decay, rate),
    ]


def _descent_reference(
    update: Tensor,
    master: Tensor,
    weight: Tensor | None,
    amax: Tensor | None,
    key: int,
    first_index: int,
    full_cols: int,
    decay: float,
    rate: float,
) -> None:
    moved = master.float() * decay - update.float() * rate
    if master.dtype != torch.float32:
        noise = random_bits(key, logical_index(moved, first_index, full_cols))[0]
        moved = round_stochastic(moved, master.dtype, noise)
    master.copy_(moved)
    if weight is not None:
        weight.copy_(moved)
    raise_to_amax(amax, moved.float())


def _descent_cost(update: Tensor, master: Tensor, *others: object) -> Cost:
    return Cost(1, bytes_of(update, master, master, *others))


# master = master x decay - update x rate. It is rounded, and `weight` and `amax` follow it, as in an `AdamSlot`.
descend = Kernel(
    "descend",
    "Tensor update, Tensor(a!) master, Tensor(b!)? weight, Tensor(c!)? amax, int key, int first_index, "
    "int full_cols, float decay, float rate",
    layout=_descent_layout,
    reference=_descent_reference,
    cost=_descent_cost,
    per_call=True,
)
