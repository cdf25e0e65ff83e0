"""How a linear layer's operands are scaled."""

from dataclasses import dataclass

from fp8.formats import E4M3, E5M2, Format
from fp8.scaling import DEFAULT_RECIPE, RECIPES, Block, Scaling


@dataclass(frozen=True)
class Recipe:
    """A choice of scaling and formats. Activations and weights are always E4M3.

    Left out, `gradient_format` is E5M2, or E4M3 under `mxfp8`, whose small blocks need no more range.

    `margin`, `amax_history_len` and `amax_compute_algo` belong to `delayed`, which scales activations and
    gradients by the largest magnitudes of earlier steps, times `2 ** margin`. Weights change once a step, so
    every recipe scales them by their present values. Without `cache_weights` those casts are never kept.
    """

    name: str = DEFAULT_RECIPE
    gradient_format: Format = None  # type: ignore[assignment]
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    cache_weights: bool = True

    def __post_init__(self) -> None:
        if self.name not in RECIPES:
            raise ValueError(f"unknown recipe {self.name!r}; the recipes are {', '.join(RECIPES)}")
        if self.gradient_format is None:
            object.__setattr__(self, "gradient_format", E4M3 if self.scaling.format == "e4m3" else E5M2)
        if self.gradient_format not in (E4M3, E5M2):
            raise ValueError(f"gradient_format is {self.gradient_format!r}; give fp8.E4M3 or fp8.E5M2")
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(f"amax_compute_algo is {self.amax_compute_algo!r}; give 'max' or 'most_recent'")
        if self.amax_history_len < 1 or self.margin < 0:
            raise ValueError("amax_history_len must be at least 1, and margin at least 0")

    @property
    def scaling(self) -> Scaling:
        return RECIPES[self.name]

    @property
    def activation_block(self) -> Block:
        return self.scaling.activation_block

    @property
    def weight_block(self) -> Block:
        return self.scaling.weight_block


def as_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe(recipe)
