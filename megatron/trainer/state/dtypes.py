"""The dtypes of a parameter's weight, gradient, master and moments."""

from dataclasses import dataclass, replace

import torch

from fp8.formats import E4M3
from fp8.kernels.operand import SEGMENT
from fp8.scaling import Block
from megatron.trainer.config.run_config import MOST_ACCUMULATIONS, RunConfig
from megatron.trainer.model.parameters import OUTPUT_WEIGHT, WORD_EMBEDDINGS, Parameter, Role
from megatron.trainer.model.update_rules import ADAMW, Form, UpdateRule, rule_of

GRADIENT_BLOCK = (1, 128)


@dataclass(frozen=True)
class StateDtypes:
    """The dtype of each copy. An FP8 `weight` has one scale per `weight_block`, which may be `packed`.

    Without `whole_grad`, `grad` is the type of one micro-batch's, and a rank sums its own rows in FP32. Without
    `whole_weight`, the weight exists only while it is in use.
    """

    weight: torch.dtype
    grad: torch.dtype = torch.float32
    master: torch.dtype = torch.float32
    compact_moments: bool = False
    weight_block: Block = None
    whole_grad: bool = True
    whole_weight: bool = True
    packed: bool = False
    rule: UpdateRule = ADAMW

    @property
    def moments(self) -> Form:
        return self.rule.form(self.compact_moments)

    @property
    def rows_per_scale(self) -> int:
        """A shard starts at a multiple of this, so that it can be cast alone."""
        if self.packed:
            return SEGMENT
        return self.weight_block[0] if self.weight == E4M3.dtype and self.weight_block is not None else 1

    def share(self, rows: int, ranks: int) -> int:
        """The rows of each rank's equal part, with which the parts of a transfer make up the matrix itself."""
        return -(-rows // (ranks * self.rows_per_scale)) * self.rows_per_scale


def dtypes_of(parameter: Parameter, config: RunConfig) -> StateDtypes:
    if parameter.is_frozen:
        dtypes = _frozen_dtypes(parameter, config)
    else:
        dtypes = replace(_unsharded_dtypes(parameter, config), rule=rule_of(parameter, config.optimizer))
    parallel = config.parallel
    if parameter.is_matrix and parallel.fsdp_shards("grads") and config.owners(bool(parameter.experts)) > 1:
        return replace(dtypes, whole_grad=False, whole_weight=not parallel.fsdp_shards("params"))
    return dtypes


def _frozen_dtypes(parameter: Parameter, config: RunConfig) -> StateDtypes:
    """Only the weight exists. That of an FP8 GEMM is held as the GEMM reads it."""
    precision = config.precision
    scaling = precision.scaling
    plain_layers = precision.plain_layers(config.model.num_layers)
    is_plain = parameter.role != Role.LINEAR or parameter.layer in plain_layers
    if is_plain or not precision.holds_frozen_in_fp8:
        return StateDtypes(torch.bfloat16 if precision.bf16 else torch.float32)
    return StateDtypes(E4M3.dtype, weight_block=scaling.weight_block, packed=scaling.packed)


def _unsharded_dtypes(parameter: Parameter, config: RunConfig) -> StateDtypes:
    """Vectors and adapters keep FP32 state. Only the weights of our own layers can be FP8, or take FP8 gradients."""
    precision = config.precision
    dtype = torch.bfloat16 if precision.bf16 else torch.float32
    compact = precision.compact_state
    if not parameter.is_matrix or parameter.role == Role.ADAPTER:
        return StateDtypes(dtype)
    master = torch.float16 if compact else torch.float32
    is_too_long = config.has_long_sums(config.additions) and not config.drained_sum_bytes(
        bool(parameter.experts)
    )
    grad = torch.float32 if precision.main_grads_dtype == "fp32" or is_too_long else torch.bfloat16
    head = OUTPUT_WEIGHT if config.model.untie_embeddings_and_output_weights else WORD_EMBEDDINGS
    # Each tile adds to the head's gradient, and a user who chose its type may not have asked for them.
    tiles = (config.training.loss_tiles or 1) * (1 + len(config.model.prediction_layers))
    sums = config.micro_batches(config.largest_batch) * tiles
    if parameter.name == head and tiles > 1 and sums > MOST_ACCUMULATIONS["bf16"]:
        grad = torch.float32
    if parameter.role != Role.LINEAR or precision.uses_te:
        return StateDtypes(dtype, grad, master, compact)
    grad = E4M3.dtype if precision.main_grads_dtype == "fp8" else grad
    if precision.fp8_param_gather and parameter.layer not in precision.plain_layers(config.model.num_layers):
        return StateDtypes(
            weight=E4M3.dtype,
            grad=grad,
            master=master,
            compact_moments=compact,
            weight_block=precision.scaling.weight_block,
            packed=precision.scaling.packed,
        )
    # These layers cast their weight for each GEMM anyway, so a 16-bit master can be the weight itself.
    return StateDtypes(master if compact else dtype, grad, master, compact)
