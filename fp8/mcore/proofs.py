"""Before a run trusts a fast path, it compares it on its own device with plain PyTorch.

A path that raises or differs on any rank is turned off on all of them. The run is then slower, but not wrong.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.transformer_config import TransformerConfig

from fp8.checks import first_use
from fp8.checks.comparing import Proofs, failure_of
from fp8.checks.gemms import GemmUses, gemm_proofs
from fp8.checks.proofs import PROOFS, Example, prove
from fp8.comm import Link
from fp8.kernels import dispatch
from fp8.kernels.producers import Production
from fp8.mcore.attention_proofs import (
    AttentionUses,
    cudnn_proof,
    delta_rule_proof,
    fused_proof,
    sinks_proof,
    varlen_proof,
)
from fp8.mcore.layers.delta_rule import FLASH_LINEAR_ATTENTION
from fp8.mcore.layers.documents import Problem, Reach
from fp8.mcore.layers.sink_attention import FLASH_WITH_SINKS
from fp8.mcore.layers.varlen_attention import KERNELS
from fp8.mcore.parallel.links import Links
from fp8.recipes import Recipe
from fp8.target import (
    CUDNN_ATTENTION,
    FUSED_ATTENTION,
    Target,
)

_EVERY_RUN = (
    "adamw",
    "add_squares",
    "add_row_sums",
    "softmax_statistics",
    "softmax_gradient",
    "add_indexed_rows",
)
_FUSED_LAYER = ("produce", "produce_heads", "rotary", "row_statistics", "add_residual", "norm_backward")
_EXPERTS = ("pick_rows", "weigh_activation")
_MUON = ("advance_momentum", "descend")
_ON_CPUS = ("product", "attention", "attention_backward")
_USUAL_LENGTH = 2048  # a config does not say how long its samples are


class FastPaths(NamedTuple):
    """What a run computes. `recipe` is None without any FP8, and `activation` without fused layers."""

    dtype: torch.dtype
    grad_dtype: torch.dtype  # of the accumulators
    compact_state: bool
    recipe: Recipe | None
    fp8_gemms: bool
    activation: Production | None
    attention: AttentionUses
    expert_activation: Production | None = None  # None without experts
    saves_fp8: bool = False
    has_outliers: bool = False
    has_muon: bool = False


def prove_fast_paths(
    uses: FastPaths, target: Target, world: Link, device: torch.device
) -> tuple[Target, list[str]]:
    """Returns the target without the paths that failed, and a message for each. Every rank must call it.

    It takes the place of the library's proofs at first use.
    """
    dispatch.kernels_for(device).proves_at_first_use = False
    find_failures = functools.partial(_failures, world=world, device=device)
    notices = []
    for name, failure in find_failures(_kernel_proofs(uses, device)).items():
        dispatch.turn_off(device, name)
        notices.append(_notice(f"the {name} kernel", failure))
    target, failures = _prove_libraries(uses, target, device, find_failures)
    return target, notices + [_notice(name, failure) for name, failure in failures.items()]


def proved_for_layers(
    config: TransformerConfig,
    links: Links,
    recipe: Recipe | None,
    *,
    causal: bool,
    windows: Sequence[tuple[int, int] | None],
) -> Links:
    """For a program of a user's: its links, with a target that lacks the paths which fail on this rank."""
    device = links.device
    target = links.target
    if target is None or device is None or device.type != "cuda" or not dispatch.may_prove(device):
        return links
    uses = _fast_paths_of(config, recipe, causal, windows)
    return dataclasses.replace(links, target=_proved_alone(uses, target, device))


