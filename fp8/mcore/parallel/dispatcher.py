"""Takes each token to its experts, and brings their results back. No token is dropped.

Megatron's dispatcher sends 16-bit tokens, and waits for the GPU several times.

Under expert TP, each part of an expert counts as an expert of its own: it gets the token, and the sum that combines
the experts also adds up the parts. So there is one all-to-all each way, over EP x expert TP.
"""

import numpy as np
import torch
from torch import Tensor

from fp8.comm import Link, Pending
from fp8.comm.codec import VALUES_PER_SCALE, round_up
from fp8.comm.pending import Steps
from fp8.formats import E4M3
from fp8.kernels.experts import pick_rows
from fp8.kernels.operand import SEGMENT, block_count
from fp8.scaled_tensor import ScaledTensor

MESSAGE_BLOCK = (1, VALUES_PER_SCALE)


def message_bytes(cols: int) -> int:
    """A token in FP8: its E4M3 codes, and then an FP32 scale for each 128 of them."""
    return round_up(cols, 4) + 4 * block_count(cols, VALUES_PER_SCALE)


class Routes:
    """The way of one micro-batch. Making it waits for the device once, since an all-to-all's sizes are the host's.

    `chosen` is [tokens, k] numbers of experts, and `counts` says how often each occurs. At the experts, the tokens lie
    expert by expert, each padded with zeros to a multiple of `unit` rows. `ends` says where each expert's rows end.
    """

    def __init__(
        self, chosen: Tensor, counts: Tensor, dispatch: Link, combine: Link, parts: int, unit: int
    ) -> None:
        self._dispatch = dispatch
        self._combine = combine
        ranks = dispatch.size
        local = counts.shape[0] * parts // ranks
        if parts > 1:
            first = chosen + chosen // local * (local * (parts - 1))
            offsets = torch.arange(0, parts * local, local, device=chosen.device)
            chosen = (first[..., None] + offsets).flatten(1)
            counts = counts.view(-1, 1, local).repeat(1, parts, 1)
        self.copies = chosen.shape[1]  # of each token
        # A pair is one copy of one token. Pairs are sent in the order of their experts.
        self._pairs = chosen.flatten().argsort(stable=True)
        outgoing = counts.view(ranks, local)
        incoming = dispatch.all_to_all_rows(outgoing, [1] * ranks, [1] * ranks).wait()
        sent, received = self._on_host(torch.stack([outgoing, incoming]))
        self._sent = sent.sum(1).tolist()
        self._received = received.sum(1).tolist()

        sizes = np.maximum(round_up(received.sum(0), unit), unit)
        sizes[-1] += -sizes.sum() % SEGMENT  # casts are fastest on whole tiles
        ends = sizes.cumsum()
        runs = received.ravel()
        shifts = (ends - sizes + received.cumsum(0)).ravel() - runs.cumsum()
        table = torch.from_numpy(np.concatenate([shifts, runs, ends])).to(chosen.device, non_blocking=True)
        self.ends = ends.tolist()
        self.device_ends = table[-local:].int()
        arriving = int(runs.sum())
        arrivals = torch.arange(arriving, device=chosen.device)
        # For each row that arrives, its place; for each place, the row; and for each pair, the row that it is sent as.
        self._places = arrivals + torch.repeat_interleave(*table[:-local].chunk(2), output_size=arriving)
        self._arrivals = _inverse(self._places, arrivals, self.ends[-1])
        numbers = torch.arange(chosen.numel(), device=chosen.device)
        self._rows = _inverse(self._pairs, numbers, chosen.numel())
        self._tokens = self._pairs // self.copies
        if ranks == 1:  # nothing is sent, so the two permutations of each way become one
            self._pairs = _inverse(self._places, self._pairs, self.ends[-1])
            self._tokens = _inverse(self._places, self._tokens, self.ends[-1])
            self._rows = self._places[self._rows]

    def send(self, x: Tensor) -> Pending[Tensor]:
        """[tokens, n] to [places, n]."""
        return Pending(self._move(x, self._tokens, outward=True, in_fp8=self._dispatch.fp8))

    @property
    def rounds_tokens(self) -> bool:
        return self._dispatch.fp8 and self._dispatch.size > 1

    def send_exact(self, x: Tensor) -> Pending[Tensor]:
        """As `send`, but never rounded."""
        return Pending(self._move(x, self._tokens, outward=True, in_fp8=False))

    def send_operand(self, x: Tensor) -> Pending[Tensor] | Pending[ScaledTensor]:
        """As `send`, but what travels in FP8 stays so, in blocks of 1 x 128."""
        if self.rounds_tokens:
            return Pending(self._move_operand(x))
        return self.send(x)

    def bring_back(self, y: Tensor) -> Pending[Tensor]:
        """[places, n] to [tokens, n], where a token's copies are summed."""
        sums = self._rows.view(-1, self.copies)
        return Pending(self._move(y, sums, outward=False, in_fp8=self._combine.fp8))

    def send_weights(self, weights: Tensor) -> Pending[Tensor]:
        """[pairs, 1] to [places, 1], never rounded."""
        return Pending(self._move(weights, self._pairs, outward=True, in_fp8=False))

    def bring_weights_back(self, weights: Tensor) -> Pending[Tensor]:
        return Pending(self._move(weights, self._rows, outward=False, in_fp8=False))

    def _on_host(self, counts: Tensor) -> np.ndarray:
        return counts.cpu().numpy()

    def _move(self, x: Tensor, picks: Tensor, *, outward: bool, in_fp8: bool) -> Steps[Tensor]:
        """`picks` belong to the tokens' side of the way."""
        link = self._dispatch if outward else self._combine
        cols = x.shape[1]
        values = x
        scales = None
        if link.size > 1:
            leaving, picks = (picks, self._arrivals) if outward else (self._places, picks)
            sent, received = (self._sent, self._received) if outward else (self._received, self._sent)
            values = _pack(x, leaving, link if in_fp8 else None)
            values = yield from link.all_to_all_rows(values, sent, received).steps()
            if in_fp8:
                values, scales = _opened(values, cols)
        picks = picks if picks.dim() == 2 else picks.unsqueeze(1)
        out = x.new_empty(picks.shape[0], cols)
        pick_rows(picks, values, scales, out, None)
        return out

    def _move_operand(self, x: Tensor) -> Steps[ScaledTensor]:
        link = self._dispatch
        cols = x.shape[1]
        messages = _pack(x, self._tokens, link)
        messages = yield from link.all_to_all_rows(messages, self._sent, self._received).steps()
        codes, scales = _opened(messages, cols)
        operand = ScaledTensor.empty((self.ends[-1], cols), E4M3, MESSAGE_BLOCK, x.device)
        pick_rows(self._arrivals.unsqueeze(1), codes, scales, operand.data, operand.scale)
        return operand


def _inverse(places: Tensor, values: Tensor, size: int) -> Tensor:
    return places.new_full((size,), -1).scatter_(0, places, values)


def _pack(x: Tensor, rows: Tensor, fp8_link: Link | None) -> Tensor:
    count = rows.shape[0]
    cols = x.shape[1]
    picks = rows.unsqueeze(1)
    if fp8_link is None:
        messages = x.new_empty(count, cols)
        pick_rows(picks, x, None, messages, None)
        return messages
    allocate = x.new_zeros if cols % 4 else x.new_empty  # no kernel writes the padding behind the codes
    messages = allocate(count, message_bytes(cols), dtype=torch.uint8)
    codes, scales = _opened(messages, cols)
    pick_rows(picks, x, None, codes, scales)
    if (probe := getattr(fp8_link.codec, "probe", None)) is not None and count:
        probe(x[rows], ScaledTensor(codes, scales, MESSAGE_BLOCK))
    return messages


def _opened(messages: Tensor, cols: int) -> tuple[Tensor, Tensor]:
    codes, _, scales = messages.split_with_sizes([cols, -cols % 4, messages.shape[1] - round_up(cols, 4)], 1)
    return codes.view(E4M3.dtype), scales.view(torch.float32)
