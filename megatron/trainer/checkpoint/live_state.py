"""Moves one rank's training state out of and into the optimizer's own memory."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fp8.optim import StateBlock
from fp8.optim.placement import WeightBlock
from megatron.trainer.checkpoint.distributed_format import Block
from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.checkpoint.stored import Readable
from megatron.trainer.storage import schema
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError

_RATIO = torch.float8_e4m3fn


def blocks_to_save(
    states: Iterable[StateBlock],
    histories: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    with_moments: bool,
) -> Iterator[Block]:
    for state in states:
        if not state.primary:
            continue
        tensors = {"": state.master}
        if with_moments:
            first = schema.EXP_AVG_RATIO if state.exp_avg.dtype == _RATIO else schema.EXP_AVG
            tensors |= {first: state.exp_avg, schema.EXP_AVG_SQ: state.exp_avg_sq}
        for prefix, data in tensors.items():
            yield Block(prefix + state.name, tuple(state.shape), tuple(state.offset), data.detach())
    for module, history in histories.items():
        yield Block(schema.AMAX_HISTORY + module, tuple(history.shape), (0, 0), history)
    for name, buffer in buffers.items():
        yield Block(name, tuple(buffer.shape), (0,), buffer)


@torch.no_grad()
def load_weights(
    weights: Mapping[str, Readable], blocks: Iterable[WeightBlock], vocab_size: int, source: Path
) -> None:
    for block in blocks:
        box = Box(tuple(block.offset), tuple(block.master.shape))
        for band in box.bands():
            values = weights[block.name].read(band)
            if schema.has_vocab_rows(block.name):
                # Other trainers leave noise in the padding, and ours is always zero.
                values[max(0, vocab_size - band.offset[0]) :] = 0
            block.master[band.within(box)] = _as_master(values, block, source)


@torch.no_grad()
def load_moments(checkpoint: Checkpoint, states: Iterable[StateBlock]) -> None:
    for state in states:
        box = Box(tuple(state.offset), tuple(state.master.shape))
        for band in box.bands():
            rows = band.within(box)
            first, second = (tensor.read(band) for tensor in checkpoint.moments(state.name))
            state.exp_avg[rows], state.exp_avg_sq[rows] = convert_moments(
                first, second, state.exp_avg.dtype, state.exp_avg_sq.dtype
            )


def convert_moments(
    first: Tensor, second: Tensor, first_dtype: torch.dtype, second_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Between (m, v) and (m / sqrt(v), v), where the ratio is against v as it is stored."""
    new_second = second.to(second_dtype)
    if first.dtype == first_dtype:
        return first, new_second
    if first.dtype == _RATIO:
        return (first.float() * second.float().sqrt()).to(first_dtype), new_second
    root = new_second.float().sqrt()
    largest = torch.finfo(_RATIO).max
    ratio = torch.where(root > 0, first / root, 0.0)
    return ratio.clamp(-largest, largest).to(first_dtype), new_second


@torch.no_grad()
def load_histories(checkpoint: Checkpoint, histories: Mapping[str, Tensor]) -> None:
    """Newest first, so a history of another length is cut or ends in zeros, which mean no entry."""
    for module, history in histories.items():
        history.zero_()
        if stored := checkpoint.tensors.get(schema.AMAX_HISTORY + module):
            history.copy_(stored.read(Box.whole(tuple(history.shape))))


def _as_master(weights: Tensor, state: WeightBlock, source: Path) -> Tensor:
    master = weights.to(state.master.dtype)
    is_narrowed = master.dtype == torch.float16 and weights.dtype != torch.float16
    if is_narrowed and master.isinf().any():
        raise UserError(
            f"{state.name} in {source} reaches {weights.abs().max().item():g}, beyond the FP16 "
            "masters of --fp8-opt-level O2 and O3; O1 would hold it"
        )
    return master
