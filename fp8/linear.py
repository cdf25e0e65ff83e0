"""`torch.nn.Linear` with all three matrix multiplies in FP8."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.delayed import GRADIENT, INPUT
from fp8.dither import DitheredMatmuls
from fp8.gemm import autocast_device, prove_gemms
from fp8.matmuls import FP8Matmuls
from fp8.recipes import Recipe, as_recipe
from fp8.scaled_tensor import ScaledTensor
from fp8.shards import GatheredInFP8, is_sharded, linear_on_shards, own_values
from fp8.weights import deliver_weight_grad


class Linear(nn.Linear):
    """Has the parameters and state-dict keys of `torch.nn.Linear`, and keeps its input for backward in FP8.

    The price is about 28 dB of signal to noise in the output, against BF16's 50. A layer whose output goes into a
    loss must `dither` its gradient (see `fp8.dither`). Every other is faster without.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        recipe: Recipe | str = "tensorwise",
        dither: bool = True,
    ) -> None:
        super().__init__(in_features, out_features, bias, device=device, dtype=dtype)
        self.set_recipe(as_recipe(recipe), dither)

    def set_recipe(self, recipe: Recipe, dither: bool) -> None:
        self.matmuls = DitheredMatmuls(recipe) if dither else FP8Matmuls(recipe)
        self._prove_gemms()

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[-1] != self.in_features:
            raise ValueError(
                f"the input has shape {tuple(input.shape)}, but this layer takes {self.in_features}"
            )
        weight = self.weight  # once, since a parametrization computes it
        if isinstance(weight, GatheredInFP8):
            raise RuntimeError(
                "this layer's weight is to be gathered in FP8, but fully_shard has not taken it"
            )
        if input.device != weight.device:
            raise ValueError(f"the input is on {input.device}, but this layer's weight is on {weight.device}")
        self.matmuls.begin_pass(weight, self.training)
        if is_sharded(weight) or is_sharded(input):
            if self.matmuls.outlier_channels is not None and own_values(weight).shape[1] != self.in_features:
                raise RuntimeError("a layer whose inputs are cut among ranks cannot have outlier channels")
            return linear_on_shards(self._multiply, input, weight, self.bias)
        return self._multiply(input, weight, self.bias)

    def _multiply(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        device = autocast_device(input)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
        x = input.reshape(-1, input.shape[-1])
        with torch.autocast(device, enabled=False):
            y = _Linear.apply(x, weight, bias, self.matmuls, dtype, self.training, torch.is_grad_enabled())
        # Changing a true view in place would drop its hooks, and FSDP2 gathers the weight for backward in one.
        return torch.ops.aten._unsafe_view(y, (*input.shape[:-1], weight.shape[0]))

    def _prove_gemms(self) -> None:
        """As soon as the weight is on a GPU, since no proof can run while `torch.compile` traces the first pass."""
        weight = self._parameters.get("weight")
        if type(weight) is nn.Parameter and weight.is_cuda:
            prove_gemms(self.matmuls.recipe.name, weight.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        super()._apply(fn, recurse)
        if (channels := self.matmuls.outlier_channels) is not None and not self.weight.is_meta:
            self.matmuls.outlier_channels = channels.to(self.weight.device)
        self._prove_gemms()
        return self

    def _load_from_state_dict(self, *arguments: object, **options: object) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.matmuls.amax = None  # which was measured under other weights

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.matmuls.recipe.name}"


class _Context(Protocol):
    matmuls: FP8Matmuls
    training: bool
    input_dtype: torch.dtype
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matmuls: FP8Matmuls,
        dtype: torch.dtype,
        training: bool,
        has_backward: bool,
    ) -> Tensor:
        record = training and has_backward
        if has_backward and ctx.needs_input_grad[1]:
            cast, x_t, _ = matmuls.cast_both(x, INPUT, record)
            ctx.save_for_backward(weight, x_t.data, x_t.scale)
        else:
            cast = matmuls.cast(x, INPUT, record)
            ctx.save_for_backward(weight)
        ctx.matmuls = matmuls
        ctx.training = training
        ctx.input_dtype = x.dtype
        return matmuls.output(cast, weight, bias, dtype=dtype, training=training)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        matmuls = ctx.matmuls
        weight, *saved = ctx.saved_tensors
        dx = dw = None
        with torch.autocast(autocast_device(dy), enabled=False):
            if saved:
                cast, dy_t, _ = matmuls.cast_both(dy, GRADIENT, ctx.training)
                data, scale = saved
                x_t = ScaledTensor(data, scale, matmuls.recipe.activation_block)
                dw = deliver_weight_grad(matmuls, weight, dy_t, x_t)
            else:
                cast = matmuls.cast(dy, GRADIENT, ctx.training)
            if ctx.needs_input_grad[0]:
                dx = matmuls.input_grad(cast, weight, ctx.input_dtype, ctx.training)
        db = dy.sum(0) if ctx.needs_input_grad[2] else None
        return dx, dw, db, None, None, None, None
