"""Which of a device's paths a run's flags ask for."""

import torch

import fp8
from fp8.gemm import gemm_support
from fp8.kernels.producers import Production
from fp8.mcore.proofs import FastPaths
from fp8.target import Target
from megatron.trainer.cluster.attention_backend import attention_uses
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.precision import PrecisionConfig
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.support.errors import UserError


def make_recipe(precision: PrecisionConfig) -> fp8.Recipe:
    return fp8.Recipe(
        precision.fp8_recipe,
        gradient_format=fp8.E4M3 if precision.fp8_format == "e4m3" else fp8.E5M2,
        margin=precision.fp8_margin,
        amax_history_len=precision.fp8_amax_history_len,
        amax_compute_algo=precision.fp8_amax_compute_algo,
        cache_weights=precision.fp8_weight_cache,
    )


def gemm_mode(precision: PrecisionConfig, device: torch.device | Target) -> str:
    """ "native", "emulated", "absent" on a GPU without FP8 tensor cores, or "off"."""
    if not precision.fp8_gemms:
        return "off"
    try:
        return gemm_support(device, precision.fp8_recipe)
    except ValueError as error:
        raise UserError(f"--fp8-recipe {precision.fp8_recipe}: {error}") from None


def _activation(model: ModelConfig) -> Production:
    if model.swiglu:
        return Production.SWIGLU
    if model.geglu:
        return Production.GEGLU
    if model.quick_geglu:
        return Production.QUICK_GEGLU
    return Production.GELU_TANH if model.openai_gelu else Production.GELU


def fast_paths_of(config: RunConfig) -> FastPaths:
    model = config.model
    precision = config.precision
    own_gemms = precision.fp8_gemms and (precision.fp8_output_layer or not precision.uses_te)
    activation = _activation(model)
    return FastPaths(
        dtype=torch.bfloat16 if precision.bf16 else torch.float32,
        grad_dtype=torch.float32 if precision.main_grads_dtype == "fp32" else torch.bfloat16,
        compact_state=precision.compact_state,
        recipe=make_recipe(precision) if precision.uses_fp8 else None,
        fp8_gemms=own_gemms,
        activation=activation if precision.has_fusable_layers else None,
        attention=attention_uses(config),
        expert_activation=activation if model.num_experts else None,
        saves_fp8=bool(precision.fp8_saved_activations),
        has_outliers=precision.outlier_channels > 0,
        has_muon=config.optimizer.uses_muon,
    )
