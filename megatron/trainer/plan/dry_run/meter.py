"""Counts what the code run inside it asks of a GPU and of Python, and follows the memory of its tensors."""

import contextlib
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library import simple_registry
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8.kernels import cublaslt
from megatron.trainer.plan.dry_run.rules import PLAIN_GEMMS, Arguments, check_operator

Function = TypeVar("Function", bound=Callable[..., object])
# Under a dispatch mode, torch looks every operator up with the first of these.
_NATIVE: set[CodeType] = {simple_registry.find_torch_dispatch_rule.__code__}

_GEMMS = (*PLAIN_GEMMS, "_scaled_mm", "_grouped_mm", "_scaled_grouped_mm", cublaslt.NAME)
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach", "set_", "resize_", "is_same_size")
_ONLY_WRITE = ("copy_", "fill_", "zero_", "bernoulli_", "_foreach_copy_", "_foreach_zero_")
_TAKE_A_SHAPE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
# What one launch of torch's `cat` and `_foreach` kernels takes, at least.
_TENSORS_PER_LAUNCH = 64
_FOREACH_VALUES = 320 * 65536


def stands_for_native_code(function: Function) -> Function:
    """Neither the function nor anything that it calls is counted as a Python call."""
    _NATIVE.add(function.__code__)
    return function


@dataclass
class Counts:
    """`launches` and `bytes` leave out GEMMs, attention and collectives; `by_operation` has both for each name."""

    launches: int = 0
    bytes: int = 0
    python_calls: int = 0
    host_syncs: int = 0
    gemms: int = 0
    gemm_flops: int = 0
    collectives: int = 0
    by_operation: dict[str, dict[str, int]] = field(default_factory=dict)


class Meter(TorchDispatchMode):
    """The GPU's tensors are meta tensors. Values that the host asks for are ones."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.live_bytes = self.peak_bytes = 0
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch wraps each dispatch in Python calls of its own

    def restart(self) -> Counts:
        """Returns the counts so far, and starts new ones."""
        counts = self.counts
        self.counts = Counts()
        return counts

    @contextlib.contextmanager
    def counting_python_calls(self) -> Iterator[None]:
        with python_calls() as calls:
            yield
        self.counts.python_calls += calls.total()

    @stands_for_native_code
    def launched(self, name: str, launches: int, amount: int) -> None:
        """`amount` is a GEMM's FLOPs, or the bytes that another kernel moves."""
        if name in _GEMMS:
            self.counts.gemms += launches
            self.counts.gemm_flops += amount
        else:
            self.counts.launches += launches
            self.counts.bytes += amount
            entry = self.counts.by_operation.setdefault(name, {"launches": 0, "bytes": 0})
            entry.update(launches=entry["launches"] + launches, bytes=entry["bytes"] + amount)

    @stands_for_native_code
    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        name = operator.overloadpacket.__name__
        kwargs = kwargs or {}
        inputs = _tensors((args, {key: x for key, x in kwargs.items() if key != "out"}))
        if any(x.is_meta for x in inputs):
            check_operator(name, inputs, args, kwargs)
            if (answer := self._read_back(name, args, kwargs)) is not None:
                return answer
        # Not every GEMM that takes an `out` has a meta kernel.
        result = kwargs["out"] if name in _GEMMS and "out" in kwargs else operator(*args, **kwargs)
        outputs = [x for x in _tensors(args[0] if result is None else result) if x.is_meta]
        for x in outputs:
            self._follow(x.untyped_storage())
        if name == "_flash_attention_backward":
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + _attention_workspace(*args[1:3]))
        works = any(x.numel() for x in outputs) and not (operator.is_view or name.startswith(_NO_LAUNCH))
        if works and not name.startswith(("_scaled_dot_product", "_flash_attention")):
            is_upload = name in ("copy_", "_to_copy") and inputs[-1].is_cpu and inputs[-1].dim() > 0
            if is_upload and not kwargs.get("non_blocking"):
                self.counts.host_syncs += 1
            self.launched(name, *_cost(name, inputs, outputs))
        return result

    def _read_back(self, name: str, args: Arguments, kwargs: dict[str, Any]) -> object:
        answer: object
        if name == "_local_scalar_dense":
            answer = torch.ones((), dtype=args[0].dtype).item()
        elif name == "_to_copy" and kwargs.get("device") == torch.device("cpu"):
            answer = torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif name == "copy_" and args[0].is_cpu:
            answer = args[0].fill_(1)
        else:
            return None
        self.counts.host_syncs += 1
        return answer

    def _follow(self, storage: torch.UntypedStorage) -> None:
        key = storage._cdata
        size = storage.nbytes()
        if key in self._storages:
            return

        @stands_for_native_code
        def release(reference: object) -> None:
            del self._storages[key]
            self.live_bytes -= size

        self._storages[key] = weakref.ref(storage, release)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


@contextlib.contextmanager
def python_calls() -> Iterator[Counter[CodeType]]:
    """Counts, for each Python function, how often this thread calls or resumes it."""
    calls: Counter[CodeType] = Counter()
    depth = 0  # within code that stands for native code

    def profile(frame: FrameType, event: str, argument: object) -> None:
        nonlocal depth
        if event == "call" and (depth or frame.f_code in _NATIVE):
            depth += 1
        elif event == "call":
            calls[frame.f_code] += 1
        elif event == "return" and depth:
            depth -= 1

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(previous)


def _tensors(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _cost(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> tuple[int, int]:
    """The launches of one of torch's operators, and the bytes that it reads and writes, or a GEMM's FLOPs."""
    if name in _GEMMS:
        left, right = inputs[1:3] if "add" in name else inputs[:2]
        return 1, 2 * left.numel() * right.shape[-1]
    launches = 1
    written = sum(map(_distinct_bytes, outputs))
    if name.startswith("_foreach"):
        launches = math.ceil(
            len(outputs) / _TENSORS_PER_LAUNCH + sum(x.numel() for x in outputs) / _FOREACH_VALUES
        )
    elif name in ("cat", "stack"):
        launches = math.ceil(len(inputs) / _TENSORS_PER_LAUNCH)
    if name in _ONLY_WRITE or name in _TAKE_A_SHAPE:
        inputs = inputs[len(outputs) :]
    return launches, written + (written if name == "embedding" else sum(map(_distinct_bytes, inputs)))


def _attention_workspace(q: Tensor, k: Tensor) -> int:
    """Inside FlashAttention's backward: the queries' gradient in FP32, and keys' and values' for each query head."""
    has_groups = k.shape[1] != q.shape[1]
    return q.numel() * (4 + 2 * q.itemsize if has_groups else 4)


def _distinct_bytes(x: Tensor) -> int:
    return x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
