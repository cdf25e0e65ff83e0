"""Moves an existing model's linear layers to FP8, and tells those layers about its steps."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar, cast

from torch import Tensor, nn

from fp8.delayed import forget_step
from fp8.linear import Linear
from fp8.matmuls import FP8Matmuls
from fp8.outliers import as_channels, column_energies, input_magnitudes, strongest_channels
from fp8.recipes import Recipe, as_recipe
from fp8.scaling import USUAL_OUTLIER_CHANNELS
from fp8.shards import is_sharded, whole_shape

Model = TypeVar("Model", bound=nn.Module)

# These hold matrices, but nobody takes them for linear layers.
_OTHER_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def convert(
    model: Model, recipe: Recipe | str = "tensorwise", *, skip: Callable[[str, nn.Linear], bool] | None = None
) -> Model:
    """Turns each `torch.nn.Linear` of `model` into an `fp8.Linear`, in place, and returns the model.

    The modules stay the same objects, so parameters, ties, hooks, attributes and state-dict keys are kept. Layers
    for which `skip(name, layer)` is true are left alone. A warning names every other matrix that stays out of FP8,
    and their share of the weights.
    """
    recipe = as_recipe(recipe)
    left_out = defaultdict(list)
    has_linears = False
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    inner = _inner_modules(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            has_linears = True
            if skip is not None and skip(name, module):
                continue
        if reason := _obstacle(module, embeddings):
            left_out[reason].append((name or "the model itself", _weights(module)))
        elif type(module) in (nn.Linear, Linear):
            module.__class__ = Linear
            cast(Linear, module).set_recipe(recipe, dither=module not in inner)
    if left_out or not has_linears:
        total = sum(map(_weights, model.modules()))
        lines = [_describe(modules, reason, total) for reason, modules in left_out.items()]
        if not has_linears:
            lines.append("everything: the model has no nn.Linear")
        warnings.warn("\n  ".join(["fp8.convert left these out of FP8:", *lines]), stacklevel=2)
    return model


@contextlib.contextmanager
def choosing_outlier_channels(
    model: nn.Module, count: int = USUAL_OUTLIER_CHANNELS
) -> Iterator[dict[str, list[int]]]:
    """Watches the forward passes inside, and then gives each `fp8.Linear` that ran so many outlier channels.

    The dictionary then holds them by the layers' names, for `set_outlier_channels`. Call it before sharding the model.
    """
    if count < 1:
        raise ValueError(
            f"count is {count}; give at least 1, or call set_outlier_channels(model, {{}}) for none"
        )
    magnitudes: dict[str, Tensor] = {}
    chosen: dict[str, list[int]] = {}
    layers = _whole_linears(model)

    def watch(name: str, layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        magnitudes[name] = magnitudes.get(name, 0) + input_magnitudes(args[0] if args else kwargs["input"])

    with contextlib.ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(
                layer.register_forward_pre_hook(functools.partial(watch, name), with_kwargs=True)
            )
        yield chosen
    if not magnitudes:
        raise RuntimeError(
            "no fp8.Linear ran inside choosing_outlier_channels; convert the model, and call it there"
        )
    for name, sums in magnitudes.items():
        chosen[name] = strongest_channels(sums, column_energies(layers[name].weight), count)
    set_outlier_channels(model, chosen)


def set_outlier_channels(model: nn.Module, channels: Mapping[str, Sequence[int]]) -> None:
    """Has these layers multiply these input channels with twice the bits, and the others none."""
    layers = _whole_linears(model)
    for name, chosen in channels.items():
        if name not in layers:
            raise ValueError(f"the model has no fp8.Linear named {name!r}")
        if len(set(chosen).intersection(range(layers[name].in_features))) != len(chosen):
            raise ValueError(
                f"the channels of {name!r} must be distinct, from 0 to {layers[name].in_features - 1}"
            )
    for name, layer in layers.items():
        layer.matmuls.outlier_channels = as_channels(sorted(channels.get(name, ())), layer.weight.device)
        layer.matmuls.drop_casts()


def _whole_linears(model: nn.Module) -> dict[str, Linear]:
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    for name, layer in layers.items():
        if is_sharded(layer.weight) or layer.weight.shape != whole_shape(layer.weight):
            raise ValueError(
                f"the weight of {name!r} is sharded; choose and set outlier channels before that"
            )
    return layers


def end_step(model: nn.Module) -> None:
    """Advances delayed scales after a step of an optimizer other than `fp8.optim.AdamW`, which does it itself.

    Without it a `delayed` layer scales by its present values.
    """
    for matmuls in _matmuls_of(model):
        matmuls.end_step()


def discard_step(model: nn.Module) -> None:
    """To be called instead of the optimizer's step. The `delayed` scales then never learn of that step's values."""
    for amax in filter(None, (matmuls.amax for matmuls in _matmuls_of(model))):
        forget_step([amax])
        amax.passes = 0


@contextlib.contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Casts each weight only once for all training passes inside. The weights must not change meanwhile."""
    layers = _matmuls_of(model)
    for matmuls in layers:
        matmuls.pinned += 1
    try:
        yield
    finally:
        for matmuls in layers:
            matmuls.pinned -= 1
            matmuls.drop_casts()


