"""What a layer and an optimizer agree on about a parameter: who keeps its casts, and who takes its gradient."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from fp8.kernels.gradients import add_row_sums
from fp8.kernels.replay import replayed
from fp8.scaled_tensor import ScaledTensor

Cast = TypeVar("Cast", Tensor, ScaledTensor)
Detail = TypeVar("Detail")
Factor = TypeVar("Factor", contravariant=True)


@dataclass(slots=True)
class LazyGradient:
    """A gradient that is computed straight into its sum, by `add(total, overwrite, *operands)`."""

    like: Tensor
    add: Callable[..., None]
    operands: tuple[object, ...] = ()

    def values(self, dtype: torch.dtype) -> Tensor:
        values = self.like.new_empty(self.like.shape, dtype=dtype)
        self.add(values, True, *self.operands)
        return values


@dataclass(slots=True)
class GradientReceiver:
    """An optimizer's side of one parameter.

    A gradient that comes to `add` is the only one of its backward pass, and may be sent off at once, unless there are
    `open_scopes`. Then `complete` is called after the last. See `gradient_scope`.
    """

    add: Callable[[Tensor | LazyGradient], None]
    complete: Callable[[], None]
    # Weak references, since backward may never come to a scope.
    open_scopes: set[weakref.ref[Node]] = field(default_factory=set)

    def open_scope(self, node: Node) -> None:
        self.open_scopes.add(weakref.ref(node, self.open_scopes.discard))

    def close_scope(self, node: Node) -> None:
        """Within a backward pass. The scopes of other micro-batches are not waited for."""
        self.open_scopes.discard(weakref.ref(node))
        for scope in list(self.open_scopes):
            other = scope()
            if other is not None and torch._C._will_engine_execute_node(other):
                return
        self.complete()


def _refuse_gradient(*gradient: object) -> None:
    raise RuntimeError("a ManagedParameter got a gradient, but no optimizer has attached a receiver to it")


class DropsCasts(Protocol):
    def drop_casts(self) -> None: ...


class ManagedParameter(nn.Parameter):
    """A parameter in the charge of an optimizer, which gives it its values and takes its gradients in autograd's place.

    It shows the `placeholder` while its weight is FP8 or absent.
    """

    def __init__(self, placeholder: Tensor, requires_grad: bool = True) -> None:
        self._placeholder = placeholder
        self.quantized: ScaledTensor | None = None  # if set, this is the weight
        self.caches: set[DropsCasts] = set()  # each keeps its casts until `drop_casts`
        self.attach(GradientReceiver(add=_refuse_gradient, complete=_refuse_gradient))

    def attach(self, receiver: GradientReceiver) -> None:
        self.receiver = receiver
        self.deliver = receiver.add  # no method, which would cost a call for every gradient

    def set_weight(self, weight: Tensor | ScaledTensor | None) -> None:
        """Has the layers compute with these values."""
        self.quantized = weight if isinstance(weight, ScaledTensor) else None
        self.data = weight if isinstance(weight, Tensor) else self._placeholder
        for cache in self.caches:
            cache.drop_casts()

    def drop_casts(self) -> None:
        """To be called when the weight has been written in place."""
        for cache in self.caches:
            cache.drop_casts()


def gradient_scope(x: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Returns `x`, as the input of a computation that may give each of the `parameters` several gradients.

    Their receivers then wait until backward has come back to `x`. A pass may have many scopes for one parameter.
    """
    managed = [param for param in parameters if isinstance(param, ManagedParameter) and param.requires_grad]
    if not managed or not torch.is_grad_enabled():
        return x
    return _GradientScope.apply(x, *managed)


class _ScopeContext(Node):
    """Only a type: autograd makes the context, which is also the node."""

    receivers: list[GradientReceiver]


class _GradientScope(torch.autograd.Function):
    """The parameters are inputs, so that backward comes here even if `x` needs no gradient."""

    @staticmethod
    def forward(ctx: _ScopeContext, x: Tensor, *parameters: ManagedParameter) -> Tensor:
        ctx.receivers = [param.receiver for param in parameters]
        for receiver in ctx.receivers:
            receiver.open_scope(ctx)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: _ScopeContext, dx: Tensor) -> tuple[Tensor | None, ...]:
        for receiver in reversed(ctx.receivers):
            receiver.close_scope(ctx)
        return dx, *[None] * len(ctx.receivers)


class WeightCache(Generic[Cast, Detail]):
    """Keeps a weight's casts from a step's first micro-batch to its update.

    It does so only for a `ManagedParameter`, or while its user holds it `pinned`: nothing on a tensor
    shows a write through `.data`, or by a fused optimizer. With `keep_buffers` the next step's casts go to the same
    addresses, as a CUDA graph needs. A `Detail` is what else the subclass's `_cast_weight` needs to know.
    """

    def __init__(self, enabled: bool) -> None:
        self.caches = enabled
        self.keep_buffers = False
        self.pinned = 0  # a count, so that scopes can nest
        self._casts: dict[bool, Cast] = {}  # by "is transposed"
        self._stale: dict[bool, Cast] = {}
        self._cast_of: tuple[int, int] | None = None  # the weight's address and version

    def __getstate__(self) -> dict[str, object]:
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

    def _cached(self, weight: Tensor, transposed: bool, training: bool, detail: Detail) -> Cast:
        if torch.compiler.is_dynamo_compiling():
            return self._cast_weight(weight, transposed, None, detail)
        if type(weight) is ManagedParameter:
            weight.caches.add(self)
        # A parametrized weight is a new tensor in each pass, which may get the last one's address.
        kept = type(weight) is ManagedParameter or (self.pinned and isinstance(weight, nn.Parameter))
        if not (kept and training and self.caches):
            return self._cast_weight(weight, transposed, None, detail)
        identity = _identity(weight)
        if self._cast_of != identity:
            self.drop_casts()
            self._cast_of = identity
        if transposed not in self._casts:
            buffer = self._stale.get(transposed)
            self._casts[transposed] = self._cast_weight(weight, transposed, buffer, detail)
        return self._casts[transposed]

    def _present_cast(self, weight: Tensor) -> Cast | None:
        """The cast that is not transposed, if it is kept and is of this weight as it is now."""
        if torch.compiler.is_dynamo_compiling() or False not in self._casts:
            return None
        return self._casts[False] if self._cast_of == _identity(weight) else None

    def _cast_weight(self, weight: Tensor, transposed: bool, out: Cast | None, detail: Detail, /) -> Cast:
        raise NotImplementedError


def _identity(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


class AddsWeightGrad(Protocol[Factor]):
    def add_weight_grad(self, total: Tensor, overwrite: bool, dy_t: Factor, x_t: Factor, /) -> None: ...


def deliver_weight_grad(
    matmuls: AddsWeightGrad[Factor], weight: Tensor, dy_t: Factor, x_t: Factor
) -> Tensor | None:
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
