"""The GEMMs of sequence parallelism under a recipe with one scale per tensor, on an FP8 link.

Each rank casts its shard with a scale of its own, and sends that with its codes: to agree on one first would take
a collective that nothing hides. See `fp8.kernels.shards`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8.cast import quantize
from fp8.comm import Link
from fp8.delayed import GRADIENT, INPUT
from fp8.kernels.replay import replayed, replayed_steps
from fp8.kernels.shards import join_shards, shard_bytes
from fp8.matmuls import CastSettings, FP8Matmuls, ProductSettings, Source, multiply, quantize_arguments
from fp8.mcore.parallel.parts import Parts
from fp8.scaled_tensor import ScaledTensor, Shards


class Gathered(NamedTuple):
    product: Tensor
    message: Tensor  # this rank's shard
    sums: Tensor | None  # rows that add up to the sums of that shard's columns
    transposed: ScaledTensor | None  # the whole operand's, if it is a gradient


def gathers_shards(matmuls: object, link: Link) -> bool:
    return link.fp8 and isinstance(matmuls, FP8Matmuls) and matmuls.block is None


def gathered_product(
    matmuls: FP8Matmuls,
    link: Link,
    x: Source,
    weight: ScaledTensor,
    bias: Tensor | None,
    *,
    operand: int,
    record: bool,
    summed: bool,
    parts: Parts | None,
) -> Gathered:
    """Casts this rank's rows of the `INPUT` or the `GRADIENT`, and multiplies all ranks' by the weight."""
    tensors, casting = matmuls.cast_arguments(x, operand, record, summed)
    steps = _gather_and_multiply(
        *tensors,
        weight.data,
        weight.scale,
        bias,
        casting=casting,
        product=(x.dtype, operand == INPUT and matmuls.is_fast, matmuls.target),
        ranks=link.size,
        parts=parts,
        transposed=operand == GRADIENT,
    )
    message, messages, sums = next(steps)
    arriving = link.gather_messages(message, messages)
    next(steps)
    arriving.wait()
    product, qt, scale = next(steps)
    if record and matmuls.probe is not None:
        rows, cols = x.shape
        matmuls.show(x, operand, Shards(message, (rows, cols), matmuls.format(operand).dtype).rows(0, rows))
    return Gathered(product, message, sums, None if qt is None else ScaledTensor.unchecked(qt, scale))


@replayed_steps
def _gather_and_multiply(
    *tensors: Any,
    casting: CastSettings,
    product: ProductSettings,
    ranks: int,
    parts: Parts | None,
    transposed: bool,
) -> Iterator[Any]:
    """Its three steps come before, during and after the gather."""
    *cast_tensors, weight_data, weight_scale, bias = tensors
    arguments, weight = quantize_arguments(cast_tensors, casting), ScaledTensor(weight_data, weight_scale)
    (rows, cols), dtype = arguments["x"].shape, arguments["format"].dtype
    message = weight_data.new_empty(shard_bytes(rows * cols), dtype=torch.uint8)
    own = quantize(**arguments, out=Shards(message, (rows, cols), dtype).rows(0, rows))
    shards = Shards(message.new_empty(ranks, len(message)), (rows, cols), dtype)
    yield message, shards.messages, arguments["partial_sums"]

    out = None if parts is None else multiply(own, weight, bias, product, parts.hiding, None)
    yield None

    if parts is not None and all(
        part.start % rows == 0 and part.stop == part.start + rows for part in parts.rest
    ):
        for part in parts.rest:  # single shards need no joining
            shard = shards.rows(part.start, part.stop)
            multiply(shard, weight, bias, product, part._replace(start=0, stop=rows), out)
        _, qt, scale = _join(shards, plain=False, transposed=True) if transposed else (None, None, None)
    else:
        q, qt, scale = _join(shards, plain=True, transposed=transposed)
        for part_or_all in (None,) if parts is None else parts.rest:
            out = multiply(ScaledTensor(q, scale), weight, bias, product, part_or_all, out)
    yield out, qt, scale


@replayed
def joined_transposed(
    messages: Tensor, *, shape: tuple[int, int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The codes and the scale of the transposed operand, from all ranks' shards of this shape."""
    return _join(Shards(messages, shape, dtype), plain=False, transposed=True)[1:]


def _join(shards: Shards, plain: bool, transposed: bool) -> tuple[Any, Any, Any]:
    """The codes and their transpose, each if it is asked for, and their scale."""
    messages, (rows, cols), dtype = shards
    q = messages.new_empty((len(messages) * rows, cols), dtype=dtype) if plain else None
    qt = messages.new_empty((cols, len(messages) * rows), dtype=dtype) if transposed else None
    scale = messages.new_empty((), dtype=torch.float32)
    join_shards(messages, q, qt, scale)
    return q, qt, scale
