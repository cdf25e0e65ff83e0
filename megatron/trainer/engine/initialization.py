"""Initial weights, with Megatron's distributions, that depend on the seed and the tensor's name alone."""

import functools
import math
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
import torch

from fp8.optim.keys import key_of
from fp8.optim.placement import WeightBlock
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.blocks.parameter import LORA_A
from megatron.trainer.model.parameters import Parameter, Role
from megatron.trainer.state.model_state import ModelState
from megatron.trainer.state.parameter_state import ParameterState
from megatron.trainer.storage.schema import Box

_BAND = 64  # rows drawn from one stream, so that a rank draws little more than it holds
_BANDS_AT_A_TIME = 64  # bounds the values that wait to be written


def initialize(model_state: ModelState, model: ModelConfig, vocab_size: int, seed: int) -> None:
    """Writes the masters and the frozen weights, which start at zero. Biases and the vocabulary's padding stay so."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        write = functools.partial(_write, model=model, vocab_size=vocab_size, seed=seed, threads=threads)
        for state in model_state.states:
            write(state.entry, state.blocks(primary=True))
        for frozen in model_state.frozen:
            frozen.fill(functools.partial(write, frozen.entry))


def initialize_adapters(states: Iterable[ParameterState], seed: int) -> None:
    """As PEFT does: A is uniform within the inverse root of its width, and B stays zero."""
    for state in states:
        for block in state.blocks(primary=True) if state.entry.name.endswith(LORA_A) else ():
            bound = block.shape[1] ** -0.5
            values = np.random.default_rng(key_of(seed, block.name)).uniform(-bound, bound, block.shape)
            box = Box(block.offset, tuple(block.master.shape))
            block.master.copy_(torch.from_numpy(values[box.within(Box.whole(block.shape))]))


def _write(
    entry: Parameter,
    blocks: Iterable[WeightBlock],
    *,
    model: ModelConfig,
    vocab_size: int,
    seed: int,
    threads: Executor,
) -> None:
    # The layers that write to the residual stream start smaller, so that its variance does not grow.
    std = model.init_method_std / (math.sqrt(2 * model.num_layers) if entry.writes_residual else 1)
    real_rows = vocab_size if entry.has_vocab_rows else entry.shape[0]
    for block in blocks:
        if entry.role in (Role.LINEAR, Role.MATRIX):
            _draw(block, std=std, real_rows=real_rows, seed=seed, threads=threads)
        elif entry.role == Role.GAIN and not model.apply_layernorm_1p:
            block.master.fill_(1)
        elif entry.initial is not None:
            (first,) = block.offset
            block.master.copy_(torch.tensor(entry.initial[first : first + len(block.master)]))


def _draw(block: WeightBlock, *, std: float, real_rows: int, seed: int, threads: Executor) -> None:
    top, left = block.offset
    height, width = block.master.shape
    bottom = min(top + height, real_rows)
    if bottom <= top:
        return

    def own_part(band: int) -> np.ndarray:
        # NumPy's normal values are the same on every processor; torch's depend on its vector instructions.
        stream = np.random.default_rng(key_of(seed, block.name, band))
        values = stream.standard_normal((_BAND, block.shape[1]), dtype=np.float32)
        return values[max(top - band, 0) : bottom - band, left : left + width] * np.float32(std)

    bands = range(top - top % _BAND, bottom, _BAND)
    for start in range(0, len(bands), _BANDS_AT_A_TIME):
        batch = bands[start : start + _BANDS_AT_A_TIME]
        parts = threads.map(own_part, batch) if torch.get_num_threads() > 1 else map(own_part, batch)
        for band, values in zip(batch, parts, strict=True):
            first = max(band - top, 0)
            block.master[first : first + len(values)] = torch.from_numpy(values)
