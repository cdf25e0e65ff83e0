"""What a layer and an optimizer agree on about a parameter: who keeps its casts, and who takes its gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from fp8.kernels.gradients import add_row_sums
from fp8.kernels.replay import replayed
from fp8.scaled_tensor import ScaledTensor


@dataclass(slots=True)
class LazyGradient:
    """A gradient that is computed straight into its sum, by `add(total, overwrite, *operands)`."""

    like: Tensor
    add: Callable[..., None]
    operands: tuple[Any, ...] = ()

    def values(self, dtype: torch.dtype) -> Tensor:
        self.add(values := self.like.new_empty(self.like.shape, dtype=dtype), True, *self.operands)
        return values

    def double(self) -> Tensor:
        return self.values(torch.float32).double()


class ManagedParameter(nn.Parameter):
    """A parameter in the charge of an optimizer, which takes its gradients in autograd's place."""

    deliver: Callable[[Tensor | LazyGradient], None]
    caches: set["WeightCache"]  # each keeps its casts until the optimizer has it drop them
    quantized: ScaledTensor | None = None  # if set, this is the weight, and the parameter holds no values
    more_to_come = False  # whether this backward pass will deliver again after the next time


class WeightCache:
    """Keeps a weight's casts from a step's first micro-batch to its update.

    It does so only for a `ManagedParameter`, or while its user holds it `pinned`: nothing on a tensor
    shows a write through `.data`, or by a fused optimizer. With `keep_buffers` the next step's casts go to the same
    addresses, as a CUDA graph needs.
    """

    pinned = 0  # a count, so that scopes can nest

    def __init__(self, enabled: bool) -> None:
        self.caches, self.keep_buffers = enabled, False
        self._casts: dict[bool, Any] = {}  # by "is transposed"
        self._stale: dict[bool, Any] = {}
        self._cast_of: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_casts": {}, "_stale": {}, "pinned": 0}

    @property
    def cached_bytes(self) -> int:
        return sum(cast.nbytes for cast in self._casts.values())

    def drop_casts(self) -> None:
        if self.keep_buffers:
            self._stale |= self._casts
        self._casts = {}

    def end_step(self) -> None:
        """To be called when the weight has been updated."""
        self.drop_casts()

    def _cached(self, weight: Tensor, transposed: bool, training: bool, *details: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._cast_weight(weight, transposed, None, *details)
        if type(weight) is ManagedParameter:
            weight.caches.add(self)
        # A parametrized weight is a new tensor in each pass, which may get the last one's address.
        kept = type(weight) is ManagedParameter or (self.pinned and isinstance(weight, nn.Parameter))
        if not (kept and training and self.caches):
            return self._cast_weight(weight, transposed, None, *details)
        if self._cast_of != (
            identity := (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
        ):
            self.drop_casts()
            self._cast_of = identity
        if transposed not in self._casts:
            self._casts[transposed] = self._cast_weight(
                weight, transposed, self._stale.get(transposed), *details
            )
        return self._casts[transposed]

    def _cast_weight(self, weight: Tensor, transposed: bool, out: Any, detail: Any) -> Any:
        raise NotImplementedError


def deliver_weight_grad(matmuls: Any, weight: Tensor, dy_t: Any, x_t: Any) -> Tensor | None:
    """Computes the weight's gradient. Returns it for autograd, unless an optimizer takes it directly."""
    gradient = LazyGradient(weight, matmuls.add_weight_grad, (dy_t, x_t))
    if type(weight) is not ManagedParameter:
        return gradient.values(weight.dtype)
    weight.deliver(gradient)
    return None


def deliver_gradient(weight: Tensor, gradient: LazyGradient) -> Tensor | None:
    """The same for a gradient that is computed in another way."""
    if type(weight) is not ManagedParameter:
        return gradient.values(weight.dtype) if weight.requires_grad else None
    weight.deliver(gradient)
    return None


def deliver_vector_grad(vector: Tensor | None, parts: Tensor | None) -> Tensor | None:
    """The same for a bias or a gain, whose gradient is the sum of the rows of the FP32 `parts`."""
    if vector is None or parts is None or not vector.requires_grad:
        return None
    if not bypasses_autograd(vector):
        return parts.sum(0)
    vector.deliver(LazyGradient(vector, _add_row_sums, (parts,)))
    return None


def _add_row_sums(total: Tensor, overwrite: bool, parts: Tensor) -> None:
    _sum_into(parts, total, overwrite=overwrite)


@replayed
def _sum_into(parts: Tensor, total: Tensor, *, overwrite: bool) -> None:
    add_row_sums(total, overwrite, parts)


def bypasses_autograd(param: Tensor) -> TypeGuard[ManagedParameter]:
    """Whether the gradient of a vector or a table can go straight to an optimizer. A user's hook must see it."""
    return type(param) is ManagedParameter and not param._backward_hooks
