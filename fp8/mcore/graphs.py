"""CUDA graphs for the fused layers: a micro-batch's pass through a layer is then one call forward and one backward.

A step's first micro-batch runs as ever, because it casts the weights and overwrites the gradients. So does the last,
whose gradients start their reduction. The others replay graphs, which keep their activations at fixed addresses. A
pipeline has several micro-batches in flight, so a layer has a slot, with a pair of graphs, for each of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fp8.comm import Ledger
from fp8.matmuls import FP8Matmuls
from fp8.mcore.layers.fused import FusedLayer
from fp8.weights import WeightCache, bypasses_autograd


class Recorder(Protocol):
    def new_pool(self) -> Any:
        """Memory for graphs that are always replayed in the order in which they were recorded."""

    def record(self, work: Callable[[], Tensor], pool: Any) -> tuple[Tensor, Callable[[], None]]:
        """Does `work` once. Returns its result, and a function that does it again on the same memory."""

    def close(self) -> None:
        """Destroys the graphs."""


class CudaRecorder:
    def __init__(self) -> None:
        # Autograd runs a backward pass on the stream of its forward pass, so all graphs are recorded on one.
        self._stream = torch.cuda.Stream()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def new_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Tensor], pool: Any) -> tuple[Tensor, Callable[[], None]]:
        # `torch.cuda.graph` would first wait for the whole device, and so for a pipeline's posted receives.
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._allocate_workspaces()
        with torch.cuda.stream(self._stream):
            # NCCL's watchdog and ours query events from their own threads.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        graph.replay()
        return result, graph.replay

    def _allocate_workspaces(self) -> None:
        """torch keeps a cuBLAS workspace for each thread and stream, which must not lie in one slot's pool.

        Graphs with 16-bit GEMMs use it from the stream that replays them, so the two streams take turns.
        """
        replaying = torch.cuda.current_stream()
        self._stream.wait_stream(replaying)
        with torch.cuda.stream(self._stream):
            ones = torch.ones(16, 16, device="cuda")
            torch.addmm(ones[0], ones, ones @ ones)
        replaying.wait_stream(self._stream)

    def close(self) -> None:
        torch.cuda.synchronize()
        while self._graphs:
            self._graphs.pop().reset()


class StepGraphs:
    """Takes over the fused layers of `chunks`, whose gradients must be dense and in an optimizer's care."""

    def __init__(self, chunks: Sequence[nn.Module], ledger: Ledger, recorder: Recorder) -> None:
        self.layers: list[LayerGraphs] = []
        self._recorder = recorder
        for chunk in chunks:
            pools: defaultdict[int, Any] = defaultdict(recorder.new_pool)  # by slot
            fused = (module for module in chunk.modules() if isinstance(module, FusedLayer))
            for index, layer in enumerate(fused):
                if layer.config.layernorm_zero_centered_gamma:
                    raise ValueError(
                        "a zero-centred gain's gradient goes through autograd, which a graph bypasses"
                    )
                layer.graphs = LayerGraphs(layer, ledger, recorder, pools, is_first=index == 0)
                self.layers.append(layer.graphs)

    def begin_step(self, micro_batches: int) -> None:
        """Before each run of the schedule. With 0 micro-batches, as for an evaluation, no graph is used."""
        matmuls = [part for layer in self.layers for part in layer.matmuls]
        # Probes and hooks are Python, and a delayed scale without a history takes another path.
        settled = all(part.probe is None and (part.amax is None or all(part.amax.known)) for part in matmuls)
        settled &= all(bypasses_autograd(param) for layer in self.layers for param in layer.parameters)
        for layer in self.layers:
            layer.begin_step(micro_batches if settled else 0)

    def close(self) -> None:
        """To be called before the process groups end: NCCL waits for every graph that holds one of its collectives."""
        for layer in self.layers:
            layer.close()
        self._recorder.close()


class _Graph:
    """`function` of one tensor. It takes over the memory of its first argument, and copies later ones there."""

    def __init__(
        self, owner: "LayerGraphs", pool: Any, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> None:
        self.function, self._ledger = function, owner.ledger  # which also holds what the function reads
        self.input = x.detach().contiguous().requires_grad_()
        with self._ledger.recording() as self._traffic, torch.enable_grad():
            self.output, self._replay = owner.recorder.record(lambda: function(self.input), pool)
        self._ledger.add(self._traffic)

    def replay(self, x: Tensor) -> None:
        if x.data_ptr() != self.input.data_ptr():  # as it is after another layer's graph
            self.input.detach().copy_(x)
        self._replay()
        self._ledger.add(self._traffic)


@dataclass
class _Slot:
    pool: Any
    forward: _Graph | None = None
    backward: _Graph | None = None
    busy: bool = False


class LayerGraphs:
    def __init__(
        self, layer: FusedLayer, ledger: Ledger, recorder: Recorder, pools: dict[int, Any], is_first: bool
    ) -> None:
        self.ledger, self.recorder, self.is_first, self._pools = ledger, recorder, is_first, pools
        found = (getattr(module, "matmuls", None) for module in layer.modules())
        caches = [part for part in found if isinstance(part, WeightCache)]
        for cache in caches:
            cache.keep_buffers = True
        self.matmuls = [part for part in caches if isinstance(part, FP8Matmuls)]
        self.parameters = list(layer.parameters())
        self.slots: list[_Slot] = []
        self._count = self._seen = 0

    def begin_step(self, micro_batches: int) -> None:
        self._count, self._seen = micro_batches, 0
        for slot in self.slots:
            slot.busy = False

    def close(self) -> None:
        self.slots.clear()
        self._pools.clear()

    def next_micro_batch(self) -> bool:
        """To be called once for each forward pass. Says whether that may be `run` as a graph."""
        self._seen += 1
        return 1 < self._seen < self._count

    def run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        # All layers of a chunk choose alike, so the graphs of a pool are replayed in their order.
        slot = next((slot for slot in self.slots if not slot.busy), None)
        if slot is None:
            self.slots.append(slot := _Slot(self._pools[len(self.slots)]))
        return _Replayed.apply(x, self, slot, function)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, owner: LayerGraphs, slot: _Slot, function: Any) -> Tensor:
        ctx.owner, ctx.slot, slot.busy = owner, slot, True
        if slot.forward is None:
            slot.forward = _Graph(owner, slot.pool, function, x)
        else:
            slot.forward.replay(x)
        return slot.forward.output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        owner, slot = ctx.owner, ctx.slot

        def gradient(dy: Tensor) -> Tensor:  # the parameters' go to the optimizer on the way
            return torch.autograd.grad(slot.forward.output, slot.forward.input, dy)[0]

        if slot.backward is None:
            slot.backward = _Graph(owner, slot.pool, gradient, dy)
        else:
            slot.backward.replay(dy)
        slot.busy, dx = False, slot.backward.output
        # A pipeline may still be sending it when the slot's next forward pass uses the same memory.
        return dx.clone() if owner.is_first else dx.detach(), None, None, None
