"""The lines at a run's start that say what really runs."""

import math
import platform
from collections.abc import Sequence

import torch

from fp8 import kernels, mesh
from megatron.trainer.cluster.attention_backend import describe_attention
from megatron.trainer.cluster.device_paths import gemm_mode
from megatron.trainer.cluster.ranks import Rank
from megatron.trainer.config.run_config import MOST_ACCUMULATIONS, RunConfig
from megatron.trainer.model.gpus import peak_tflops
from megatron.trainer.model.parameters import Role, parameters
from megatron.trainer.support.units import format_count
from megatron.trainer.tuning.table import Tuning


def describe_run(config: RunConfig, rank: Rank, *, vocab_size: int, data: Sequence[str]) -> str:
    lines = {
        "model": _model(config, vocab_size),
        "batch": _batch(config),
        "device": _device(config, rank),
        "layout": _layout(config, rank),
        "kernels": kernels.describe(rank.device),
        "GEMMs": _gemms(config, rank),
        "attn": describe_attention(config, rank.target, rank.device),
        "links": _links(config, rank),
        "state": _state(config),
    }
    rows = [*lines.items(), *(("data", line) for line in data)]
    return "\n".join(f"{label:<8} {text}" for label, text in rows)


def _model(config: RunConfig, vocab_size: int) -> str:
    """It counts the vocabulary's padding, and a tied weight once."""
    model = config.model
    rows = model.padded_vocab_size(vocab_size, config.parallel.tensor_model_parallel_size)
    entries = [
        e for e in Tuning(model, config.tuning).rewritten(parameters(model, rows)) if e.role != Role.BUFFER
    ]
    count = sum(math.prod(entry.shape) for entry in entries if entry.role != Role.ADAPTER)
    text = (
        f"{model.family.upper()}, {format_count(count)} parameters: {model.num_layers} layers, "
        f"hidden {model.hidden_size}, {model.num_attention_heads} heads, vocabulary {vocab_size}"
    )
    if model.num_experts:
        text += f", {model.moe_router_topk} of {model.num_experts} experts for a token"
    if config.tuning.freezing_flag:
        trained = sum(math.prod(entry.shape) for entry in entries if not entry.is_frozen)
        text += f"; {format_count(trained)} are trained"
    if config.tuning.lora_rank:
        text += f", with adapters of rank {config.tuning.lora_rank} on {' '.join(config.tuning.lora_modules)}"
    return text


