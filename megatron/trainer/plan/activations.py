"""Estimates of the memory that a rank needs besides its training state."""

from megatron.trainer.plan.stages import LocalParameter, Stage
from megatron.trainer.state.gradient_scatter import GRADIENTS_IN_FLIGHT
from megatron.trainer.state.reducer import BUCKETS_IN_FLIGHT


def activation_bytes(stage: Stage, micro_batches: int) -> int:
    """At the schedule's fullest moment."""
    total = micro_batch_bytes(stage) * _chunks_in_flight(stage, micro_batches) // len(stage.chunks)
    # Backward frees a chunk's later layers before it rebuilds an earlier one.
    if stage.chunks[0][-1] in stage.recomputed:
        work = stage.fp8_work if stage.fp8_layers else stage.plain_work
        total += _recomputed_together(stage) * max(run.layer.kept_bytes(work) for run in stage.layer_runs)
    if stage.is_first:
        total += stage.ends.embedding.kept_bytes(stage.plain_work)
    if stage.is_last:
        total += sum(block.kept_bytes(stage.plain_work) for block in stage.ends.last_blocks)
    return total


def micro_batch_bytes(stage: Stage) -> int:
    """What all the stage's layers keep of one micro-batch."""
    input_bytes = stage.stream_values * stage.plain_work.value_bytes // _recomputed_together(stage)
    return sum(
        count * (input_bytes if run.is_recomputed else run.layer.kept_bytes(run.work))
        for run, count in stage.layer_runs.items()
    )


def scratch_bytes(stage: Stage) -> int:
    """The buffers of a layer's backward pass and of the gradients' reduction beside it, and converted weights."""
    work = stage.plain_work
    layers = [run.layer for run in stage.layer_runs]
    # Where layers differ, it is the largest one's gradients with the most that any needs beyond its own.
    backward = max(layer.kept_bytes(work) for layer in layers)
    backward += max(layer.scratch_bytes(work) - layer.kept_bytes(work) for layer in layers)
    if stage.is_last:  # the logits have gone by then
        backward = max(backward - stage.ends.output_layer.logits_bytes(work), 0)
    bucket = min(stage.config.bucket_size, sum(p.size for p in stage.parameters)) if stage.dp > 1 else 0
    widest = max((_reduced_bytes(stage, p) for p in stage.matrices), default=0)
    reduction = max(BUCKETS_IN_FLIGHT * bucket * widest, _scattered_bytes(stage))
    # A weight that is frozen in FP8 is transposed for each backward pass.
    transposed = max((p.size for p in stage.fp8_linears if p.entry.is_frozen), default=0)
    return backward + reduction + transposed + stage.converted_weight_bytes() + stage.gathered_bytes()


def _recomputed_together(stage: Stage) -> int:
    """So many recomputed layers keep one input between them, and are rebuilt at once."""
    training = stage.config.training
    return training.recompute_num_layers if training.recompute_method == "uniform" else 1


def _chunks_in_flight(stage: Stage, micro_batches: int) -> int:
    """The most forward passes through a chunk whose backward pass is still to come."""
    stages = stage.config.parallel.pipeline_model_parallel_size
    chunks = len(stage.chunks)
    warm_up = stage.later_stages if chunks == 1 else 2 * stage.later_stages + (chunks - 1) * stages
    return min(warm_up + 1, micro_batches * chunks)


def _reduced_bytes(stage: Stage, matrix: LocalParameter) -> int:
    """For one value of a gradient on its way to its owner: itself, and its messages sent and received."""
    in_fp8 = "dp" in stage.config.precision.fp8_links
    return matrix.grad_bytes + (2 if in_fp8 else matrix.grad_bytes)


def _scattered_bytes(stage: Stage) -> int:
    """One micro-batch's gradients on their way to their owners."""
    sizes = [stage.padded(p) * _reduced_bytes(stage, p) for p in stage.matrices if not p.dtypes.whole_grad]
    return max(
        (sum(sizes[first : first + GRADIENTS_IN_FLIGHT + 1]) for first in range(len(sizes))), default=0
    )
