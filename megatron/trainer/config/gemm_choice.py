"""`--fp8-format auto`: whether a model's layers are large enough to gain from FP8 tensor cores."""

from megatron.trainer.config.run import RunConfig

# Estimates from an H100's data sheet, derated as large GEMMs and streaming kernels usually are; not measured.
_BF16_FLOPS, _FP8_FLOPS, _BYTES_PER_SECOND = 650e12, 1200e12, 2.7e12
_CAST_BYTES = 5  # for each value: read in 16 bits and written in both layouts, and again after a wrong guess
_LAUNCH_SECONDS = 300e-6  # of a layer's casts, which a small layer's GEMMs do not hide


def choose_gemms(config: RunConfig, tensor_cores: bool) -> None:
    """Replaces `auto` with a format, and says so. Without FP8 tensor cores there is no speed to weigh."""
    precision = config.precision
    if precision.fp8_format != "auto":
        return
    saved, spent = _layer_seconds(config)
    precision.fp8_format = "none" if tensor_cores and saved <= spent else "hybrid"
    if precision.fp8_format == "none":
        config.notices.append(
            f"--fp8-format auto keeps the GEMMs out of FP8: by estimate it would save {saved * 1e3:.2f} ms a layer "
            f"and its casts would cost {spent * 1e3:.2f} ms. --fp8-format hybrid overrides this"
        )


def _layer_seconds(config: RunConfig) -> tuple[float, float]:
    """For one micro-batch's forward and backward pass on one rank: what FP8 GEMMs save, and what casts cost."""
    model, ranks = config.model, config.parallel.tensor_model_parallel_size
    tokens = config.training.micro_batch_size * model.seq_length
    # Each of the four linears has the hidden size on one side; these are their other sides.
    heads = 2 * (model.num_attention_heads + model.num_query_groups) * model.kv_channels
    split = (heads + (3 if model.swiglu else 2) * model.ffn_hidden_size) / ranks
    flops, values = 6 * tokens * model.hidden_size * split, tokens * (4 * model.hidden_size + split)
    return (
        flops / _BF16_FLOPS - flops / _FP8_FLOPS,
        values * _CAST_BYTES / _BYTES_PER_SECOND + _LAUNCH_SECONDS,
    )
