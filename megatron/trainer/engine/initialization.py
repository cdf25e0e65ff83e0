"""Initial weights, with Megatron's distributions, that depend on the seed and the tensor's name alone."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from fp8.optim import StateBlock
from fp8.optim.keys import key_of
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.parameters import Role
from megatron.trainer.state.parameter_state import ParameterState

_BAND = 64  # rows drawn from one stream, so that a rank draws little more than it holds


def initialize(states: Iterable[ParameterState], model: ModelConfig, vocab_size: int, seed: int) -> None:
    """Writes the masters, which start at zero. Biases and the rows that pad the vocabulary stay so."""
    for state in states:
        entry = state.entry
        # The layers that write to the residual stream start smaller, so that its variance does not grow.
        std = model.init_method_std / (math.sqrt(2 * model.num_layers) if entry.writes_residual else 1)
        for block in state.blocks(primary=True) if entry.is_matrix else ():
            _draw(block, std, vocab_size if entry.has_vocab_rows else entry.shape[0], seed)
        if entry.role == Role.GAIN and not model.apply_layernorm_1p:
            state.master.fill_(1)


def _draw(block: StateBlock, std: float, real_rows: int, seed: int) -> None:
    (top, left), (height, width) = block.offset, block.master.shape
    bottom = min(top + height, real_rows)
    for band in range(top - top % _BAND, bottom, _BAND):
        # NumPy's normal values are the same on every processor; torch's depend on its vector instructions.
        stream = np.random.default_rng(key_of(seed, block.name, band))
        values = torch.from_numpy(stream.standard_normal((_BAND, block.shape[1]), dtype=np.float32))
        first, last = max(band, top), min(band + _BAND, bottom)
        if first < last:
            block.master[first - top : last - top] = (
                values[first - band : last - band, left : left + width] * std
            )
