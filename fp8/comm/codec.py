"""What a message holds. A message is one uint8 buffer, and k messages of one size are [k, bytes].

An FP8 message is its payload and then its FP32 scales, each padded to 16 bytes. A corrected one has its
corrections after the scales. Both sides know the shape, so nothing else is sent.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp8.formats import E4M3, Format
from fp8.kernels.messages import correction_bytes, encode_messages, sum_messages
from fp8.kernels.operand import scale_shape
from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import Block

VALUES_PER_SCALE = 128


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Envelope:
    """Where a [rows, cols] `ScaledTensor` lies in a message."""

    def __init__(self, rows: int, cols: int, format: Format, block: Block, corrected: bool = False) -> None:
        self.shape = (rows, cols)
        self.format = format
        self.block = block
        self.scale_shape = scale_shape(self.shape, block)
        self.scale_start = round_up(rows * cols, 16)
        self._scale_stop = self.scale_start + 4 * torch.Size(self.scale_shape).numel()
        self.correction_start = self._scale_stop if corrected else 0
        self._stop = self._scale_stop + (correction_bytes(rows * cols) if corrected else 0)
        self.nbytes = round_up(self._stop, 16)

    def new(self, device: torch.device, *count: int) -> Tensor:
        messages = torch.empty(*count, self.nbytes, dtype=torch.uint8, device=device)
        for start, stop in (
            (self.shape[0] * self.shape[1], self.scale_start),
            (self._stop, self.nbytes),
        ):
            if start < stop:  # never send whatever the allocator left there
                messages[..., start:stop] = 0
        return messages

    def data(self, messages: Tensor) -> Tensor:
        """[..., rows * cols]"""
        return messages[..., : self.shape[0] * self.shape[1]].view(self.format.dtype)

    def scales(self, messages: Tensor) -> Tensor:
        """[..., number of scales]"""
        return messages[..., self.scale_start : self._scale_stop].view(torch.float32)


class FP8Codec:
    """E4M3 with one scale per 128 consecutive values.

    If `corrected`, the four of them that rounding changes most arrive with about BF16's precision, for 8 more bytes.
    """

    def __init__(self, corrected: bool = False) -> None:
        self.corrected = corrected
        self.probe: Callable[[Tensor, ScaledTensor], None] | None = None

    def encode(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        """[k, n] values to k messages. `dtype` is what a link without FP8 would carry."""
        envelope = _envelope(chunks.shape[1], self.corrected)
        messages = envelope.new(chunks.device, chunks.shape[0])
        encode_messages(chunks, messages, envelope.scale_start, envelope.correction_start)
        if self.probe is not None and len(chunks):
            data, scales = envelope.data(messages).contiguous(), envelope.scales(messages).contiguous()
            self.probe(chunks, ScaledTensor(data, scales, envelope.block))
        return messages

    def inbox(self, out: Tensor) -> Tensor:
        """Room for the k messages that `decode` will turn into `out`, [k, n]."""
        return out.new_empty(out.shape[0], _envelope(out.shape[1], self.corrected).nbytes, dtype=torch.uint8)

    def decode(self, messages: Tensor, out: Tensor) -> None:
        if out.numel():
            envelope = _envelope(out.shape[1], self.corrected)
            sum_messages(messages[None], envelope.scale_start, 1.0, out, envelope.correction_start)

    def sum(
        self, messages: Tensor, count: int, sent: torch.dtype, multiplier: float, dtype: torch.dtype
    ) -> Tensor:
        """Sums [k, ..., bytes] messages of `count` values over k, in FP32 and in order, to [..., count]."""
        out = messages.new_empty(*messages.shape[1:-1], count, dtype=dtype)
        stacked = messages.view(messages.shape[0], -1, messages.shape[-1])
        envelope = _envelope(count, self.corrected)
        sum_messages(
            stacked, envelope.scale_start, float(multiplier), out.view(-1, count), envelope.correction_start
        )
        return out


@functools.lru_cache(maxsize=1024)
def _envelope(count: int, corrected: bool) -> Envelope:
    return Envelope(1, count, E4M3, (1, VALUES_PER_SCALE), corrected=corrected)


class PlainCodec:
    """The values' own bytes, with no copy."""

    def encode(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        return chunks.to(dtype).view(torch.uint8)

    def inbox(self, out: Tensor) -> Tensor:
        return out.view(torch.uint8)

    def decode(self, messages: Tensor, out: Tensor) -> None:
        """The inbox was `out` itself."""

    def sum(
        self, messages: Tensor, count: int, sent: torch.dtype, multiplier: float, dtype: torch.dtype
    ) -> Tensor:
        if len(messages) > 2 and not messages.is_cpu:  # one launch; a CPU would first widen them all
            wide = torch.promote_types(sent, torch.float32)
            return messages.view(sent).sum(0, dtype=wide).mul_(multiplier).to(dtype)
        first, *others = messages.view(sent)
        # torch also rounds this sum once.
        if len(others) == 1 and dtype == sent != torch.float16 and multiplier in (1, 0.5):
            return first + others[0] if multiplier == 1 else torch.add(first, others[0]).mul_(0.5)
        total = first.to(torch.promote_types(sent, torch.float32), copy=True)
        for values in others:
            total += values
        return (total if multiplier == 1 else total.mul_(multiplier)).to(dtype)
