"""Estimates of the memory that a rank needs besides its training state."""

from megatron.trainer.model.parameters import linear_shapes
from megatron.trainer.plan.stages import Held, Stage
from megatron.trainer.state.gradient_scatter import GRADIENTS_IN_FLIGHT
from megatron.trainer.state.reducer import BUCKETS_IN_FLIGHT


def layer_bytes(stage: Stage, in_fp8: bool, whole: bool = False) -> int:
    """What one layer keeps of one micro-batch for its backward pass, or would if it were `whole` instead of tiled."""
    config, wide = stage.config, stage.dtype.itemsize
    operand = 1 if in_fp8 else wide
    # Twice: a norm's input, a linear's input, and a dropout mask.
    stream = 2 * _stream_values(stage) * (wide + operand + (config.model.hidden_dropout > 0))
    total = stream + stage.tokens * _attention_bytes(stage, in_fp8)
    if config.training.mlp_tiles > 1 and not whole:  # it keeps its input as it came
        return total + _stream_values(stage) * (wide - operand)
    return total + stage.tokens * _mlp_bytes(stage, in_fp8) + _routed_bytes(stage, operand)


def _routed_bytes(stage: Stage, operand: int) -> int:
    """What experts add to the average layer: a copy of a token for each, and the router's input and scores."""
    model, wide = stage.config.model, stage.dtype.itemsize
    tokens = stage.routed_tokens * model.hidden_size * operand + _stream_values(stage) * (wide - operand)
    scores = stage.tokens // stage.tp * model.num_experts * 8
    return (tokens + scores) * len(stage.expert_layers) // len(stage.layers)


def _attention_bytes(stage: Stage, in_fp8: bool) -> int:
    """For one token."""
    config, wide = stage.config, stage.dtype.itemsize
    model, operand = config.model, 1 if in_fp8 else wide
    (_, queries), (qkv, _), *_ = linear_shapes(model, stage.tp)
    is_repeated = config.training.recompute_granularity == "selective"
    # The projection keeps attention's output as it is wherever it can cast that again.
    rebuilds = config.precision.recompute_linear_inputs or not (is_repeated or stage.cp > 1)
    total = queries * (wide if rebuilds else operand)
    rotated = (qkv + queries) // 2 * wide
    if stage.cp > 1 and not is_repeated:  # attention's tensors are those that came over the link
        return total + (stage.exchanged_width + queries) * wide + qkv * wide * model.qk_layernorm
    total += qkv * wide
    if stage.packs_attention and config.training.micro_batch_size > 1 and not is_repeated:
        total += queries * wide  # attention keeps copies that go sample by sample, its output among them
    elif model.position_embedding_type == "rope" and not stage.is_fused(in_fp8):
        total += rotated  # the rotated queries and keys are copies
    return total + rotated * model.qk_layernorm  # the norms' inputs, beside the results that attention keeps


def _mlp_bytes(stage: Stage, in_fp8: bool) -> int:
    """For one token."""
    config, wide, fused = stage.config, stage.dtype.itemsize, stage.is_fused(in_fp8)
    fused |= bool(stage.expert_layers)  # whose activation is one kernel in any precision
    *_, (expanded, _), (_, ffn) = linear_shapes(config.model, stage.tp)
    total = (expanded + 2 * ffn * (config.model.swiglu and not fused)) * wide
    if in_fp8 and config.precision.recompute_linear_inputs:
        return total + ffn * (0 if fused else wide)
    return total + ffn * (1 if in_fp8 else wide)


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
    # Backward frees a chunk's later layers before it rebuilds an earlier one.
    if stage.chunks[0][-1] in stage.recomputed:
        total += group * sizes[bool(stage.fp8_layers)]
    if stage.is_last:  # the inputs of the last norm and of the head
        total += 2 * _stream_values(stage) * wide
    return total + logits_bytes(stage)


def logits_bytes(stage: Stage) -> int:
    """Of one tile."""
    logits = stage.tokens * stage.vocab_rows // (stage.config.training.loss_tiles or 1)
    return logits * stage.dtype.itemsize if stage.is_last else 0


def scratch_bytes(stage: Stage) -> int:
    """The buffers of a layer's backward pass and of the gradients' reduction beside it, and converted weights."""
    backward, model = layer_bytes(stage, in_fp8=False), stage.config.model
    if (tiles := stage.config.training.mlp_tiles) > 1:
        backward += stage.tokens * _mlp_bytes(stage, in_fp8=False) // tiles
    elif stage.expert_layers:  # tokens on their way, and the gradients of all experts before they are added
        backward += 3 * stage.routed_tokens * model.hidden_size * stage.dtype.itemsize
        backward += 2 * max(p.size for p in stage.matrices if p.entry.experts)
    elif model.swiglu and not stage.is_fused(in_fp8=False):
        # The gate's two results are gone before their gradients come.
        backward -= stage.tokens * 2 * model.ffn_hidden_size // stage.tp * stage.dtype.itemsize
    bucket = min(stage.config.bucket_size, stage.num_parameters) * (stage.dp > 1)
    widest = max(_reduced_bytes(stage, p) for p in stage.matrices)
    reduction = max(BUCKETS_IN_FLIGHT * bucket * widest, _scattered_bytes(stage))
    return backward + reduction + stage.converted_weight_bytes() + stage.gathered_bytes()


def _reduced_bytes(stage: Stage, held: Held) -> int:
    """For one value of a gradient on its way to its owner: itself, and its messages sent and received."""
    in_fp8 = "dp" in stage.config.precision.fp8_links
    return held.grad_bytes + (2 if in_fp8 else held.grad_bytes)


def _scattered_bytes(stage: Stage) -> int:
    """One micro-batch's gradients on their way to their owners."""
    sizes = [stage.padded(p) * _reduced_bytes(stage, p) for p in stage.matrices if not p.storage.whole_grad]
    return max(
        (sum(sizes[first : first + GRADIENTS_IN_FLIGHT + 1]) for first in range(len(sizes))), default=0
    )


def _stream_values(stage: Stage) -> int:
    """Of the residual stream, on one rank."""
    config = stage.config
    return stage.tokens * config.model.hidden_size // stage.tp**config.parallel.sequence_parallel
