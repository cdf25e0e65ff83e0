"""The GEMMs of sequence parallelism under a recipe with one scale per tensor, on an FP8 link.

Each rank casts its shard with a scale of its own, and sends that with its codes: to agree on one first would take
a collective that nothing hides. See `fp8.kernels.shards`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8.cast import cast_shape, quantize
from fp8.comm import Link
from fp8.delayed import INPUT
from fp8.kernels.replay import replayed, replayed_steps
from fp8.kernels.shards import join_shards, shard_bytes
from fp8.matmuls import CastSettings, FP8Matmuls, Part, ProductSettings, Source, multiply, quantize_arguments
from fp8.mcore.parallel.parts import Parts
from fp8.scaled_tensor import ScaledTensor, Shards


class Gathered(NamedTuple):
    product: Tensor
    message: Tensor  # this rank's shard
    sums: Tensor | None  # rows that add up to the sums of that shard's columns
    transposed: ScaledTensor | None  # the whole operand's, if it was asked for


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
    transposed: bool,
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
        transposed=transposed,
    )
    message, messages, sums = next(steps)
    arriving = link.gather_messages(message, messages)
    next(steps)
    arriving.wait()
    product, qt, scale = next(steps)
    if record and matmuls.probe is not None:
        shape = x.shape[0], weight.shape[1]
        own = Shards(message, shape, matmuls.format(operand).dtype).rows(0, x.shape[0])
        matmuls.send_to_probe(x, operand, own)
    return Gathered(product, message, sums, None if qt is None else ScaledTensor.unchecked(qt, scale))


@replayed_steps
def _gather_and_multiply(
    *tensors: Tensor | None,
    casting: CastSettings,
    product: ProductSettings,
    ranks: int,
    parts: Parts | None,
    transposed: bool,
) -> Iterator[Any]:
    """Its three steps come before, during and after the gather, and each yields results of its own kind."""
    *cast_tensors, weight_data, weight_scale, bias = tensors
    assert weight_data is not None and weight_scale is not None
    arguments = quantize_arguments(cast_tensors, casting)
    weight = ScaledTensor(weight_data, weight_scale)
    rows, cols = cast_shape(arguments["x"].shape, None, arguments["outliers"])
    dtype = arguments["format"].dtype
    message = weight_data.new_empty(shard_bytes(rows * cols), dtype=torch.uint8)
    own = quantize(**arguments, out=Shards(message, (rows, cols), dtype).rows(0, rows))
    shards = Shards(message.new_empty(ranks, len(message)), (rows, cols), dtype)
    yield message, shards.messages, arguments["partial_sums"]

    out = None if parts is None else multiply(own, weight, bias, product, part=parts.hiding)
    yield None

    qt = scale = None
    if parts is not None and all(_is_one_shard(part, rows) for part in parts.rest):
        for part in parts.rest:  # single shards need no joining
            shard = shards.rows(part.start, part.stop)
            multiply(shard, weight, bias, product, part=part._replace(start=0, stop=rows), out=out)
        if transposed:
            _, qt, scale = _join(shards, plain=False, transposed=True)
    else:
        q, qt, scale = _join(shards, plain=True, transposed=transposed)
        assert q is not None
        whole = ScaledTensor(q, scale)
        if parts is None:
            out = multiply(whole, weight, bias, product)
        else:
            for part in parts.rest:
                multiply(whole, weight, bias, product, part=part, out=out)
    yield out, qt, scale


def _is_one_shard(part: Part, shard_rows: int) -> bool:
    return part.start % shard_rows == 0 and part.stop == part.start + shard_rows


@replayed
def joined_transposed(
    messages: Tensor, *, shape: tuple[int, int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The codes and the scale of the transposed operand, from all ranks' shards of this shape."""
    _, qt, scale = _join(Shards(messages, shape, dtype), plain=False, transposed=True)
    assert qt is not None
    return qt, scale


def _join(shards: Shards, plain: bool, transposed: bool) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """The codes and their transpose, each if it is asked for, and their scale."""
    messages, (rows, cols), dtype = shards
    q = messages.new_empty((len(messages) * rows, cols), dtype=dtype) if plain else None
    qt = messages.new_empty((cols, len(messages) * rows), dtype=dtype) if transposed else None
    scale = messages.new_empty((), dtype=torch.float32)
    join_shards(messages, q, qt, scale)
    return q, qt, scale