def _batch(config: RunConfig) -> str:
    training = config.training
    return (
        f"{training.global_batch_size} samples of {config.model.seq_length} tokens, "
        f"{training.micro_batch_size} at a time"
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"


def _device(config: RunConfig, rank: Rank) -> str:
    name = device_name(rank.device)
    noun = "ranks" if config.world_size > 1 else "rank"
    text = f"{name}, {config.world_size} {noun} over {rank.backend}"
    if peak := peak_tflops(name):
        text += f"; MFU is of {peak:g} TFLOP/s a GPU, its dense BF16 peak"
    return text


def _layout(config: RunConfig, rank: Rank) -> str:
    links = rank.links
    parallel = config.parallel
    sizes = {axis: links.along(axis).size for axis in links.axes if axis != "ep"}
    sizes["dp"] = links.readers.size
    parts = [" x ".join(f"{axis.upper()}{size}" for axis, size in sizes.items())]
    if parallel.sequence_parallel:
        parts.append("sequence parallel")
    if "ep" in links.axes:
        parts.append(f"experts over EP{parallel.expert_model_parallel_size} x TP{parallel.expert_parts}")
    if chunks := parallel.virtual_stages(config.model.num_layers):
        parts.append(f"{chunks} interleaved chunks")
    if parallel.pipeline_model_parallel_size > 1:
        obstacle = config.deferral_obstacle
        parts.append(
            f"weight gradients not deferred under {obstacle}" if obstacle else "deferred weight gradients"
        )
    if parallel.use_distributed_optimizer and links.dp.size > 1:
        sharded = "sharded optimizer"
        if parallel.fsdp_shards("grads"):
            sharded += " + gradients"
        if parallel.fsdp_shards("params"):
            sharded += " + weights"
        parts.append(sharded)
    if links.instances is not None:
        parts.append(f"{parallel.num_distributed_optimizer_instances} instances")
    return ", ".join(parts)


def _gemms(config: RunConfig, rank: Rank) -> str:
    precision = config.precision
    mode = gemm_mode(precision, rank.target)
    wide = _wide_type(config)
    if mode == "off":
        text = wide
    elif mode == "absent":
        text = f"{wide}, because this GPU has no FP8 tensor cores"
        if precision.scaling.needs:
            text += " for this recipe"
    else:
        text = f"FP8 {precision.fp8_format}, {precision.fp8_recipe} scaling, "
        if mode == "native":
            text += "native on tensor cores"
        else:
            text += f"emulated: FP8 operands, multiplied {kernels.describe_products(rank.device)}"
        if precision.outlier_channels:
            text += f"; {precision.outlier_channels} outlier channels"
        if plain := precision.plain_layers(config.model.num_layers):
            text += f"; {len(plain)} layers stay {wide}"
    if precision.uses_te:
        text += "; in Transformer Engine's layers"
    return text


def _links(config: RunConfig, rank: Rank) -> str:
    links = rank.links
    wide = _wide_type(config)
    not_all_fp8 = dict.fromkeys(links.axes, wide)
    not_all_fp8[mesh.GRADIENTS] = "FP32" if config.precision.main_grads_dtype == "fp32" else "BF16"
    if config.precision.uses_te:
        not_all_fp8["tp"] = "Transformer Engine's own and not counted"
    elif links.tp_gather.fp8 and config.parallel.sequence_parallel:
        not_all_fp8["tp"] = f"FP8 gathers and {wide} reductions"
    if links.ep_dispatch is not None and links.ep_dispatch.fp8:
        not_all_fp8["ep"] = f"FP8 to the experts and {wide} back"
    sizes = {axis: links.along(axis).size for axis in not_all_fp8}
    sizes[mesh.GRADIENTS] = max(link.size for link in (links.dp, links.expert_dp) if link)
    if config.optimizer.uses_muon:
        sizes[mesh.GRADIENTS] = links.homes.size
    parts = []
    for axis, text in not_all_fp8.items():
        if sizes[axis] == 1:
            parts.append(f"{axis} unused")
        elif links.along(axis).fp8:
            parts.append(f"{axis} FP8")
        else:
            parts.append(f"{axis} {text}")
    return ", ".join(parts)


def _state(config: RunConfig) -> str:
    precision = config.precision
    frozen_type = "FP8" if precision.holds_frozen_in_fp8 else _wide_type(config)
    if config.tuning.lora_rank and not config.tuning.lora_train_embeddings:
        return f"frozen linears in {frozen_type}; FP32 gradients, masters and moments for the adapters"
    compact = precision.compact_state
    if precision.fp8_param_gather:
        weights = "FP8"
    elif compact and not precision.uses_te:  # whose layers want weights of the activations' type
        weights = "FP16"
    else:
        weights = _wide_type(config)
    rest = "FP16 masters, FP8 and BF16 moments" if compact else "FP32 masters and moments"
    if config.optimizer.uses_muon:
        rest = "FP16 masters, int8 momentum" if compact else "FP32 masters and momentum"
        rest += " for Muon; AdamW for embeddings, the output layer and vectors"
    level = f"{precision.fp8_opt_level}: " if precision.fp8_opt_level else ""
    gradients = f"{str(precision.main_grads_dtype).upper()} gradients"
    if compact and precision.main_grads_dtype == "fp32" and not config.given.get("main_grads_dtype"):
        gradients += (
            f" (BF16 cannot sum {config.micro_batches(config.training.global_batch_size)} micro-batches)"
        )
    elif config.drained_sum_bytes(of_experts=False):
        gradients += f" (reduced every {MOST_ACCUMULATIONS['bf16']} micro-batches)"
    if config.tuning.freezing_flag:
        rest += f"; frozen linears in {frozen_type}"
    return f"{level}{weights} weights, {gradients}, {rest}"


def _wide_type(config: RunConfig) -> str:
    return "BF16" if config.precision.bf16 else "FP32"
