"""What a block's costs depend on, besides the block."""

import math
from dataclasses import dataclass

from megatron.trainer.config.run_config import RunConfig

_SEGMENT = 128  # values under one scale, in an input that is saved in FP8
_SCALE_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One micro-batch, and how one rank runs it."""

    samples: int
    seq_length: int  # of a whole sample
    packs_samples: bool = False  # whether attention takes a micro-batch as one row of documents
    tp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int = 1
    sequence_parallel: bool = False
    value_bytes: int = 2  # of an activation that is not FP8
    widens_logits: bool = False  # to FP32, from 16 bits
    in_fp8: bool = False  # whether the block's GEMMs are
    is_fused: bool = False  # whether norms and activations are computed along with their casts
    recomputes_mixing: bool = False  # --recompute-granularity selective
    recomputes_linear_inputs: bool = False
    saves_fp8: bool = False  # --fp8-saved-activations, for the blocks that are `in_fp8`
    fuses_norms: bool = True  # false if they come after the residual sums
    has_adapters: bool = False  # which keep their linears' inputs as they are
    mlp_tiles: int = 1
    loss_tiles: int = 1

    @classmethod
    def of(cls, config: RunConfig, in_fp8: bool = False) -> "Workload":
        training, parallel, precision = config.training, config.parallel, config.precision
        has_our_fusions = (in_fp8 or precision.bf16) and precision.fused_casts and training.mlp_tiles == 1
        has_adapters = bool(config.tuning.lora_rank)
        return cls(
            samples=training.micro_batch_size,
            seq_length=config.model.seq_length,
            # Beside windowed layers, a full one counts as packed too, which errs towards more memory.
            packs_samples=config.has_documents or config.model.window is not None,
            tp=parallel.tensor_model_parallel_size,
            cp=parallel.context_parallel_size,
            ep=parallel.expert_model_parallel_size,
            expert_tp=parallel.expert_parts,
            sequence_parallel=parallel.sequence_parallel,
            value_bytes=2 if precision.bf16 else 4,
            widens_logits=precision.widens_logits,
            in_fp8=in_fp8,
            is_fused=has_our_fusions or precision.uses_te,  # which has Megatron Core's
            recomputes_mixing=training.recompute_granularity == "selective",
            recomputes_linear_inputs=precision.recompute_linear_inputs,
            saves_fp8=bool(precision.fp8_saved_activations) and has_our_fusions and not has_adapters,
            has_adapters=has_adapters,
            fuses_norms=not config.model.apply_residual_connection_post_layernorm,
            mlp_tiles=training.mlp_tiles,
            loss_tiles=training.loss_tiles or 1,
        )

    @property
    def tokens(self) -> int:
        """That the rank's linears multiply."""
        return self.samples * (self.seq_length // self.cp)

    @property
    def stream_tokens(self) -> int:
        """That the rank holds of the residual stream, between the linears."""
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    @property
    def operand_bytes(self) -> int:
        """Of one value that a linear keeps of its input."""
        return 1 if self.in_fp8 and not self.has_adapters else self.value_bytes

    def cast_input_bytes(self, width: int) -> int:
        """What is kept of one token's input to a norm or an activation that a cast computes."""
        if self.in_fp8 and self.saves_fp8:
            return width + _SCALE_BYTES * math.ceil(width / _SEGMENT)
        return width * self.value_bytes

    def spared_norm_bytes(self, width: int) -> int:
        """A `Norm` states its whole input. A block whose cast saves that in FP8 takes this off its own bytes."""
        if not self.fuses_norms:
            return 0
        return self.stream_tokens * (width * self.value_bytes - self.cast_input_bytes(width))
