"""What is computed, sent and held in FP8."""

from dataclasses import dataclass

from fp8 import mesh
from fp8.scaling import DEFAULT_RECIPE, RECIPES, USUAL_OUTLIER_CHANNELS, Scaling
from megatron.trainer.config.flags import Freezable, Scope, flag
from megatron.trainer.support.errors import UserError

TE_FLAG = "--transformer-impl transformer_engine"


@dataclass
class PrecisionConfig(Freezable):
    """Precision.

    A field left at None takes the value of the level's preset.
    """

    bf16: bool = flag(False, "compute in BF16 instead of FP32")
    fp8_opt_level: str | None = flag(
        None,
        "O1: FP8 GEMMs and links. O2: and low-precision optimizer state. O3: and FP8 weights, sharded. "
        "Each implies --bf16, and an explicit flag overrides it",
        choices=["O1", "O2", "O3", "none"],
    )
    fp8_format: str | None = flag(
        None,
        "FP8 GEMMs, with gradients in E5M2 (hybrid) or E4M3. "
        "A level takes hybrid, or e4m3 under mxfp8, and so does auto unless the layers are too small to gain",
        choices=["hybrid", "e4m3", "auto", "none"],
    )
    fp8_recipe: str = flag(DEFAULT_RECIPE, "how GEMM operands are scaled", choices=list(RECIPES))
    fp8_margin: int = flag(0, "delayed scaling leaves 2^N of headroom", at_least=0, below=64)
    fp8_amax_history_len: int = flag(1024, "steps that delayed scaling remembers", at_least=1, below=2**20)
    fp8_amax_compute_algo: str = flag(
        "max", "what delayed scaling takes from them", choices=["max", "most_recent"]
    )
    fp8_comm: tuple[str, ...] = flag(
        (),
        "links that carry FP8; tp-gather is the all-gather half of tp, and ep-dispatch the outward half of ep",
        choices=[*mesh.FP8_CHOICES, "none"],
    )
    fp8_grad_reduce: bool = flag(
        True,
        "never sum gradients across ranks in FP8, like --accumulate-allreduce-grads-in-fp32 and --grad-reduce-in-bf16",
        off=["--no-fp8-grad-reduce"],
    )
    fp8_param_gather: bool = flag(False, "hold and gather the layers' weights in FP8, as O3 does")
    fp8_weight_cache: bool = flag(
        True,
        "cast weights for each micro-batch instead of each step, which saves up to 2 bytes a parameter",
        off=["--no-fp8-weight-cache"],
        scope=Scope.EXECUTION,
    )
    fused_casts: bool = flag(
        True,
        "compute norms and activations with PyTorch, not in the kernels that write the GEMMs' operands",
        off=["--no-fused-casts"],
    )
    recompute_linear_inputs: bool = flag(
        False, "rebuild the activation's FP8 output in backward, instead of keeping it", scope=Scope.EXECUTION
    )
    fp8_saved_activations: bool | None = flag(
        None,
        "keep the inputs of a fused FP8 layer's norms and dense MLP activation in FP8 for backward, as O2 and O3 do",
        off=["--no-fp8-saved-activations"],
    )
    fp8_outlier_channels: int | None = flag(
        None,
        "input channels of each linear that its forward GEMM multiplies with twice the bits; "
        f"{USUAL_OUTLIER_CHANNELS} for a run that starts from trained weights, and otherwise 0",
        at_least=0,
        below=4097,
    )
    main_grads_dtype: str | None = flag(
        None,
        "type in which gradients accumulate; bf16 at O2 and O3, but fp32 where one rank sums over 32 micro-batches",
        choices=["fp32", "bf16", "fp8"],
    )
    fp8_output_layer: bool = flag(False, "compute the logits and their two gradients with FP8 GEMMs too")
    output_logit_dtype: str | None = flag(
        None,
        "type in which the output layer writes the logits; that of the activations if left out, "
        "but fp32 for a run that starts from an imported GPT-2",
        choices=["bf16", "fp32"],
    )
    first_last_layers_bf16: bool = flag(False, "keep the first and last layers' GEMMs out of FP8")
    num_layers_at_start_in_bf16: int = flag(1, "how many first layers that is", at_least=0)
    num_layers_at_end_in_bf16: int = flag(1, "how many last layers that is", at_least=0)
    transformer_impl: str = flag(
        "local",
        "whose linear layers and norms to use: ours, or NVIDIA's",
        choices=["local", "transformer_engine"],
    )

    def __post_init__(self) -> None:
        if self.fp8_opt_level == "none":
            self.fp8_opt_level = None
        level = self.fp8_opt_level
        if "none" in self.fp8_comm and len(set(self.fp8_comm)) > 1:
            raise UserError(
                f"--fp8-comm {' '.join(self.fp8_comm)} names links and also none; give one or the other"
            )
        self.bf16 |= level is not None
        self.fp8_param_gather |= level == "O3"
        self.fp8_format = self.fp8_format or (self.scaling.format if level else "none")
        if "dp" in self.fp8_comm and not self.fp8_grad_reduce:
            raise UserError(
                "--fp8-comm dp sends the gradients in FP8, which --no-fp8-grad-reduce, --grad-reduce-in-bf16 and "
                "--accumulate-allreduce-grads-in-fp32 each forbid; drop dp, or give --main-grads-dtype in their place"
            )
        stays_wide = {"tp": self.uses_te, "dp": not self.fp8_grad_reduce}
        preset = tuple(axis for axis in mesh.axes_in_use(1) if not stays_wide.get(axis))
        self.fp8_comm = self.fp8_comm or (preset if level else ("none",))
        self.main_grads_dtype = self.main_grads_dtype or ("bf16" if self.compact_state else "fp32")
        if self.fp8_saved_activations is None:
            self.fp8_saved_activations = self.compact_state and not self.uses_te
        if self.output_logit_dtype == "bf16" and not self.bf16:
            raise UserError("--output-logit-dtype bf16 needs --bf16 or --fp8-opt-level")
        if self.uses_te:
            self._check_te()
        if self.fp8_param_gather and not self.scaling.can_hold_weights:
            raise UserError(
                f"{self._flag_for_fp8_weights} holds weights in FP8, which "
                f"--fp8-recipe {self.fp8_recipe} cannot transpose exactly; use another recipe, or level O2"
            )

    @property
    def scaling(self) -> Scaling:
        return RECIPES[self.fp8_recipe]

    @property
    def has_fusable_layers(self) -> bool:
        """FP32 layers run Megatron Core's own forward pass, and so do Transformer Engine's."""
        return (self.fp8_gemms or self.bf16) and not self.uses_te

    @property
    def uses_te(self) -> bool:
        return self.transformer_impl == "transformer_engine"

    @property
    def fp8_gemms(self) -> bool:
        return self.fp8_format != "none"

    @property
    def widens_logits(self) -> bool:
        return self.bf16 and self.output_logit_dtype == "fp32"

    @property
    def outlier_channels(self) -> int:
        return (self.fp8_outlier_channels or 0) if self.fp8_gemms and not self.uses_te else 0

    @property
    def holds_frozen_in_fp8(self) -> bool:
        """The weights of the layers' linears, at every level."""
        return (self.fp8_gemms or self.fp8_param_gather) and self.scaling.can_hold_weights

    @property
    def fp8_links(self) -> tuple[str, ...]:
        return tuple(link for link in self.fp8_comm if link != "none")

    @property
    def uses_fp8(self) -> bool:
        has_fp8_state = self.fp8_opt_level or self.fp8_param_gather or self.main_grads_dtype == "fp8"
        return bool(has_fp8_state or self.fp8_gemms or self.fp8_links)

    @property
    def compact_state(self) -> bool:
        return self.fp8_opt_level in ("O2", "O3")

    def plain_layers(self, num_layers: int) -> frozenset[int]:
        """The layers, counted from 0, that stay out of FP8."""
        if not self.first_last_layers_bf16:
            return frozenset()
        inner = range(self.num_layers_at_start_in_bf16, num_layers - self.num_layers_at_end_in_bf16)
        return frozenset(range(num_layers)) - frozenset(inner)

    @property
    def _flag_for_fp8_weights(self) -> str:
        return "--fp8-opt-level O3" if self.fp8_opt_level == "O3" else "--fp8-param-gather"

    def _check_te(self) -> None:
        refused = []
        if self.fp8_saved_activations:
            refused.append("--fp8-saved-activations: its layers choose what they keep; drop that flag")
        if self.fp8_param_gather:
            refused.append(
                f"{self._flag_for_fp8_weights}: its layers cannot read our FP8 weights; use level O2"
            )
        if any(link.startswith("tp") for link in self.fp8_comm):
            refused.append(
                "--fp8-comm tp or tp-gather: its layers make their own TP collectives; give pp and dp alone"
            )
        if self.fp8_gemms and (lack := self.scaling.not_in_transformer_engine):
            refused.append(f"--fp8-recipe {self.fp8_recipe}: {lack}; use tensorwise or blockwise")
        if self.main_grads_dtype == "fp8":
            refused.append("--main-grads-dtype fp8: only our layers accumulate in it; use bf16")
        if refused:
            raise UserError(f"{TE_FLAG} cannot be used with " + "; nor with ".join(refused))
