"""All-gathers whose result is the operand of a GEMM.

With FP8 on both the link and the GEMM, each rank casts its shard straight into the message, in the recipe's own
format, and the GEMM takes what arrives: the values are rounded once, and never exist whole in 16 bits.
"""

from typing import Any

import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.comm.codec import Envelope
from fp8.comm.pending import Steps
from fp8.matmuls import FP8Matmuls, Source
from fp8.scaled_tensor import ScaledTensor

Operand = Tensor | ScaledTensor


def gather_operand(
    matmuls: Any, link: Link, shard: Source, operand: int, record: bool
) -> tuple[Operand, Operand]:
    """From this rank's [rows, cols], the whole [size * rows, cols] operand and this rank's part of it."""
    rows, cols = shard.shape
    if not (link.fp8 and isinstance(matmuls, FP8Matmuls)):
        values = shard if isinstance(shard, Tensor) else shard.values().to(shard.dtype)
        whole = matmuls.cast(link.all_gather(values).wait(), operand, record)
        if isinstance(whole, Tensor):
            return whole, values
        own = whole.rows(link.rank * rows, (link.rank + 1) * rows)
        return whole, ScaledTensor(own.data.clone(), own.scale.clone(), own.block)
    envelope = Envelope(rows, cols, matmuls.format(operand), matmuls.recipe.activation_block)
    message = envelope.new(shard.device)
    own = matmuls.cast(shard, operand, record, out=envelope.open(message))
    return envelope.join(link.gather_messages(message).wait()), own


def gather_again(link: Link, own: Operand, dtype: torch.dtype) -> Pending[Any]:
    """Starts rebuilding the whole from the part that `gather_operand` returned."""
    if isinstance(own, Tensor):
        return link.all_gather(own)
    if not link.fp8:
        return link.all_gather(own.dequantize(dtype))
    envelope = Envelope(own.shape[0], own.shape[1], own.format, own.block)
    message = envelope.new(own.data.device)
    packed = envelope.open(message)
    packed.data.view(torch.uint8).copy_(own.data.view(torch.uint8))
    packed.scale.copy_(own.scale)

    def steps() -> Steps[ScaledTensor]:
        return envelope.join((yield from link.gather_messages(message).steps()))

    return Pending(steps())
