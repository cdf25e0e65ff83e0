"""The matrix products: FP8 on tensor cores where the GPU has them and emulated elsewhere, and 16-bit."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels import cublaslt, dispatch, tensor_cores
from fp8.kernels.operand import RUN, SEGMENT, WHOLE, Operand, as_matrix, check_float, check_tensor
from fp8.kernels.product import multiply, store
from fp8.kernels.recorder import Launch, NotReplayable, Place, recorder
from fp8.kernels.replay import ALIGNMENT
from fp8.kernels.tensor_cores import target_of
from fp8.scaled_tensor import ScaledTensor, operand_of
from fp8.scaling import DEFAULT_RECIPE, RECIPES, Needs
from fp8.target import (
    DIRECT_GEMMS,
    FP8_ACCUMULATION,
    TENSOR_CORES,
    UNTRANSPOSED_WEIGHTS,
    WIDE_ACCUMULATION,
    Target,
)

_ROW = (1, WHOLE)
_STRIP = (1, SEGMENT)
_RUN = (1, RUN)
# The weight gradient's operands are both activations.
_RECIPE_OF_BLOCKS = {
    (scaling.activation_block, second): name
    for name, scaling in reversed(RECIPES.items())
    for second in (scaling.weight_block, scaling.activation_block)
}
_LT_SCALING = {
    None: cublaslt.PER_TENSOR,
    _ROW: cublaslt.PER_ROW,
    _STRIP: cublaslt.PER_SEGMENT,
    _RUN: cublaslt.PER_RUN,
}
_MOST_ROUTES = 4096  # bounds the memory of a program whose shapes never repeat

# Takes `gemm`'s arguments in their order, without the target.
Route = Callable[[ScaledTensor, ScaledTensor, torch.dtype, Tensor | None, bool, Tensor | None, bool], Tensor]
_routes: dict[Hashable, Route] = {}
_OUT = 4  # its place among the addresses that `cublaslt.Matmul.run` takes; only a bias follows


def gemm_support(device: torch.device | str | Target, recipe_name: str) -> str:
    """How `gemm` runs: "native", "emulated" (CPUs), or "absent" (GPUs without the recipe's tensor cores).

    Raises ValueError for `blockwise` on an FP8 GPU that cannot run it.
    """
    if recipe_name not in RECIPES:
        raise ValueError(f"unknown FP8 recipe {recipe_name!r}; choose from {', '.join(RECIPES)}")
    target = device if isinstance(device, Target) else target_of(device)
    if not target.gpu:
        return "emulated"
    if target.capability < (8, 9) or TENSOR_CORES in target.turned_off:
        return "absent"
    if (needs := RECIPES[recipe_name].needs) and (lack := missing_gemm(target, recipe_name)):
        if needs.refused:
            raise ValueError(lack)
        return "absent"
    return "native"


def missing_gemm(target: Target, recipe_name: str) -> str | None:
    """Why a GPU with FP8 tensor cores cannot use them for this recipe, and which to use instead. None if it can."""

    def runs(needs: Needs) -> bool:
        is_recent = target.torch_release >= needs.torch_release and target.cuda_release >= needs.cuda_release
        return target.capability[0] in needs.majors and is_recent

    needs = RECIPES[recipe_name].needs
    if needs is None or target.capability < (8, 9) or runs(needs):
        return None
    usable = (name for name, scaling in RECIPES.items() if scaling.needs and runs(scaling.needs))
    return (
        f"the {recipe_name} recipe needs {needs.gpus} and torch {_dotted(needs.torch_release)} or later built for "
        f"CUDA {_dotted(needs.cuda_release)} or later; this is compute capability {_dotted(target.capability)} with "
        f"torch {torch.__version__}. Use the {next(usable, 'rowwise')} or {DEFAULT_RECIPE} recipe"
    )


def _dotted(release: tuple[int, int]) -> str:
    major, minor = release
    return f"{major}.{minor}"


def gemm(
    a: ScaledTensor,
    b: ScaledTensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulate: bool = False,
    *,
    out: Tensor | None = None,
    accumulate: bool = False,
    target: Target | None = None,
) -> Tensor:
    """`a @ b.T + bias` as a contiguous [m, n], for `a` [m, k] and `b` [n, k] of any size.

    The blocks are both None, both (1, -1), or (1, c) with (c, c) or (1, c), for c of 32 or 128. `b` is E4M3.
    `fast_accumulate` lets tensor cores keep a shorter accumulator, except with block scales.
    The result is written to `out` if that is given, or with `accumulate` added to it.
    """
    left = a.data
    right = b.data
    target = target or target_of(left.device)
    if bias is not None and torch.is_grad_enabled():
        bias = bias.detach()
    if torch.compiler.is_dynamo_compiling() or type(left) is not Tensor:
        target = _without_failed_paths(target)
        route = _route(
            a,
            b,
            out_dtype,
            bias,
            fast_accumulate=fast_accumulate,
            out=out,
            accumulate=accumulate,
            target=target,
            by_pointers=False,
        )
        return route(a, b, out_dtype, bias, fast_accumulate, out, accumulate)
    # The arguments are checked, and the way to the GPU's library is chosen, once for each shape.
    stored = right if right.is_contiguous() or not reads_either_order(target, b.block) else right.mT
    by_pointers = target.gpu and _can_go_by_pointers(left, a.scale, stored, b.scale, bias, out)
    key = (
        (left.shape, left.dtype, left.device, a.block, a.scale.dtype),
        (right.shape, right.dtype, right.device, b.block, b.scale.dtype, stored is right),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        None if out is None else (out.shape, out.dtype, out.device),
        (out_dtype, fast_accumulate, accumulate, target, by_pointers),
    )
    if (known := _routes.get(key)) is None:
        if len(_routes) >= _MOST_ROUTES:
            _routes.clear()
        if target.gpu and (a.block, b.block) in _RECIPE_OF_BLOCKS:
            prove_gemms(_RECIPE_OF_BLOCKS[a.block, b.block], left.device)
            target = _without_failed_paths(target)
        known = _routes[key] = _route(
            a,
            b,
            out_dtype,
            bias,
            fast_accumulate=fast_accumulate,
            out=out,
            accumulate=accumulate,
            target=target,
            by_pointers=by_pointers,
        )
    return known(a, b, out_dtype, bias, fast_accumulate, out, accumulate)


def prove_gemms(recipe_name: str, device: torch.device) -> None:
    """Has a GPU's GEMMs compared with plain PyTorch, unless that has been done. `gemm` avoids those that fail."""
    scaling = RECIPES[recipe_name]  # recipes with the same blocks have the same GEMMs
    if dispatch.prove_once(_RECIPE_OF_BLOCKS[scaling.activation_block, scaling.weight_block], device):
        _routes.clear()  # the proofs' own


def _without_failed_paths(target: Target) -> Target:
    if dispatch.failed_paths:
        return target.without(*dispatch.failed_paths)
    return target


def plain_gemm(
    a: Tensor,
    b: Tensor,
    target: Target,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    """`gemm` for floats of one dtype, with any strides. `out` may be wider; without it the result has their dtype."""
    if out is None:
        out = a.new_empty(a.shape[0], b.shape[0])
    if not target.gpu and a.itemsize == 2:
        # Without BF16 instructions torch multiplies BF16 up to 70 times slower than FP32.
        return multiply(Operand(a), Operand(b), bias, out, accumulate=accumulate)
    is_wider = out.dtype != a.dtype
    if is_wider and not (out.dtype == torch.float32 and accumulates_wide(target)):
        return store(torch.nn.functional.linear(a, b, bias), out, accumulate)
    if is_wider:
        if accumulate:
            torch.addmm(out, a, b.T, out_dtype=out.dtype, out=out)
        else:
            torch.mm(a, b.T, out_dtype=out.dtype, out=out)
        return out if bias is None else out.add_(bias)
    if accumulate:
        return torch.addmm(out if bias is None else out.add_(bias), a, b.T, out=out)
    if bias is None:
        return torch.mm(a, b.T, out=out)
    return torch.addmm(bias, a, b.T, out=out)


def autocast_device(x: Tensor) -> str:
    return "cpu" if x.is_meta else x.device.type  # autocast knows no meta device


def accumulates_wide(target: Target) -> bool:
    # `out_dtype` came with 2.8, but until 2.10 what is added to must have the operands' dtype (pytorch 167931).
    return target.gpu and target.torch_release >= (2, 10) and WIDE_ACCUMULATION not in target.turned_off


def accumulates_fp8(target: Target, block: tuple[int, int] | None) -> bool:
    """Whether cuBLASLt can add the product of two operands with these blocks to its output."""
    fits = block in (None, _RUN) or (
        block in _LT_SCALING and target.capability[0] == 9 and target.cuda_release >= (12, 9)
    )
    return target.gpu and fits and FP8_ACCUMULATION not in target.turned_off


def multiplies_directly(target: Target, block: tuple[int, int] | None) -> bool:
    """Whether a product that overwrites its output goes to cuBLASLt, instead of through torch."""
    return target.gpu and block in (None, _RUN) and DIRECT_GEMMS not in target.turned_off


def reads_either_order(target: Target, block: tuple[int, int] | None) -> bool:
    """Whether the second operand may be a transposed view. Anywhere else, `gemm` copies such a one."""
    is_able = block is None and target.capability[0] == 10
    return is_able and multiplies_directly(target, block) and UNTRANSPOSED_WEIGHTS not in target.turned_off


def _can_go_by_pointers(first: Tensor, *others: Tensor | None) -> bool:
    """Whether they lie as cuBLASLt needs them, and no dispatch mode of a user's would miss the call."""
    for x in (first, *others):
        if x is not None and not x.is_contiguous():
            return False
    return not torch._C._len_torch_dispatch_stack() or first.is_meta or recorder() is not None


def _route(
    a: ScaledTensor,
    b: ScaledTensor,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    *,
    fast_accumulate: bool,
    out: Tensor | None,
    accumulate: bool,
    target: Target,
    by_pointers: bool,
) -> Route:
    if (a.block, b.block) not in _RECIPE_OF_BLOCKS:
        pairs = ", ".join(f"{left} x {right}" for left, right in _RECIPE_OF_BLOCKS)
        raise ValueError(f"no FP8 GEMM takes blocks {a.block} x {b.block}; use one of {pairs}")
    if b.format != E4M3:
        raise ValueError(f"the second operand of an FP8 GEMM must be E4M3, not {b.format}")
    check_float("out_dtype", out_dtype)
    left = operand_of(a)
    right = operand_of(b)
    m, k = left.data.shape
    n = right.data.shape[0]
    check_tensor("b", right.data, (n, k), E4M3.dtype, a.device)
    if bias is not None:
        check_float("bias", bias.dtype)
        check_tensor("bias", bias, (n,), bias.dtype, a.device)
    if out is not None:
        check_tensor("out", out, (m, n), out_dtype, a.device)
    elif accumulate:
        raise ValueError("accumulate adds the product to out, and there is none")
    recipe = _RECIPE_OF_BLOCKS[a.block, b.block]
    if gemm_support(target, recipe) != "native" or not (m and n and k):
        if lack := missing_gemm(target, recipe):
            warnings.warn(f"fp8: GEMMs are emulated, which is slow: {lack}", stacklevel=3)
        return _emulated
    padded = functools.partial(_padded, target.capability)
    if not by_pointers or a.data.dim() != 2 or b.data.dim() != 2 or m % 16 or n % 16 or k % 16:
        return padded
    if a.block == _RUN and (k % SEGMENT or m % RUN or n % RUN or not (a.packed and b.packed)):
        return padded
    if accumulate:
        whole_segments = a.block != _STRIP or k % SEGMENT == 0
        fits = bias is None and whole_segments and accumulates_fp8(target, b.block)
    else:
        fuses_bias = bias is None or bias.dtype == out_dtype != torch.float32
        fits = fuses_bias and multiplies_directly(target, a.block)
    if not fits:
        return padded
    problem = cublaslt.Problem(
        m=m,
        n=n,
        k=k,
        a_dtype=a.data.dtype,
        b_dtype=b.data.dtype,
        out_dtype=out_dtype,
        scaling=_LT_SCALING[a.block],
        has_bias=bias is not None,
        fast_accumulate=fast_accumulate and a.block is None,
        accumulate=accumulate,
        b_by_columns=not b.data.is_contiguous(),
    )
    return _Direct(problem, a.device, padded)


def _padded(
    capability: tuple[int, int],
    a: ScaledTensor,
    b: ScaledTensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast: bool,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    product = tensor_cores.scaled_mm(
        operand_of(a),
        operand_of(b),
        dtype,
        bias,
        fast_accumulate=fast,
        capability=capability,
        out=None if accumulate else out,
    )
    return product if out is None or product is out else store(product, out, accumulate)


class _Direct:
    """Calls cuBLASLt. It goes the other way for addresses that are not aligned, and once cuBLASLt has refused."""

    def __init__(self, problem: cublaslt.Problem, device: torch.device, otherwise: Route) -> None:
        self._problem = problem
        self._device = device
        self._otherwise = otherwise
        self._matmul: Callable[..., None] | None = None
        if device.type == "meta":
            self._matmul = functools.partial(cublaslt.count_matmul, 2 * problem.m * problem.n * problem.k)
        self._refused = False
        last = _OUT + 1 if problem.has_bias else _OUT
        self._launch = self._launch_at([Place(index) for index in range(last + 1)], written=[_OUT])

    def __call__(
        self,
        a: ScaledTensor,
        b: ScaledTensor,
        dtype: torch.dtype,
        bias: Tensor | None,
        fast: bool,
        out: Tensor | None,
        accumulate: bool,
    ) -> Tensor:
        problem = self._problem
        a_scale = a.scale
        b_scale = b.scale
        if a.block == _STRIP:
            a_scale = a_scale.t().contiguous()
            b_scale = b_scale.t().contiguous()
        if out is None:
            out = torch.empty(problem.m, problem.n, dtype=dtype, device=self._device)
        tensors = [a.data, a_scale, b.data, b_scale, out]
        if bias is not None:
            tensors.append(bias)
        if self._can_take(tensors):
            if (noting := recorder()) is not None:
                written = noting.among_arguments([noting.place(out).tensor])
                noting.note(self._launch_at(list(map(noting.place, tensors)), written))
                return out
            with contextlib.suppress(NotReplayable):
                self._launch(tensors)
                return out
        return self._otherwise(a, b, dtype, bias, fast, out, accumulate)

    def _can_take(self, tensors: list[Tensor]) -> bool:
        addresses = list(map(Tensor.data_ptr, tensors))
        if self._refused or math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
            return False
        if self._matmul is None:
            try:
                matmul = cublaslt.Matmul(self._problem, self._device)
                matmul.prepare(*addresses)
                self._matmul = matmul.run
            except cublaslt.Refused as refusal:
                self._give_up(refusal)
        return not self._refused

    def _launch_at(self, places: list[Place], written: list[int]) -> Launch:
        """The places are those of `Matmul.run`'s arguments."""

        def launch(tensors: Sequence[Tensor]) -> None:
            addresses = []
            for index, offset in places:
                addresses.append(tensors[index].data_ptr() + offset)
            if self._matmul is None or math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
                raise NotReplayable
            try:
                self._matmul(*addresses)
            except cublaslt.Refused as refusal:
                self._give_up(refusal)
                raise NotReplayable(f"cuBLASLt refused a product that it had accepted: {refusal}") from None
            for index in written:
                torch._C._increment_version((tensors[index],))

        return launch

    def _give_up(self, refusal: cublaslt.Refused) -> None:
        self._refused = True
        problem = self._problem
        dispatch.replays.clear()  # which would ask again
        instead = "is added after its GEMM" if problem.accumulate else "goes through torch"
        warnings.warn(f"fp8: a {problem.m, problem.n} product {instead}: {refusal}", stacklevel=4)


def _emulated(
    a: ScaledTensor,
    b: ScaledTensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    fast: bool,
    out: Tensor | None,
    accumulate: bool,
) -> Tensor:
    left, right = (Operand(as_matrix(x.data), x.scale.contiguous(), *(x.block or ())) for x in (a, b))
    if out is None:
        out = left.data.new_empty(len(left.data), len(right.data), dtype=dtype)
    return multiply(left, right, bias, out, accumulate=accumulate)
