"""Estimates of the memory that a rank needs besides its training state."""

from megatron.trainer.model.parameters import linear_shapes
from megatron.trainer.plan.stages import Stage
from megatron.trainer.state.reducer import BUCKETS_IN_FLIGHT

# An allowance for the CUDA context, NCCL's buffers and the allocator's slack.
RUNTIME_BYTES = 3_000_000_000


def layer_bytes(stage: Stage, in_fp8: bool) -> int:
    """What one layer keeps of one micro-batch for its backward pass."""
    config, wide = stage.config, stage.dtype.itemsize
    model, operand = config.model, 1 if in_fp8 else wide
    (_, queries), (qkv, _), (expanded, _), (_, ffn) = linear_shapes(model, stage.tp)
    # Twice: a norm's input, a linear's input, and a dropout mask.
    stream = 2 * _stream_values(stage) * (wide + operand + (model.hidden_dropout > 0))
    fused, rebuilt = (
        in_fp8 and on for on in (config.precision.fused_casts, config.precision.recompute_linear_inputs)
    )
    # Attention's output is the projection's input, and is kept once: in FP8 if only the projection needs it.
    keeps_output = config.training.recompute_granularity != "selective" or not in_fp8 or rebuilt
    attention = qkv * wide + queries * (wide if keeps_output else operand)
    if model.position_embedding_type == "rope" and not fused:  # the rotated queries and keys are copies
        attention += (qkv + queries) // 2 * wide
    if model.qk_layernorm:  # their inputs, beside the results that attention keeps
        attention += (qkv + queries) // 2 * wide
    mlp = (expanded + 2 * ffn * (model.swiglu and not fused)) * wide
    mlp += ffn * ((0 if fused else wide) if rebuilt else operand)
    return stream + _tokens(stage) * (attention + mlp)


def activation_bytes(stage: Stage, micro_batches: int) -> int:
    """At the schedule's fullest moment."""
    config, wide = stage.config, stage.dtype.itemsize
    stages, chunks = config.parallel.pipeline_model_parallel_size, len(stage.chunks)
    sizes = {in_fp8: layer_bytes(stage, in_fp8) for in_fp8 in (False, True)}
    group = config.training.recompute_num_layers if config.training.recompute_method == "uniform" else 1
    kept = sum(
        _stream_values(stage) * wide // group if n in stage.recomputed else sizes[n in stage.fp8_layers]
        for n in stage.layers
    )
    later = stages - stage.index - 1
    warm_up = later if chunks == 1 else 2 * later + (chunks - 1) * stages
    total = kept * min(warm_up + 1, micro_batches * chunks) // chunks
    if stage.recomputed:
        total += group * sizes[bool(stage.fp8_layers)]
    if stage.is_last:  # the inputs of the last norm and of the head, and the logits
        total += (2 * _stream_values(stage) + _tokens(stage) * stage.vocab_rows) * wide
    return total


def scratch_bytes(stage: Stage) -> int:
    """The buffers of a layer's backward pass and of the gradients' reduction beside it, and converted weights."""
    backward = layer_bytes(stage, in_fp8=False)
    bucket = min(stage.config.bucket_size, stage.num_parameters) * (stage.dp > 1)
    return backward + BUCKETS_IN_FLIGHT * bucket * 8 + stage.converted_weight_bytes()


def _tokens(stage: Stage) -> int:
    return stage.config.model.seq_length * stage.config.training.micro_batch_size


def _stream_values(stage: Stage) -> int:
    """Of the residual stream, on one rank."""
    config = stage.config
    return _tokens(stage) * config.model.hidden_size // stage.tp**config.parallel.sequence_parallel
