"""What a message holds. A message is one uint8 buffer, and k messages of one size are [k, bytes].

An FP8 message is its payload and then its FP32 scales, each padded to 16 bytes. Both sides know the shape, so
nothing else is sent.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8.cast import decode_sum, quantize
from fp8.formats import E4M3, Format
from fp8.recipes import Block
from fp8.scaled_tensor import ScaledTensor

VALUES_PER_SCALE = 128


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Envelope:
    """Where a [rows, cols] `ScaledTensor` lies in a message."""

    def __init__(self, rows: int, cols: int, format: Format, block: Block) -> None:
        self.shape, self.format, self.block = (rows, cols), format, block
        self.scale_shape: tuple[int, ...] = ()
        if block is not None:
            self.scale_shape = (-(-rows // block[0]), 1 if block[1] == -1 else -(-cols // block[1]))
        self._scale_start = round_up(rows * cols, 16)
        self._scale_stop = self._scale_start + 4 * torch.Size(self.scale_shape).numel()
        self.nbytes = round_up(self._scale_stop, 16)

    def new(self, device: torch.device, *count: int) -> Tensor:
        messages = torch.empty(*count, self.nbytes, dtype=torch.uint8, device=device)
        for start, stop in (
            (self.shape[0] * self.shape[1], self._scale_start),
            (self._scale_stop, self.nbytes),
        ):
            if start < stop:  # never send whatever the allocator left there
                messages[..., start:stop] = 0
        return messages

    def data(self, messages: Tensor) -> Tensor:
        """[..., rows * cols]"""
        return messages[..., : self.shape[0] * self.shape[1]].view(self.format.dtype)

    def scales(self, messages: Tensor) -> Tensor:
        """[..., number of scales]"""
        return messages[..., self._scale_start : self._scale_stop].view(torch.float32)

    def open(self, message: Tensor) -> ScaledTensor:
        """A view of one message."""
        return ScaledTensor(
            self.data(message).view(self.shape), self.scales(message).view(self.scale_shape), self.block
        )

    def join(self, messages: Tensor) -> ScaledTensor:
        """The [k * rows, cols] tensor whose shards arrived in k messages. A block must be one row or None."""
        count, (rows, cols) = len(messages), self.shape
        if self.block is not None:
            data = self.data(messages).view(torch.uint8).contiguous().view(self.format.dtype)
            scales = self.scales(messages).contiguous()
            return ScaledTensor(data.view(count * rows, cols), scales.view(count * rows, -1), self.block)
        # Each shard came with its own scale, and a GEMM takes one: the largest holds them all.
        data = torch.empty(count, rows, cols, dtype=self.format.dtype, device=messages.device)
        largest = self.scales(messages).amax()
        scale = torch.empty_like(largest)
        for shard, message in zip(data, messages, strict=True):
            quantize(self.open(message), self.format, scale=largest, out=ScaledTensor(shard, scale, None))
        return ScaledTensor(data.view(count * rows, cols), scale, None)


class FP8Codec:
    """E4M3 with one scale per 128 consecutive values."""

    def __init__(self) -> None:
        self.probe: Callable[[Tensor, ScaledTensor], None] | None = None

    def encode(self, chunks: Tensor, dtype: torch.dtype) -> Tensor:
        """[k, n] values to k messages. `dtype` is what a link without FP8 would carry."""
        envelope = self._envelope(chunks.shape[1])
        messages = envelope.new(chunks.device, len(chunks))
        for chunk, message in zip(chunks, messages, strict=True):
            values = chunk.view(envelope.shape)
            cast = quantize(values, E4M3, envelope.block, out=envelope.open(message))
            if self.probe is not None:
                self.probe(values, cast)
        return messages

    def inbox(self, out: Tensor) -> Tensor:
        """Room for the k messages that `decode` will turn into `out`, [k, n]."""
        return torch.empty(
            len(out), self._envelope(out.shape[1]).nbytes, dtype=torch.uint8, device=out.device
        )

    def decode(self, messages: Tensor, out: Tensor) -> None:
        envelope = self._envelope(out.shape[1])
        for message, values in zip(messages, out, strict=True):
            envelope.open(message).dequantize(out.dtype, out=values.view(envelope.shape))

    def sum(
        self, messages: Tensor, count: int, sent: torch.dtype, multiplier: float, dtype: torch.dtype
    ) -> Tensor:
        """Sums k messages of `count` values in FP32, in order."""
        envelope = self._envelope(count)
        return decode_sum(
            envelope.data(messages), envelope.scales(messages), multiplier=multiplier, dtype=dtype
        )

    @staticmethod
    def _envelope(count: int) -> Envelope:
        return Envelope(1, count, E4M3, (1, VALUES_PER_SCALE))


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
        first, *others = messages.view(sent)
        total = first.to(torch.promote_types(sent, torch.float32), copy=True)
        for values in others:
            total += values
        return (total if multiplier == 1 else total.mul_(multiplier)).to(dtype)
