"""How a linear layer's operands are scaled."""

from dataclasses import dataclass

from fp8.formats import E4M3, E5M2, Format

Block = tuple[int, int] | None

# name: (block of activations and gradients, block of weights)
_BLOCKS: dict[str, tuple[Block, Block]] = {
    "tensorwise": (None, None),
    "delayed": (None, None),
    "rowwise": ((1, -1), (1, -1)),
    "blockwise": ((1, 128), (128, 128)),
}


@dataclass(frozen=True)
class Recipe:
    """A choice of scaling and formats. Activations and weights are always E4M3.

    `margin`, `amax_history_len` and `amax_compute_algo` belong to `delayed`, which scales activations and
    gradients by the largest magnitudes of earlier steps, times `2 ** margin`. Weights change once a step, so
    every recipe scales them by their present values. Without `cache_weights` those casts are never kept.
    """

    name: str = "tensorwise"
    gradient_format: Format = E5M2
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    cache_weights: bool = True

    def __post_init__(self) -> None:
        if self.name not in _BLOCKS:
            raise ValueError(f"unknown recipe {self.name!r}; the recipes are {', '.join(_BLOCKS)}")
        if self.gradient_format not in (E4M3, E5M2):
            raise ValueError(f"gradient_format is {self.gradient_format!r}; give fp8.E4M3 or fp8.E5M2")
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(f"amax_compute_algo is {self.amax_compute_algo!r}; give 'max' or 'most_recent'")
        if self.amax_history_len < 1 or self.margin < 0:
            raise ValueError("amax_history_len must be at least 1, and margin at least 0")

    @property
    def activation_block(self) -> Block:
        return _BLOCKS[self.name][0]

    @property
    def weight_block(self) -> Block:
        return _BLOCKS[self.name][1]


def as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe(recipe)
