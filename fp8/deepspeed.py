"""Our linears and our optimizer under DeepSpeed's ZeRO, from a plain DeepSpeed config."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fp8.conversion import convert
from fp8.optim import AdamW
from fp8.recipes import Recipe

# The settings that leave a layer's arithmetic and the optimizer's state to us. Any other must be off.
_SETTINGS = """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping
    optimizer scheduler bf16 bfloat16 zero_optimization zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
    data_types communication_data_type prescale_gradients gradient_predivide_factor activation_checkpointing
    steps_per_print wall_clock_breakdown dump_state memory_breakdown tensorboard wandb comet csv_monitor
    flops_profiler comms_logger timers dataloader_drop_last checkpoint"""
_ZERO_SETTINGS = """stage overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
    allgather_bucket_size round_robin_gradients sub_group_size ignore_unused_parameters load_from_fp32_weights
    stage3_max_live_parameters stage3_max_reuse_distance stage3_prefetch_bucket_size
    stage3_param_persistence_threshold stage3_model_persistence_threshold stage3_gather_16bit_weights_on_model_save"""
_ADAM_SETTINGS = {"lr", "betas", "eps", "weight_decay"}
_REASONS = {
    "fp16": "FP16 with loss scaling is not supported; enable bf16",
    "offload_optimizer": "an offloaded optimizer must be DeepSpeed's own",
    "elastic_checkpoint": "it repartitions moments as if they were FP32",
    "load_universal": "it repartitions moments as if they were FP32",
    "zero_quantized_weights": "weights would be rounded twice",
}


def initialize(
    model: nn.Module,
    config: Mapping[str, Any] | str | os.PathLike[str],
    recipe: Recipe | str = "tensorwise",
    *,
    skip: Callable[[str, nn.Linear], bool] | None = None,
    model_parameters: Iterable[Any] | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """`deepspeed.initialize`, after `fp8.convert`, and with `fp8.optim.AdamW` as the config's Adam or AdamW.

    `options` go to DeepSpeed. Each group of `model_parameters` becomes two: its matrices, and its vectors.
    """
    settings = dict(config) if isinstance(config, Mapping) else json.loads(Path(config).read_bytes())
    if faults := [
        *_faults(settings),
        *["optimizer=: describe it in the config instead"] * ("optimizer" in options),
    ]:
        raise ValueError("fp8.deepspeed.initialize cannot follow:\n  " + "\n  ".join(faults))
    import deepspeed

    adam = {
        name: value
        for name, value in settings.pop("optimizer").get("params", {}).items()
        if name in _ADAM_SETTINGS
    }
    groups = _groups(list(model.parameters() if model_parameters is None else model_parameters))
    adam.setdefault("weight_decay", 0.0)  # as DeepSpeed does
    optimizer = AdamW(groups, **adam)
    settings["zero_allow_untested_optimizer"] = True
    return deepspeed.initialize(
        model=convert(model, recipe, skip=skip), optimizer=optimizer, config=settings, **options
    )


def _faults(settings: Mapping[str, Any]) -> Iterator[str]:
    sections = (
        ("", settings, _SETTINGS),
        ("zero_optimization.", settings.get("zero_optimization") or {}, _ZERO_SETTINGS),
        (
            "checkpoint.",
            settings.get("checkpoint") or {},
            "tag_validation use_node_local_storage parallel_write",
        ),
    )
    for prefix, section, known in sections:
        for name, value in section.items():
            if _is_on(value) and name not in known.split():
                yield f"{prefix}{name}: {_REASONS.get(name, 'it has not been checked with FP8 layers; turn it off')}"
    optimizer = settings.get("optimizer") or {}
    if str(optimizer.get("type")).lower() not in ("adam", "adamw"):
        yield f"optimizer.type {optimizer.get('type')}: the optimizer is AdamW; give Adam or AdamW"
    for name, value in optimizer.get("params", {}).items():
        is_neutral = name == "torch_adam" or (name in ("adam_w_mode", "bias_correction") and value is True)
        if value == "auto" or not (name in _ADAM_SETTINGS or is_neutral):
            yield f"optimizer.params.{name} {value}: give numbers for {', '.join(sorted(_ADAM_SETTINGS))}"


def _is_on(value: Any) -> bool:
    if isinstance(value, Mapping):
        return bool(value and value.get("enabled", True) and value.get("device") != "none")
    return bool(value)


def _groups(given: list[Any]) -> list[dict[str, Any]]:
    """ZeRO lays each group out as one vector, and only matrices are to have three-byte moments."""
    groups = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        trained = [param for param in group["params"] if param.requires_grad]
        for of_matrices in (True, False):
            # Under `zero.Init` a parameter is empty, and remembers its shape.
            if params := [p for p in trained if (len(getattr(p, "ds_shape", p.shape)) > 1) == of_matrices]:
                groups.append({**group, "params": params, "flattened": of_matrices})
    return groups
