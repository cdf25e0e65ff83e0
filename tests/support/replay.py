"""CUDA graphs for a CPU: records the operators of some work, and runs them again on the same tensors."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class ReplayingRecorder:
    """As on a GPU, a replay runs none of the work's Python, and sees only the memory that the recording saw."""

    def __init__(self):
        self.graphs = self.closed = self.replays = 0

    def new_pool(self):
        return None

    def record(self, work, pool):
        self.graphs += 1
        with _Tape() as tape:
            result = work()

        def replay():
            self.replays += 1
            tape.play()

        return result, replay

    def close(self):
        self.closed = self.graphs


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, (
            "a graph cannot hand the host a value"
        )
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and "empty" not in operator.name():
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def play(self):
        for operator, args, kwargs, recorded in self._calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(new, torch.ScriptObject):
                    dist.Work.unbox(new).wait()
                elif isinstance(new, torch.Tensor) and new.data_ptr() != old.data_ptr():
                    old.detach().copy_(new)
