"""The trainer's proofs for a program of a user's: each kernel and each recipe's GEMMs, before their first use on a GPU.

A path that fails is turned off in this process, with a warning. No rank waits for another.
"""

import functools
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from fp8.checks.comparing import Proofs, failure_of
from fp8.checks.gemms import GemmUses, gemm_proofs
from fp8.checks.proofs import PROOFS, Example, prove
from fp8.formats import FLOAT_DTYPES
from fp8.kernels import dispatch
from fp8.kernels.producers import Production
from fp8.kernels.tensor_cores import target_of
from fp8.recipes import Recipe
from fp8.scaling import RECIPES
from fp8.target import DIRECT_GEMMS, FP8_ACCUMULATION, TENSOR_CORES

_WITH_BLOCKS = ("cast", "cast_produced", "cast_heads", "decode")
_WITH_ACTIVATIONS = ("cast_produced", "produce", "weigh_activation")
_one_at_a_time = threading.Lock()


def prove_by_name(name: str, device: torch.device) -> None:
    """Of a recipe or of a kernel."""
    kernels = dispatch.kernels_for(device)
    with _one_at_a_time:
        if name in kernels.proved:
            return
        if name in RECIPES:
            dispatch.failed_paths.update(failures(_recipe_proofs(Recipe(name), device), device))
        elif failures({f"the {name} kernel": functools.partial(_prove_kernel, name, device)}, device):
            dispatch.turn_off(device, name)
        kernels.proved.add(name)


def failures(proofs: Proofs, device: torch.device) -> dict[str, str]:
    """Warns of each, and returns the reasons.

    The proofs get a thread of their own, which has none of the caller's modes: autocast, a default device, or a
    function that is being recorded. Only the default dtype is shared by all threads.
    """
    gpu = None
    if device.type == "cuda":
        gpu = torch.cuda.current_device() if device.index is None else device.index

    def run() -> dict[str, str | None]:
        dispatch.proving.is_on = True
        if gpu is not None:
            torch.cuda.set_device(gpu)
        return {path: failure_of(proof) for path, proof in proofs.items()}

    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with ThreadPoolExecutor(1, "fp8-proofs") as thread:
            reasons = {path: reason for path, reason in thread.submit(run).result().items() if reason}
    finally:
        torch.set_default_dtype(default_dtype)
    for path, reason in reasons.items():
        warnings.warn(
            f"fp8: running more slowly without {path}, which failed its check: {reason}", stacklevel=2
        )
    return reasons


def _recipe_proofs(recipe: Recipe, device: torch.device) -> Proofs:
    target = target_of(device).without(*dispatch.failed_paths)
    by_dtype = [
        gemm_proofs(GemmUses(dtype, dtype, recipe, fp8_gemms=True, has_experts=False), target, device)
        for dtype in FLOAT_DTYPES
    ]

    def in_each_dtype(path: str) -> None:
        for proofs in by_dtype:
            if (proof := proofs[path]) is not None:
                proof()

    return {
        path: functools.partial(in_each_dtype, path)
        for path in (TENSOR_CORES, DIRECT_GEMMS, FP8_ACCUMULATION)
    }


def _prove_kernel(name: str, device: torch.device) -> None:
    for kernel in PROOFS:
        if kernel.name == name:
            for example in dict.fromkeys(_examples(name)):
                prove(kernel, example, device)


def _examples(name: str) -> Iterator[Example]:
    """Later calls may have other arguments than the first, so each thing that the kernel depends on is varied."""
    for dtype in FLOAT_DTYPES:
        yield Example(dtype, saves_fp8=True, has_outliers=True)
    if name in _WITH_BLOCKS:
        for recipe in map(Recipe, RECIPES):
            blocks = tuple(dict.fromkeys((recipe.activation_block, recipe.weight_block)))
            yield Example(
                blocks=blocks,
                gradient_format=recipe.gradient_format,
                packed=recipe.scaling.packed,
                saves_fp8=True,
                has_outliers=True,
            )
    if name in _WITH_ACTIVATIONS:
        yield Example(activation=Production.GELU_TANH, saves_fp8=True, has_outliers=True)
        yield Example(activation=Production.SWIGLU, saves_fp8=True, has_outliers=True)
        yield Example(activation=Production.GEGLU, saves_fp8=True, has_outliers=True)
    if name == "weigh_activation":
        yield Example(activation=Production.QUICK_GEGLU)
