"""The kernels that write and read the messages of all of a link's peers at once.

A message is a row of bytes: E4M3 codes, and from `scale_start` on an FP32 scale for each 128 of them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels import casts, decoding
from fp8.kernels.fields import DTYPES, Field, Inside, matrix
from fp8.kernels.launch import Kernel
from fp8.kernels.operand import SEGMENT, WHOLE, block_count, check_float, check_tensor


def _fields(messages: Tensor, scale_start: int, values: Tensor, leading: tuple[int, ...]) -> list[Field]:
    """The `Messages` of csrc/common/api.h."""
    check_float("the values", values.dtype)
    size, length = values.shape[1], messages.shape[-1]
    scales = block_count(size, SEGMENT)
    check_tensor("messages", messages, (*leading, length), torch.uint8, values.device)
    if scale_start < size or scale_start + 4 * scales > length or scale_start % 4 or length % 4:
        raise ValueError(
            f"{length} bytes do not hold {size} values and, from byte {scale_start}, their scales"
        )
    first: list[Field] = [messages, Inside(messages, scale_start), DTYPES[E4M3.dtype], 1, size, 1, scales]
    return [*first, length, length // 4]


def _parts(messages: Tensor, scale_start: int, size: int) -> tuple[Tensor, Tensor]:
    scales = messages[..., scale_start : scale_start + 4 * block_count(size, SEGMENT)]
    return messages[..., :size].view(E4M3.dtype), scales.view(torch.float32)


def _encode_reference(x: Tensor, messages: Tensor, scale_start: int) -> None:
    for values, message in zip(x, messages, strict=True):
        codes, scales = _parts(message[None], scale_start, len(values))
        casts.cast.reference(values[None], None, WHOLE, WHOLE, codes, scales, None, None, 1, SEGMENT)


# Each row of x becomes a message.
encode_messages = Kernel(
    "encode_messages",
    "Tensor x, Tensor(a!) messages, int scale_start",
    layout=lambda x, messages, start: [*matrix(x), *_fields(messages, start, x, (len(x),))],
    reference=_encode_reference,
)


def _sum_layout(messages: Tensor, scale_start: int, multiplier: float, out: Tensor) -> list[Field]:
    count = len(messages)
    return [*_fields(messages, scale_start, out, (count, len(out))), *matrix(out), count, multiplier]


def _sum_reference(messages: Tensor, scale_start: int, multiplier: float, out: Tensor) -> None:
    for addends, row in zip(messages.unbind(1), out, strict=True):
        decoding.decode_sum.reference(*_parts(addends, scale_start, len(row)), multiplier, row)


# Sums [count, rows, bytes] over its first dimension, in order and in FP32, into [rows, values].
sum_messages = Kernel(
    "sum_messages",
    "Tensor messages, int scale_start, float multiplier, Tensor(a!) out",
    function="decode_sum",
    layout=_sum_layout,
    reference=_sum_reference,
)
