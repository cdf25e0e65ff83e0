"""Gathers fully sharded weights one layer before they are used, and frees them afterwards."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from fp8.comm import Pending
from fp8.comm.pending import Steps
from fp8.mcore.blocks.prediction import PredictionLayer
from fp8.scaled_tensor import ScaledTensor
from megatron.trainer.model.blocks.prediction import PREDICTION_STACK
from megatron.trainer.state.held_weight import HeldWeight
from megatron.trainer.state.model_state import ModelState


@dataclass(eq=False)
class _Unit:
    """Weights that are needed together: the embedding's, a layer's, or those after the last layer."""

    modules: list[nn.Module]
    states: list[HeldWeight]
    is_embedding: bool = False  # whose backward pass needs no weights
    # What comes next in a forward pass, in one that backward repeats, and in a backward pass.
    forward: "_Unit | None" = None
    repeated: "_Unit | None" = None
    backward: "_Unit | None" = None
    first: "_Unit" = field(init=False)  # of its model chunk
    passes_left: int = 0  # counted on `first`


def _link(runs: list[list[_Unit]]) -> list[_Unit]:
    """Tells each unit what comes next. Backward repeats a run's forward pass before it goes back through that run."""
    units = [unit for run in runs for unit in run]
    for unit in units:
        unit.first = units[0]
    for unit, following in pairwise(units):
        unit.forward = following
    for earlier, later in pairwise(run for run in runs if run is runs[0] or not run[0].is_embedding):
        later[0].backward = earlier[0]
    for run in runs:
        for unit, following in pairwise(run):
            unit.repeated = following
            following.backward = unit
        run[-1].repeated = run[-1].backward
    return units


class LayerGather:
    """At most two units' weights exist at a time. A weight's shares land in the buffer that its GEMMs read.

    `late` counts the units that were needed before they had been asked for, so that nothing hid their transfer.
    """

    def __init__(self, model_state: ModelState, chunks: Sequence[MegatronModule]) -> None:
        self._model_state = model_state
        self._training = True
        self.late = 0
        self._states = {id(state.param): state for state in model_state.weights if state.weight is None}
        self._present: dict[HeldWeight, Pending[None]] = {}
        self._firsts = [self._hook(chunk) for chunk in chunks] if self._states else []

    @contextlib.contextmanager
    def passes(self, count: int, training: bool) -> Iterator[None]:
        """Around the passes of `count` micro-batches."""
        self._training = training
        for first in self._firsts:
            first.passes_left = count
        yield
        self.free()

    def free(self, keep: Sequence[HeldWeight] = ()) -> None:
        for state in [state for state in self._present if state not in keep]:
            self._present.pop(state).wait()
            state.param.set_weight(None)

    def _hook(self, chunk: MegatronModule) -> _Unit:
        """Returns the chunk's first unit."""
        units = _link(self._runs_of(chunk))
        for unit in units:
            for module in unit.modules:
                module.register_forward_pre_hook(functools.partial(self._before_forward, unit))
                if not unit.is_embedding:
                    module.register_forward_hook(functools.partial(self._after_forward, unit))
        return units[0]

    def _runs_of(self, chunk: MegatronModule) -> list[list[_Unit]]:
        """The units in their order. Layers that are recomputed together are one run, and any other unit is its own."""
        predicting = getattr(chunk, PREDICTION_STACK, None)
        layers = [
            module
            for module in chunk.modules()
            if isinstance(module, TransformerLayer) and not isinstance(module, PredictionLayer)
        ]
        start = [chunk.embedding] if chunk.pre_process else []
        ends = [
            child
            for child in chunk.children()
            if child not in (*start, predicting)
            and layers[0] not in child.modules()
            and self._states_of([child])
        ]
        if chunk.post_process and chunk.output_layer not in ends:
            ends.append(chunk.output_layer)
        config = chunk.config
        is_uniform = config.recompute_granularity == "full" and config.recompute_method == "uniform"
        length = config.recompute_num_layers if is_uniform else 1

        runs = []
        if start:
            runs.append([_Unit(start, self._states_of(start), is_embedding=True)])
        for first in range(0, len(layers), length):
            runs.append(
                [_Unit([layer], self._states_of([layer])) for layer in layers[first : first + length]]
            )
        if predicting is not None:  # whose layers are never recomputed
            table = self._states.get(id(predicting.embedding.table()))
            runs.append([_Unit([predicting.embedding], [table] if table else [], is_embedding=True)])
            runs += [[_Unit([layer], self._states_of([layer]))] for layer in predicting.layers]
        if ends:
            states = self._states_of(ends)
            if start and chunk.share_embeddings_and_output_weights:
                states += self._states_of([chunk.embedding.word_embeddings])
            runs.append([_Unit(ends, states)])
        return runs

    def _states_of(self, modules: Sequence[nn.Module]) -> list[HeldWeight]:
        found = (self._states.get(id(param)) for module in modules for param in module.parameters())
        return [state for state in found if state is not None]

    def _before_forward(self, unit: _Unit, module: nn.Module, inputs: object) -> None:
        if torch._C._current_graph_task_id() != -1:  # within a backward pass
            self._use_in_backward(unit, unit.repeated)
            return
        if unit is unit.first:
            unit.passes_left -= 1
        starts_again = not self._training and unit.first.passes_left > 0
        self._use(unit, unit.forward or (unit.first if starts_again else None))

    def _after_forward(
        self, unit: _Unit, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]
    ) -> None:
        result = output[0] if isinstance(output, tuple) else output
        if result.requires_grad:
            result.register_hook(lambda grad: self._use_in_backward(unit, unit.backward))

    def _use_in_backward(self, unit: _Unit, ahead: _Unit | None) -> None:
        is_idle = ahead is not None and ahead.is_embedding and ahead.passes_left <= 0
        self._use(unit, None if is_idle else ahead)

    def _use(self, unit: _Unit, ahead: _Unit | None) -> None:
        wanted = list(dict.fromkeys(unit.states + (ahead.states if ahead else [])))
        if missing := [state for state in wanted if state not in self._present]:
            if missing[0] in unit.states:
                self.late += 1
            self.free(keep=wanted)
            self._present |= {state: Pending(self._gather(state)) for state in missing}
        for state in unit.states:
            self._present[state].wait()

    def _gather(self, state: HeldWeight) -> Steps[None]:
        link = self._model_state.shard_group(state.entry)
        rows, cols = state.param.shape
        own = state.own_weight(link.size)
        if isinstance(own, ScaledTensor):
            padded = yield from link.gather_scaled(own).steps()
            state.param.set_weight(padded.rows(0, rows))
        else:
            parts: Tensor = yield from link.gather_messages(own.view(-1).view(torch.uint8)).steps()
            state.param.set_weight(parts.view(-1).view(own.dtype).view(-1, cols)[:rows])
