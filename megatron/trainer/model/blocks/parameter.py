"""One entry of the table of parameters, and the entries of the linear layers that blocks are made of."""

import dataclasses
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

Shape = tuple[int, ...]
# These follow the name of a linear's module.
LORA_A = ".lora.A"
LORA_B = ".lora.B"


class Role(Enum):
    LINEAR = auto()  # the weight of a layer's GEMM, which can be FP8
    MATRIX = auto()  # any other matrix
    ADAPTER = auto()  # one of LoRA's two matrices beside a linear
    GAIN = auto()  # a norm's. It starts at 1, and under --apply-layernorm-1p is held as its difference from 1
    BIAS = auto()  # any other vector. It starts at 0, or at its `initial` values
    BUFFER = auto()  # it has no gradient


class Partial(Enum):
    """When each TP rank has only a part of a gradient, so that the ranks must sum it."""

    NEVER = auto()
    BY_TOKENS = auto()  # with sequence parallelism
    BY_HEADS = auto()  # always, since the ranks hold different heads


class Fused(Enum):
    LINEARS = auto()  # which Megatron holds as separate weights
    QKV = auto()
    LATENT_HEADS = auto()  # the two parts of each head in one of latent attention's up-projections


class Projections(NamedTuple):
    """What one weight stacks. Its rows go group by group, and a group has so many `rows` of each projection."""

    kind: Fused
    rows: tuple[int, ...]
    head_width: int | None = None  # if a group may have several heads of a projection


@dataclass(frozen=True)
class Parameter:
    """Matrices decay, have compact state at O2, and are sharded by rows. Vectors stay whole, with FP32 state."""

    name: str
    role: Role
    shape: Shape
    tp_axis: int | None = None
    partial: Partial = Partial.NEVER
    stride: int = 1  # stacked parts, each of which TP cuts on its own
    writes_residual: bool = False  # such a weight starts smaller
    is_expanded: bool = False  # its rows are those of an MLP's first linear, which SwiGLU doubles
    has_vocab_rows: bool = False
    initial: tuple[float, ...] | None = None  # of a whole vector
    layer: int | None = None
    # How many experts lie one below the other. They are cut by EP and expert TP, and summed over expert DP.
    experts: int = 0
    expert: int | None = None  # which one of those this is, as it is stored
    is_frozen: bool = False
    # A `MATRIX` that multiplies hidden states, other than the vocabulary's head.
    is_small_linear: bool = False
    projections: Projections | None = None

    @property
    def is_matrix(self) -> bool:
        return self.role in (Role.LINEAR, Role.MATRIX, Role.ADAPTER)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def local_shape(self, tp: int, ep: int = 1) -> Shape:
        rows, *others = (size // tp if axis == self.tp_axis else size for axis, size in enumerate(self.shape))
        return rows // ep, *others

    def of_expert(self, number: int) -> "Parameter":
        name = self.name.replace(".experts.", f".experts.local_experts.{number}.")
        shape = self.local_shape(tp=1, ep=self.experts)
        return dataclasses.replace(self, name=name, shape=shape, experts=0, expert=number)

    def is_summed_over_tp(self, sequence_parallel: bool) -> bool:
        return self.partial == Partial.BY_HEADS or (self.partial == Partial.BY_TOKENS and sequence_parallel)


def column_parallel(
    module: str, *, outputs: int, inputs: int, has_bias: bool, projections: Projections | None = None
) -> list[Parameter]:
    """A linear whose outputs TP divides."""
    weight = Parameter(f"{module}.weight", Role.LINEAR, (outputs, inputs), tp_axis=0, projections=projections)
    bias = Parameter(f"{module}.bias", Role.BIAS, (outputs,), tp_axis=0)
    return [weight, bias] if has_bias else [weight]


def row_parallel(module: str, *, outputs: int, inputs: int, has_bias: bool) -> list[Parameter]:
    """A linear whose inputs TP divides, and whose result is added to the residual stream."""
    weight = Parameter(f"{module}.weight", Role.LINEAR, (outputs, inputs), tp_axis=1, writes_residual=True)
    bias = Parameter(f"{module}.bias", Role.BIAS, (outputs,), partial=Partial.BY_TOKENS)
    return [weight, bias] if has_bias else [weight]


def whole_linear(
    module: str, *, outputs: int, inputs: int, projections: Projections | None = None
) -> Parameter:
    """The weight of a linear that every TP rank holds whole, and that can be FP8."""
    return Parameter(
        f"{module}.weight", Role.LINEAR, (outputs, inputs), partial=Partial.BY_TOKENS, projections=projections
    )


def replicated(
    module: str, *, outputs: int, inputs: int, partial: Partial, has_bias: bool = True
) -> list[Parameter]:
    """A small linear that every TP rank holds whole, and that is never FP8."""
    weight = Parameter(
        f"{module}.weight", Role.MATRIX, (outputs, inputs), partial=partial, is_small_linear=True
    )
    bias = Parameter(f"{module}.bias", Role.BIAS, (outputs,), partial=partial)
    return [weight, bias] if has_bias else [weight]


def adapter_of(weight: Parameter, rank: int, parts: int) -> list[Parameter]:
    """A and B, for so many of the parts that a linear's weight stacks. See `fp8.mcore.layers.adapters`."""
    outputs, inputs = weight.shape

    def matrix(suffix: str, shape: Shape, axis: int) -> Parameter:
        is_cut = weight.tp_axis == axis
        return Parameter(
            name=weight.module + suffix,
            role=Role.ADAPTER,
            shape=shape,
            tp_axis=axis if is_cut else None,
            partial=Partial.NEVER if is_cut or weight.experts else Partial.BY_TOKENS,
            layer=weight.layer,
            experts=weight.experts,
        )

    a = matrix(LORA_A, ((weight.experts or 1) * parts * rank, inputs), axis=1)
    b = matrix(LORA_B, (outputs, rank), axis=0)
    return [a, dataclasses.replace(b, stride=weight.stride, is_expanded=weight.is_expanded)]
