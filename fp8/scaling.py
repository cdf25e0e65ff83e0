"""The recipes, as data. Nothing else lists them."""

from typing import NamedTuple

# Rows and columns under one FP32 scale; -1 is a whole row, and None the tensor.
Block = tuple[int, int] | None


class Scaling(NamedTuple):
    activation_block: Block  # of gradients too
    weight_block: Block
    delayed: bool = False  # whether activations and gradients take their scales from earlier steps
    fast_accumulate: bool = True  # whether the forward GEMM may keep a shorter accumulator
    needs: tuple[int, tuple[int, int], tuple[int, int]] | None = None  # one major capability, torch and CUDA
    not_in_transformer_engine: str | None = None  # the reason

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
    "blockwise": Scaling((1, 128), (128, 128), fast_accumulate=False, needs=(9, (2, 9), (12, 9))),
}
DEFAULT_RECIPE = "tensorwise"
