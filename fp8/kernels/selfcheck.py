"""Compare every native kernel and GEMM on a device with the reference. Needs only torch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from fp8.cast import (
    accumulate,
    decode_sum,
    finite_amax,
    new_guess,
    quantize,
    quantize_both,
    quantize_transposed,
)
from fp8.checks.fused_casts import fused_cases
from fp8.formats import E4M3, E5M2, FLOAT_DTYPES, Format
from fp8.gemm import gemm, gemm_support
from fp8.kernels.dispatch import describe, kernels_for, using
from fp8.kernels.muon import descend
from fp8.kernels.operand import RUN_BLOCKS, Block
from fp8.kernels.outliers import Outliers
from fp8.optim.momentum import Momentum
from fp8.optim.slots import AdamSlot, adamw_step, sum_of_squares
from fp8.scaled_tensor import ScaledTensor

# Computes its results on a device, from inputs that are the same on every device.
Case = Callable[[torch.device], Sequence[Tensor]]

_COARSE: tuple[Block | None, ...] = (None, (1, 128), (128, 128), (1, -1), (48, -1))
_BLOCKS = (*_COARSE, *RUN_BLOCKS)
_SHAPES = ((1, 1), (131, 259), (256, 384))
_GEMM_BLOCKS: dict[str, list[tuple[Block | None, Block | None]]] = {
    "tensorwise": [(None, None)],
    "rowwise": [((1, -1), (1, -1))],
    "blockwise": [((1, 128), (128, 128)), ((1, 128), (1, 128))],
    "mxfp8": [((1, 32), (32, 32)), ((1, 32), (1, 32))],
}
# BF16 output alone is about 55 dB from exact. A single misplaced scale gives less than 20.
_GEMM_FLOOR_DB = 40.0


class Check(TypedDict, total=False):
    ok: bool
    cases: int
    failed: int
    failures: list[str]  # the first ten
    support: str  # of a GEMM: how it runs, or why it cannot


class Report(TypedDict):
    ok: bool
    device: str
    kernels: str
    checks: dict[str, Check]


def check_kernels(device: torch.device | str) -> Report:
    """Run all checks, going on past failures. The result is JSON data: `ok`, `kernels`, and `checks` by name.

    Kernels must give the bits that the reference gives on the CPU. GEMMs are compared with float64.
    """
    device = torch.device(device)
    kernels = kernels_for(device)
    proves_at_first_use = kernels.proves_at_first_use
    kernels.proves_at_first_use = False  # which would put the reference in a faulty kernel's place
    try:
        return _check_all(device)
    finally:
        kernels.proves_at_first_use = proves_at_first_use
        kernels.prepared.clear()


def _check_all(device: torch.device) -> Report:
    checks = {
        name: _report({label: functools.partial(compare, case, device) for label, case in cases()})
        for name, cases in KERNEL_CASES.items()
    }
    checks["fused casts"] = _report({label: functools.partial(run, device) for label, run in fused_cases()})
    for recipe, pairs in _GEMM_BLOCKS.items():
        try:
            support = gemm_support(device, recipe)
        except ValueError as refusal:
            checks[f"gemm {recipe}"] = {"ok": True, "cases": 0, "failures": [], "support": str(refusal)}
            continue
        sizes = ((17, 2, 40), (200, 272, 384), (256, 384, 1024))
        options = itertools.product(pairs, sizes, (E4M3, E5M2), FLOAT_DTYPES, (False, True))
        runs = {str(option): functools.partial(_check_gemm, device, *option) for option in options}
        checks[f"gemm {recipe}"] = {**_report(runs), "support": support}
    ok = all(check["ok"] for check in checks.values())
    return {"ok": ok, "device": str(device), "kernels": describe(device), "checks": checks}


def _report(runs: Mapping[str, Callable[[], None]]) -> Check:
    failures = []
    for label, run in runs.items():
        try:
            run()
        except Exception as error:
            failures.append(f"{label}: {type(error).__name__}: {error}")
    return {"ok": not failures, "cases": len(runs), "failed": len(failures), "failures": failures[:10]}


def differences(a: Tensor, b: Tensor) -> int:
    """How many elements differ in their bits, counting all NaNs as equal."""
    if a.shape != b.shape or a.dtype != b.dtype:
        raise AssertionError(f"{a.dtype} {tuple(a.shape)} is not {b.dtype} {tuple(b.shape)}")
    a = a.cpu().double()
    b = b.cpu().double()
    return int(((a.view(torch.int64) != b.view(torch.int64)) & ~(a.isnan() & b.isnan())).sum())


def compare(case: Case, device: torch.device) -> None:
    """Raise AssertionError unless the device's kernels give the reference's results."""
    got = case(device)
    with using("cpu", "reference"):
        expected = case(torch.device("cpu"))
    for position, (a, b) in enumerate(zip(got, expected, strict=True)):
        # Only sums of squares are float64, and their order of additions is each kernel's own.
        if a.dtype == torch.float64:
            if not math.isclose(a.item(), b.item(), rel_tol=1e-12):
                raise AssertionError(f"result {position} is {a.item()!r}, not {b.item()!r}")
        elif count := differences(a, b):
            raise AssertionError(f"result {position} differs in {count} of {a.numel()} elements")


def sample(shape: tuple[int, int], dtype: torch.dtype, seed: int = 0, *, special: bool = True) -> Tensor:
    """Values whose size varies by row and column; with `special`, also zeros, subnormals, NaN and Inf."""
    generator = torch.Generator().manual_seed(seed)
    sizes = [torch.randint(-6, 7, size, generator=generator) for size in ((shape[0], 1), (1, shape[1]))]
    x = torch.randn(shape, generator=generator) * 2.0 ** (sizes[0] + sizes[1] // 2)
    if special and shape[0] > 8:
        x[2] = 0.0
        x[3] *= 1e-40
        odd = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 1e-7, -1e-41]).repeat(2)
        x.view(-1)[torch.randperm(x.numel(), generator=generator)[: len(odd)]] = odd
    return x.to(dtype)


def _casts(
    shape: tuple[int, int], dtype: torch.dtype, format: Format, block: Block | None, device: torch.device
) -> list[Tensor]:
    x = sample(shape, dtype).to(device)
    amax = torch.zeros(2, device=device)
    saturated = torch.zeros((), dtype=torch.int64, device=device)
    results = [quantize(x, format, block, amax=amax[0]), *quantize_both(x, format, block, amax=amax[1])]
    if block in RUN_BLOCKS:
        results += [quantize(x, format, block, packed=True), *quantize_both(x, format, block, packed=True)]
        results += quantize_both(results[-2], format, block, packed=True)
    if block is None:
        small, odd = torch.tensor([2.0**-12, 0.003], device=device)
        results += quantize_both(x, format, scale=small, saturated=saturated)
        results.append(quantize(x, format, scale=odd, saturated=saturated))
    return [amax, saturated, finite_amax(x), *(t for q in results for t in (q.data, q.scale))]


def _outlier_casts(
    shape: tuple[int, int], dtype: torch.dtype, block: Block | None, count: int, device: torch.device
) -> list[Tensor]:
    x = sample(shape, dtype).to(device)
    channels = torch.linspace(0, shape[1] - 1, count).int().to(device)
    of_input, of_weight = Outliers(channels, residual_first=True), Outliers(channels, residual_first=False)
    results = [
        quantize(x, E4M3, block, outliers=of_weight),
        *quantize_both(x, E4M3, block, outliers=of_input),
    ]
    if block in RUN_BLOCKS:
        results.append(quantize(x, E4M3, block, packed=True, outliers=of_input))
    if block is None:
        results.append(quantize(x, E4M3, guess=new_guess(device), outliers=of_input))
        results.append(quantize(x, E4M3, scale=torch.tensor(2.0**-12, device=device), outliers=of_input))
    return [t for q in results for t in (q.data, q.scale)]


def _retile(format: Format, source: Block | None, block: Block | None, device: torch.device) -> list[Tensor]:
    x = quantize(
        sample((131, 259), torch.float32).to(device),
        format,
        source,
        packed=source in RUN_BLOCKS and format == E4M3,
    )
    results = quantize(x, E4M3, block), quantize_transposed(x, E4M3, block)
    return [t for q in results for t in (q.data, q.scale)]


def _decode(
    shape: tuple[int, int], format: Format, block: Block | None, device: torch.device
) -> list[Tensor]:
    x = quantize(
        sample(shape, torch.float32).to(device), format, block, packed=block in RUN_BLOCKS and format == E4M3
    )
    return [x.dequantize(dtype) for dtype in FLOAT_DTYPES]


def _decode_sum(shape: tuple[int, int], format: Format, device: torch.device) -> list[Tensor]:
    x = quantize(sample(shape, torch.float32).to(device), format, (1, 128))
    return [decode_sum(x.data[::2], x.scale[::2], multiplier=1 / 3, dtype=dtype) for dtype in FLOAT_DTYPES]


def _accumulate(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    acc = quantize(sample(shape, dtype).to(device), E4M3, (1, 128))
    for step in range(3):
        accumulate(acc, sample(shape, dtype, step + 1).to(device), key=2**63 + step, overwrite=step == 0)
    return [acc.data, acc.scale]


def _adamw(master_dtype: torch.dtype, compact: bool, device: torch.device) -> list[Tensor]:
    slots = []
    # More slots than one CUDA launch takes.
    shapes = [(37, 259), (9, 256), (150, 128), (1, 1), *[(2, 5)] * 30]
    for i, shape in enumerate(shapes):
        grad = (sample(shape, torch.float32, i) * 1e-2).to(device, FLOAT_DTYPES[i % 3])
        slots.append(
            AdamSlot(
                master=(sample(shape, torch.float32, i + 100, special=False) * 1e-3).to(device, master_dtype),
                grad=quantize(grad, E4M3, (1, 128)) if i % 4 < 2 else grad,
                exp_avg=torch.zeros(shape).to(device, E4M3.dtype if compact else torch.float32),
                exp_avg_sq=torch.zeros(shape).to(device, torch.bfloat16 if compact else torch.float32),
                weight=torch.zeros(shape).to(device, FLOAT_DTYPES[i % 3]) if i % 5 < 4 else None,
                amax=torch.zeros((), device=device) if i % 5 < 3 else None,
                row_offset=2**32 // (shape[1] + 4 * (i % 2)) - 1,  # the logical index passes 2^32
                col_offset=3 * (i % 2),
                full_cols=shape[1] + 4 * (i % 2),
                weight_decay=0.1 * (i % 2),
            )
        )
    for step in (1, 2, 3):
        for i, slot in enumerate(slots):
            slot.key = -(1000 * step + i)
        adamw_step(slots, lr=1e-4, beta1=0.9, beta2=0.95, eps=1e-8, step=step, grad_scale=0.7)
    return [t for s in slots for t in (s.master, s.exp_avg, s.exp_avg_sq, s.weight, s.amax) if t is not None]


def _muon(shape: tuple[int, int], dtype: torch.dtype, compact: bool, device: torch.device) -> list[Tensor]:
    momentum = Momentum.zeros(shape, device, compact)
    master = (sample(shape, torch.float32, 100, special=False) * 1e-3).to(device, dtype)
    direction, weight = torch.zeros(2, *shape, dtype=dtype, device=device)
    amax = torch.zeros((), device=device)
    for step in range(3):
        grad = sample(shape, dtype, step, special=step == 2).to(device)
        momentum.advance(grad, direction, beta=0.9, nesterov=step == 1, key=2**63 + step, grad_scale=0.7)
        descend(direction, master, weight, amax, -step, 2**32 - 5, shape[1] + 3, 0.99, 1e-4)
    return [*(part for part in momentum if part is not None), direction, master, weight, amax]


def _squares(shape: tuple[int, int], device: torch.device) -> list[Tensor]:
    floats = [sample(shape, dtype, special=False).to(device) for dtype in FLOAT_DTYPES]
    tensors: list[Tensor | ScaledTensor] = [*floats, *(quantize(floats[0], E5M2, block) for block in _COARSE)]
    return [sum_of_squares(tensors), sum_of_squares([floats[0][:1]] * 100)]


def _cases(
    run: Callable[..., list[Tensor]], *axes: Sequence[object]
) -> Callable[[], Iterator[tuple[str, Case]]]:
    return lambda: ((str(option), functools.partial(run, *option)) for option in itertools.product(*axes))


KERNEL_CASES = {
    "cast": _cases(_casts, _SHAPES, FLOAT_DTYPES, (E4M3, E5M2), _BLOCKS),
    "outlier channels": _cases(_outlier_casts, (*_SHAPES, (128, 512)), FLOAT_DTYPES[:2], _BLOCKS, (1, 67)),
    "retile": _cases(_retile, (E4M3, E5M2), _COARSE, _BLOCKS),
    "retile MXFP8": _cases(_retile, (E4M3, E5M2), RUN_BLOCKS, RUN_BLOCKS),
    "decode": _cases(_decode, _SHAPES, (E4M3, E5M2), _BLOCKS),
    "decode_sum": _cases(_decode_sum, ((1, 1), (9, 259), (15, 70_000)), (E4M3, E5M2)),
    "accumulate": _cases(_accumulate, _SHAPES, FLOAT_DTYPES),
    "adamw": _cases(_adamw, FLOAT_DTYPES, (False, True)),
    "muon": _cases(_muon, _SHAPES, FLOAT_DTYPES, (False, True)),
    "sum_of_squares": _cases(_squares, _SHAPES),
}


def _check_gemm(
    device: torch.device,
    blocks: tuple[Block | None, Block | None],
    size: tuple[int, int, int],
    format: Format,
    dtype: torch.dtype,
    with_bias: bool,
) -> None:
    m, n, k = size
    operands = []
    for seed, (rows, own_format, block) in enumerate(zip((m, n), (format, E4M3), blocks, strict=True)):
        # Every tile gets a size of its own, so that a scale read from the wrong place shows.
        generator = torch.Generator().manual_seed(seed)
        powers = torch.randint(-5, -1, (rows // 128 + 1, k // 128 + 1), generator=generator)
        sizes = torch.kron(2.0**powers, torch.ones(128, 128))[:rows, :k]
        x = sample((rows, k), torch.float32, seed, special=False) * sizes / 8
        operands.append(quantize(x.to(device), own_format, block, packed=block in RUN_BLOCKS))
    a, b = operands
    exact = a.dequantize().cpu().double() @ b.dequantize().cpu().double().T
    bias = (torch.linspace(-1, 2, n) * exact.std()).to(dtype) if with_bias else None
    got = gemm(a, b, dtype, None if bias is None else bias.to(device), fast_accumulate=with_bias)
    exact = exact if bias is None else exact + bias
    decibels = 20 * torch.log10(exact.norm() / (got.cpu().double() - exact).norm()).item()
    if got.dtype != dtype or not decibels >= _GEMM_FLOOR_DB:
        raise AssertionError(f"{got.dtype} result is {decibels:.1f} dB from exact, not {_GEMM_FLOOR_DB}")
