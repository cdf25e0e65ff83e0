"""Estimates of what a rank takes of its GPU's memory beyond its tensors.

torch's caching allocator keeps every segment that it has got from CUDA. It cuts a tensor from the smallest free block
that holds it, and never joins two segments. tests/simulator/test_plan.py holds the shares here against it.
"""

from megatron.trainer.plan import activations
from megatron.trainer.plan.stages import Stage

RUNTIME_BYTES = 2_000_000_000  # outside the allocator: the CUDA context and NCCL's buffers

_WORKSPACE_BYTES = 128 << 20  # cuBLAS's, and the pool of small tensors
_ROUNDED_SHARE = 0.015  # of the state: a segment is a multiple of 2 MiB, or 20 MiB for tensors below 10
_CASTS_SHARE = 0.2  # of the cached weights, which settle in blocks that activations had, and split them
_FP8_SHARE = 0.1  # of FP8 layers' activations: a kept cast takes the block of a wider tensor that has gone
_INTERLEAVED_FP8_SHARE = 0.15  # the same, where chunks free their activations out of order


def slack_bytes(stage: Stage, micro_batches: int) -> int:
    """What the allocator reserves beyond the peak of the tensors."""
    in_fp8 = len(stage.fp8_layers) / len(stage.layers)
    share = _FP8_SHARE if len(stage.chunks) == 1 else _INTERLEAVED_FP8_SHARE
    stranded = share * in_fp8 * activations.activation_bytes(stage, micro_batches)
    # The blocks that one layer works in are split by what outlives it, however little is kept.
    stranded = max(stranded, *(run.layer.kept_bytes(run.work) for run in stage.layer_runs))
    # Logits and gathered weights fit in no layer's block, so they get a second segment once their first is split.
    logits = stage.ends.output_layer.logits_bytes(stage.plain_work) if stage.is_last else 0
    largest = logits + stage.gathered_bytes()
    lasting = _ROUNDED_SHARE * stage.even_state_bytes + _CASTS_SHARE * stage.weight_cache_bytes()
    return round(_WORKSPACE_BYTES + lasting + stranded + largest)
