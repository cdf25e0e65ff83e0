"""The recipes, as data. Nothing else lists them."""

from typing import NamedTuple

# Rows and columns under one scale; -1 is a whole row, and None the tensor.
Block = tuple[int, int] | None


class Needs(NamedTuple):
    """What a recipe's GEMM needs, beyond FP8 tensor cores."""

    gpus: str
    majors: tuple[int, ...]  # of the compute capability
    torch_release: tuple[int, int]
    cuda_release: tuple[int, int]
    refused: bool  # elsewhere; otherwise the GEMMs go without tensor cores, and a run says so


class Scaling(NamedTuple):
    activation_block: Block  # of gradients too
    weight_block: Block
    delayed: bool = False  # whether activations and gradients take their scales from earlier steps
    fast_accumulate: bool = True  # whether the forward GEMM may keep a shorter accumulator
    needs: Needs | None = None
    not_in_transformer_engine: str | None = None  # the reason
    packed: bool = False  # whether the scales are bytes in the GEMM's layout, instead of FP32
    format: str = "hybrid"  # the --fp8-format that suits it

    @property
    def can_hold_weights(self) -> bool:
        """Whether a weight that exists only in FP8 can be transposed exactly."""
        return self.weight_block is None or self.weight_block[0] == self.weight_block[1]


RECIPES = {
    "tensorwise": Scaling(None, None),
    "delayed": Scaling(
        None,
        None,
        delayed=True,
        not_in_transformer_engine="checkpoints would lack its amax history, so a resumed run would have wrong scales",
    ),
    "rowwise": Scaling((1, -1), (1, -1), not_in_transformer_engine="it has no such recipe"),
    "blockwise": Scaling(
        (1, 128),
        (128, 128),
        fast_accumulate=False,
        needs=Needs("compute capability 9.0", (9,), (2, 9), (12, 9), refused=True),
    ),
    "mxfp8": Scaling(
        (1, 32),
        (32, 32),
        fast_accumulate=False,
        needs=Needs("a Blackwell GPU", (10, 11, 12), (2, 8), (12, 8), refused=False),
        packed=True,
        format="e4m3",
    ),
}
DEFAULT_RECIPE = "tensorwise"

USUAL_OUTLIER_CHANNELS = 128
_TILE = 128
_BLOCKWISE_DEPTH = 512  # a GPU's GEMM copies operands whose summed side is no multiple of this


def widened(cols: int, outlier_channels: int, block: Block) -> int:
    """The columns of an operand with so many channels appended; see `fp8.kernels.outliers`."""
    if not outlier_channels:
        return cols
    is_blockwise = block is not None and block[1] == _TILE
    unit = _BLOCKWISE_DEPTH if is_blockwise and cols % _BLOCKWISE_DEPTH == 0 else _TILE
    return sum(-(-part // unit) * unit for part in (cols, 2 * outlier_channels))
