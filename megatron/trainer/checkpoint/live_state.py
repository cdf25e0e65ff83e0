"""Moves one rank's training state out of and into the optimizer's own memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.optim import StateBlock
from fp8.optim.moments import ratio_of
from fp8.optim.momentum import Momentum
from fp8.optim.placement import WeightBlock
from megatron.trainer.checkpoint.distributed_format import Block
from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.checkpoint.stored import Readable
from megatron.trainer.model.update_rules import ADAMW, MUON, UpdateRule
from megatron.trainer.state.moments import MomentBlock
from megatron.trainer.storage import schema
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError


def blocks_to_save(
    masters: Iterable[StateBlock],
    moments: Iterable[MomentBlock],
    histories: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
) -> Iterator[Block]:
    for master in masters:
        if master.primary:
            yield Block(master.name, tuple(master.shape), tuple(master.offset), master.master.detach())
    for block in moments:
        if block.primary:
            for moment, data in zip(block.form, block.moments, strict=True):
                yield Block(moment.prefix + block.name, moment.shape(block.shape), block.offset, data)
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
def load_moments(checkpoint: Checkpoint, blocks: Iterable[MomentBlock]) -> None:
    """They must be of the same rules. A moment with a `span` is that of a block of whole rows."""
    for block in blocks:
        _, form = checkpoint.form_of(block.name)
        box = Box(block.offset, tuple(block.moments[0].shape))
        for band in box.bands():
            values = [
                checkpoint.tensors[moment.prefix + block.name].read(Box(band.offset, moment.shape(band.size)))
                for moment in form
            ]
            if form != block.form:
                values = _CONVERSIONS[block.rule](*values)
            rows, *_ = band.within(box)
            for target, part in zip(block.moments, values, strict=True):
                target[rows] = part


def convert_adam_moments(first: Tensor, second: Tensor) -> list[Tensor]:
    """From (m, v) to (m / sqrt(v), v) or back. The ratio is against v as it is stored."""
    if first.dtype == E4M3.dtype:
        return [first.float() * second.float().sqrt(), second.float()]
    narrow = second.bfloat16()
    return [ratio_of(first, narrow), narrow]


def _convert_momentum(values: Tensor, exponents: Tensor | None = None) -> list[Tensor]:
    other = Momentum.of(Momentum(values, exponents).decoded(), compact=exponents is None)
    return [part for part in other if part is not None]


# From either of a rule's forms to the other.
_CONVERSIONS: dict[UpdateRule, Callable[..., list[Tensor]]] = {
    ADAMW: convert_adam_moments,
    MUON: _convert_momentum,
}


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
