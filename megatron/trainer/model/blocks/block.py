"""What every block states about itself.

The table of parameters, `plan`, the count of FLOPs and `doctor` add up these statements, and know no kind of block.
A cost is that of one `Workload`: one micro-batch on one rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from megatron.trainer.model.blocks.parameter import Parameter
from megatron.trainer.model.blocks.workload import Workload


class Linear(NamedTuple):
    """A rank's part of a weight that multiplies each of its tokens."""

    outputs: int
    inputs: int
    is_repeated: bool = False  # whether backward computes the product again
    # TP, for a whole weight under sequence parallelism, which sees one part of the tokens.
    token_parts: int = 1

    def flops(self, tokens: int) -> int:
        """Of the forward pass."""
        return 2 * tokens * self.outputs * self.inputs // self.token_parts


class Collective(Enum):
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_REDUCE = auto()
    ALL_TO_ALL = auto()
    ROUTED = auto()  # an all-to-all in which each row goes its own way, with its own scales


@dataclass(frozen=True, kw_only=True)
class Message:
    """A [rows, width] tensor on a link, at its full size: once it is gathered, or before it is scattered."""

    link: str  # a key of `fp8.mesh.LINKS`
    collective: Collective
    rows: int
    width: int
    forward: int = 1  # how often the forward pass sends it
    backward: int = 1
    value_bytes: int | None = None  # if it is no activation, whose type the link decides

    @property
    def values(self) -> int:
        return self.rows * self.width


class HostWork(NamedTuple):
    """How often a block makes the host pay for more than a plain layer. `plan.host` has the measured prices."""

    rotations: int = 0
    packed_attentions: int = 0
    context_exchanges: int = 0
    mlp_tiles: int = 0
    routings: int = 0
    expert_exchanges: int = 0


class Option(Enum):
    """What a run may ask of a layer's blocks, each in the words of a refusal."""

    # Of a mixer.
    CONTEXT_PARALLELISM = "--context-parallel-size"
    DOCUMENTS = "--reset-attention-mask, conversations or --seq-length-schedule"
    WINDOW = "--window-size"
    BERT = "BERT, whose tokens see both ways and have padding"
    # Of an MLP.
    MLP_TILES = "--mlp-tiles"
    # Of both.
    TRANSFORMER_ENGINE = "--transformer-impl transformer_engine"


class Block(ABC):
    """A subclass is a frozen dataclass of sizes and options. A cost that it does not state is zero."""

    kind: ClassVar[str]  # by which `fp8.mcore` finds the module that computes it
    follows: ClassVar[tuple[Option, ...]] = ()  # a run that asks for any other is refused

    @classmethod
    @abstractmethod
    def example(cls) -> "Block":
        """One with every optional parameter, of any size. It tells how TP cut a file that names no model."""

    @abstractmethod
    def parameters(self) -> Sequence[Parameter]:
        """In the order of the computing module's. A layer's block names them from the layer down."""

    def linears(self, work: Workload) -> Sequence[Linear]:
        return ()

    def mixing_flops(self, work: Workload) -> int:
        """Of the forward pass's products between tokens, which have no weight."""
        return 0

    def kept_bytes(self, work: Workload) -> int:
        """From the forward pass until the backward pass."""
        return 0

    def scratch_bytes(self, work: Workload) -> int:
        """The buffers of the backward pass. Usually each kept tensor has a gradient of its size."""
        return self.kept_bytes(work)

    def messages(self, work: Workload) -> Sequence[Message]:
        return ()

    def host_work(self, work: Workload) -> HostWork:
        return HostWork()


class Mixer(Block):
    """The block of a layer in which tokens see each other."""

    window: tuple[int, int] | None  # how many tokens one sees to its left and to its right; -1 is unlimited

    def module_options(self) -> Mapping[str, object]:
        """Keywords for its module, of what Megatron Core's config has no field for."""
        return {}


def whole(work: Workload, *, outputs: int, inputs: int) -> Linear:
    """Of a weight that each TP rank holds whole."""
    return Linear(outputs=outputs, inputs=inputs, token_parts=work.tp if work.sequence_parallel else 1)


def tensor_parallel_messages(
    work: Workload, rows: int, width: int, forward_passes_in_backward: int = 0
) -> list[Message]:
    """Around a column-parallel linear that reads [rows, width], and a row-parallel one that writes as much."""
    backward = 1 + forward_passes_in_backward
    # Backward gathers the input a second time, for the weight's gradient.
    return _sums_and_gathers(work, rows, width, sums=(1, backward), gathers=(1, backward + 1))


def column_messages(work: Workload, width: int) -> list[Message]:
    """Of a column-parallel linear alone, whose input is so wide."""
    return _sums_and_gathers(work, work.tokens, width, sums=(0, 1), gathers=(1, 1))


def row_messages(work: Workload, width: int) -> list[Message]:
    """Of a row-parallel linear alone, whose output is so wide."""
    return _sums_and_gathers(work, work.tokens, width, sums=(1, 0), gathers=(0, 1))


def context_messages(work: Workload, widths: Sequence[int], is_recomputed: bool) -> list[Message]:
    """Context parallelism trades a rank's tokens of all heads for all tokens of some heads, and back."""
    return [
        Message(
            link="cp",
            collective=Collective.ALL_TO_ALL,
            rows=work.tokens,
            width=width,
            backward=2 if is_recomputed else 1,
        )
        for width in widths
    ]


def _sums_and_gathers(
    work: Workload, rows: int, width: int, *, sums: tuple[int, int], gathers: tuple[int, int]
) -> list[Message]:
    """Each pair says how often the forward and the backward pass send them."""

    def message(link: str, collective: Collective, times: tuple[int, int]) -> Message:
        forward, backward = times
        return Message(
            link=link, collective=collective, rows=rows, width=width, forward=forward, backward=backward
        )

    if not work.sequence_parallel:
        return [message("tp_reduce", Collective.ALL_REDUCE, sums)]
    return [
        message("tp_reduce", Collective.REDUCE_SCATTER, sums),
        message("tp_gather", Collective.ALL_GATHER, gathers),
    ]