def _matmuls_of(model: nn.Module) -> list[FP8Matmuls]:
    found = (getattr(module, "matmuls", None) for module in model.modules())
    return [matmuls for matmuls in found if isinstance(matmuls, FP8Matmuls)]


def _inner_modules(model: nn.Module) -> set[nn.Module]:
    """Those that no loss reads: the parts of a list's blocks, and all that precedes a sequence's last linear."""
    blocks: list[nn.Module] = []
    for module in model.modules():
        if isinstance(module, nn.ModuleList):  # a list of plain linears or sequences may be one of heads
            blocks += [item for item in module if not isinstance(item, nn.Sequential) and _linears(item) > 1]
        elif isinstance(module, nn.Sequential):
            blocks += [item for item in module if _linears(item)][:-1]
    return {part for block in blocks for part in block.modules()}


def _linears(module: nn.Module | None) -> int:
    return 0 if module is None else sum(isinstance(part, nn.Linear) for part in module.modules())


def _obstacle(module: nn.Module, embeddings: set[int]) -> str | None:
    kind = type(module).__name__
    if isinstance(module, nn.TransformerEncoderLayer) and module.self_attn.batch_first:
        return (
            "in eval mode without gradients, nn.TransformerEncoderLayer bypasses its linears unless you call "
            "torch.backends.mha.set_fastpath_enabled(False)"
        )
    if not isinstance(module, nn.Linear):
        is_wide = _weights(module) and not hasattr(module, "matmuls")
        return f"{kind} has a matrix outside any nn.Linear" if is_wide else None
    if type(module) not in (nn.Linear, Linear):
        return None if isinstance(module, Linear) else f"{kind} is a subclass of nn.Linear"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    return "it is tied to an embedding" if id(module.weight) in embeddings else None


def _weights(module: nn.Module) -> int:
    """In the module's own matrices, and in stacks of them such as fused experts."""
    if isinstance(module, _OTHER_LAYERS):
        return 0
    return sum(
        whole_shape(param).numel() for param in module.parameters(recurse=False) if _has_matrices(param)
    )


def _has_matrices(param: Tensor) -> bool:
    shape = whole_shape(param)
    return len(shape) == 2 or (len(shape) > 2 and shape[0] > 1)  # [1, n, h] is added to a batch


def _describe(modules: list[tuple[str, int]], reason: str, total: int) -> str:
    """`modules` are names, each with its count of weights."""
    line = f"{_some([name for name, _ in modules])}: {reason}"
    weights = sum(count for _, count in modules)
    return f"{line} ({weights / total:.1%} of the weights outside embeddings)" if weights else line


def _some(names: list[str]) -> str:
    first = ", ".join(names[:3])
    return f"{first} and {len(names) - 3} more" if len(names) > 3 else first