def _fast_paths_of(
    config: TransformerConfig, recipe: Recipe | None, causal: bool, windows: Sequence[tuple[int, int] | None]
) -> FastPaths:
    tp = config.tensor_model_parallel_size
    plain = Reach(-1, 0 if causal else -1)
    whole = Problem(
        dtype=config.params_dtype,
        length=_USUAL_LENGTH,
        heads=config.num_attention_heads // tp,
        groups=max(config.num_query_groups // tp, 1),
        width=config.kv_channels,
        reach=plain,
        dropout=config.attention_dropout,
    )
    windowed = (Reach(left, 0 if causal else right) for left, right in filter(None, windows))
    reaches = dict.fromkeys((plain, *windowed))
    return FastPaths(
        dtype=config.params_dtype,
        grad_dtype=config.params_dtype,
        compact_state=False,
        recipe=recipe,
        fp8_gemms=recipe is not None,
        activation=None,
        attention=AttentionUses(whole, tuple(reaches)),
        # No kernel is proved here, so it matters only that there are experts.
        expert_activation=Production.GELU if config.num_moe_experts else None,
    )


@functools.cache
def _proved_alone(uses: FastPaths, target: Target, device: torch.device) -> Target:
    """The kernels are left to their first use."""
    return _prove_libraries(uses, target, device, functools.partial(first_use.failures, device=device))[0]


def _prove_libraries(
    uses: FastPaths, target: Target, device: torch.device, find_failures: Callable[[Proofs], dict[str, str]]
) -> tuple[Target, dict[str, str]]:
    """The GEMMs and attention kernels of torch and NVIDIA."""
    gemms = GemmUses(
        dtype=uses.dtype,
        grad_dtype=uses.grad_dtype,
        recipe=uses.recipe or Recipe(),
        fp8_gemms=uses.fp8_gemms,
        has_experts=bool(uses.expert_activation),
    )
    attention: Proofs = {
        CUDNN_ATTENTION: cudnn_proof(uses.attention, target, device),
        FUSED_ATTENTION: fused_proof(uses.attention, target, device),
        FLASH_WITH_SINKS: sinks_proof(uses.attention, target, device),
        FLASH_LINEAR_ATTENTION: delta_rule_proof(uses.attention, target, device),
    }
    failures = find_failures(gemm_proofs(gemms, target, device) | attention)
    target = target.without(*failures)
    if attention[FLASH_LINEAR_ATTENTION] is not None and FLASH_LINEAR_ATTENTION not in failures:
        target = target.including(FLASH_LINEAR_ATTENTION)
    if not uses.attention.packed:
        return target, failures
    # One at a time and the fastest first, since a kernel that passes spares the slower ones their proofs.
    for kernel in KERNELS:
        proof = varlen_proof(kernel, uses.attention, target, device)
        failures |= find_failures({kernel.name: proof})
        if kernel.name in failures:
            target = target.without(kernel.name)
        elif proof is not None:
            target = target.including(kernel.name)
    return target, failures


def _failures(proofs: Proofs, world: Link, device: torch.device) -> dict[str, str]:
    """Of the proofs that failed on any rank: the first such rank, and on that rank the reason."""
    reasons = {name: failure_of(proof) for name, proof in proofs.items()}
    own = torch.tensor([world.rank if reason else world.size for reason in reasons.values()], device=device)
    first_ranks = world.all_reduce_exact(own, dist.ReduceOp.MIN).tolist()
    return {
        name: f"rank {rank}: {reasons[name]}" if rank == world.rank else f"rank {rank}"
        for name, rank in zip(reasons, first_ranks, strict=True)
        if rank < world.size
    }


def _notice(path: str, failure: str) -> str:
    return f"running more slowly without {path}, which failed its check on {failure}"


def _kernel_proofs(uses: FastPaths, device: torch.device) -> Proofs:
    recipe = uses.recipe or Recipe()
    blocks = tuple(dict.fromkeys((recipe.activation_block, recipe.weight_block)))
    example = Example(
        dtype=uses.dtype,
        blocks=blocks,
        gradient_format=recipe.gradient_format,
        activation=uses.activation or uses.expert_activation or Production.GELU,
        compact_state=uses.compact_state,
        packed=recipe.scaling.packed,
        saves_fp8=uses.saves_fp8,
        has_outliers=uses.has_outliers,
    )
    needs = dict.fromkeys(_EVERY_RUN, True) | dict.fromkeys(_FUSED_LAYER, bool(uses.activation))
    needs["cast_produced"] = uses.fp8_gemms  # in fused layers, and in a head
    needs["cast_heads"] = uses.fp8_gemms and bool(uses.activation)
    needs |= dict.fromkeys(_EXPERTS, bool(uses.expert_activation))
    needs |= dict.fromkeys(_MUON, uses.has_muon)
    needs |= dict.fromkeys(_ON_CPUS, uses.dtype != torch.float32 or uses.fp8_gemms)
    kernels = dispatch.kernels_for(device)
    return {
        kernel.name: functools.partial(prove, kernel, example, device)
        if kernel.native_variant(kernels)
        else None
        for kernel in PROOFS
        if needs.get(kernel.name, uses.recipe)
    }
