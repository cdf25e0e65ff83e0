"""The optimizer's settings. Its rates are the schedule's."""

import math
from dataclasses import dataclass

from fp8.polynomials import ITERATIONS, SCALES, Polynomial
from megatron.trainer.config.flags import Freezable, flag, flag_name
from megatron.trainer.support.errors import UserError

MUON_FLAG = "--optimizer muon"


@dataclass
class OptimizerConfig(Freezable):
    """Optimizer."""

    optimizer: str = flag(
        "adam",
        "AdamW; or Muon for the linears and AdamW for the rest, which implies --use-distributed-optimizer",
        choices=["adam", "muon", "dist_muon"],
    )
    adam_beta1: float = flag(0.9, "decay of Adam's first moment", at_least=0, below=1)
    adam_beta2: float = flag(0.999, "decay of Adam's second moment", at_least=0, below=1)
    adam_eps: float = flag(1e-8, "Adam's epsilon", at_least=1e-30)
    weight_decay: float = flag(0.01, "decoupled decay of the matrices", at_least=0)
    clip_grad: float = flag(1.0, "largest global gradient norm; 0 for no clipping", at_least=0)
    muon_momentum: float = flag(0.9, "decay of Muon's momentum", at_least=0, below=1)
    muon_nesterov: bool = flag(False, "give Muon Nesterov's momentum", aliases=["--muon-use-nesterov"])
    muon_scale_mode: str = flag(
        "spectral",
        "an update is multiplied by the root of its longer side, of outputs over inputs, or of that but at least 1",
        choices=list(SCALES),
    )
    muon_extra_scale_factor: float = flag(
        1.0, "and by this; under spectral, 0.2 gives about AdamW's step", at_least=1e-9, below=math.inf
    )
    muon_coefficient_type: str = flag(
        "quintic", "polynomials of the Newton-Schulz iteration", choices=list(ITERATIONS)
    )
    muon_num_ns_steps: int = flag(5, "steps of that iteration", at_least=1, below=100)
    muon_fp32_matmul_prec: str = flag(
        "medium",
        "it runs in BF16, in FP32 with a GPU's TF32 products, or in FP32",
        choices=["medium", "high", "highest"],
    )
    muon_split_qkv: bool = flag(
        True, "orthogonalize the QKV weight whole, instead of each projection", off=["--muon-no-split-qkv"]
    )
    muon_split_qkv_per_head: bool = flag(False, "orthogonalize each head of a split weight by itself")
    muon_split_mla_qkv: bool = flag(
        False, "also split latent attention's up-projections by their heads' parts"
    )
    moe_router_skip_muon: bool = flag(False, "leave the routers to AdamW")

    def __post_init__(self) -> None:
        if self.optimizer == "dist_muon":  # Megatron-LM's older name for Muon with sharded state
            self.optimizer = "muon"
        for name in ("muon_split_qkv_per_head", "muon_split_mla_qkv"):
            if getattr(self, name) and not self.muon_split_qkv:
                raise UserError(f"{flag_name(name)} contradicts --muon-no-split-qkv; drop one")
        iteration = ITERATIONS[self.muon_coefficient_type]
        count = len(iteration.polynomials)
        if iteration.starts_over and self.muon_num_ns_steps > count and self.muon_num_ns_steps % count:
            raise UserError(
                f"--muon-num-ns-steps {self.muon_num_ns_steps} would start the {count} steps of "
                f"{self.muon_coefficient_type} again and stop among them, which shrinks the update; give a multiple of "
                f"{count}, or --muon-coefficient-type polar_express"
            )

    @property
    def uses_muon(self) -> bool:
        return self.optimizer == "muon"

    @property
    def polynomials(self) -> tuple[Polynomial, ...]:
        return ITERATIONS[self.muon_coefficient_type].first(self.muon_num_ns_steps, self.iterates_in_bf16)

    @property
    def iterates_in_bf16(self) -> bool:
        return self.muon_fp32_matmul_prec == "medium"
