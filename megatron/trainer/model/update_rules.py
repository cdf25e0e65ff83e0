"""What each update rule keeps for a parameter. The state, checkpoints, `inspect` and `plan` follow from this."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatron.trainer.config.optimizer import OptimizerConfig
from megatron.trainer.model.blocks.experts import ROUTER
from megatron.trainer.model.blocks.parameter import Fused, Parameter, Role, Shape

_VALUE_BYTES = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1, "int8": 1, "uint8": 1}


class Moment(NamedTuple):
    """One of a rule's tensors, which starts at zero. A checkpoint has it under its `prefix` and the weight's name."""

    name: str
    label: str  # for `inspect`
    dtype: str  # as torch calls it
    span: int = 1  # so many of a row's values share one of its own. Above 1, TP does not cut it

    @property
    def prefix(self) -> str:
        return f"optimizer.state.{self.name}."

    def shape(self, of_weight: Shape) -> Shape:
        *rows, cols = of_weight
        return *rows, math.ceil(cols / self.span)

    def nbytes(self, of_weight: Shape) -> int:
        return math.prod(self.shape(of_weight)) * _VALUE_BYTES[self.dtype]


Form = tuple[Moment, ...]  # the first one's name tells it from every other form


@dataclass(frozen=True)
class UpdateRule:
    """If it `needs_whole_matrices`, one rank keeps all of a matrix's moments. Otherwise they lie with the master."""

    name: str
    wide: Form
    compact: Form  # of a matrix at O2 and O3
    needs_whole_matrices: bool = False

    def form(self, compact: bool) -> Form:
        return self.compact if compact else self.wide


ADAMW = UpdateRule(
    "AdamW",
    wide=(Moment("exp_avg", "adam_m", "float32"), Moment("exp_avg_sq", "adam_v", "float32")),
    # The ratio has its own name so that no other tool can take it for m.
    compact=(
        Moment("exp_avg_ratio", "adam_m_over_sqrt_v", "float8_e4m3fn"),
        Moment("exp_avg_sq", "adam_v", "bfloat16"),
    ),
)
MUON = UpdateRule(
    "Muon",
    wide=(Moment("momentum_buffer", "muon_momentum", "float32"),),
    compact=(
        Moment("momentum_codes", "muon_momentum", "int8"),
        Moment("momentum_exponents", "muon_scales", "uint8", span=128),
    ),
    needs_whole_matrices=True,
)
RULES = (ADAMW, MUON)
MOMENTS = {moment.prefix: moment for rule in RULES for moment in (*rule.wide, *rule.compact)}


def rule_of(entry: Parameter, config: OptimizerConfig) -> UpdateRule:
    is_spared = config.moe_router_skip_muon and entry.module.endswith(ROUTER)
    is_linear = entry.role == Role.LINEAR or entry.is_small_linear
    return MUON if config.uses_muon and is_linear and not is_spared else ADAMW


class Split(NamedTuple):
    """So many `rows` of each of a weight's groups. Joined, they are one or more matrices of this `height`."""

    rows: int
    height: int


def splits_of(entry: Parameter, config: OptimizerConfig) -> tuple[Split, ...]:
    """What Muon orthogonalizes apart, in the order of a group's rows. `entry` is one expert's if there are any."""
    rows = entry.shape[0]
    projections = entry.projections
    is_split = {
        Fused.LINEARS: True,
        Fused.QKV: config.muon_split_qkv,
        Fused.LATENT_HEADS: config.muon_split_mla_qkv,
    }
    if projections is None or not is_split[projections.kind]:
        return (Split(rows, rows),)
    groups = rows // sum(projections.rows)
    if config.muon_split_qkv_per_head and projections.kind != Fused.LINEARS:
        return tuple(Split(own, projections.head_width or own) for own in projections.rows)
    return tuple(Split(own, groups * own) for own in projections.rows)
