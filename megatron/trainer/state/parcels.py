"""The pieces of one round of Muon's update as they travel: one buffer for each direction, cut into chunks."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fp8.comm import Link
from fp8.comm.pending import Steps
from megatron.trainer.state.homes import CHUNK, Homes, Piece, WholeMatrix

Pieces = list[tuple[Piece, Tensor]]  # each with its values
PiecesOf = Callable[[WholeMatrix, int], list[Piece]]  # of a matrix, for a member


class Parcel:
    """Pieces for or from each member in turn. Each starts a chunk, so no scale of a message spans two."""

    def __init__(self, by_member: Iterable[Sequence[Piece]]) -> None:
        self.pieces: list[Piece] = []
        self.counts: list[int] = []  # of each member's chunks
        for pieces in by_member:
            self.pieces += pieces
            self.counts.append(sum(piece.chunks for piece in pieces))
        self._sizes = [piece.chunks for piece in self.pieces]

    def packed(self, values: Callable[[Piece], Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        """[chunks, CHUNK], with zeros between the pieces."""
        buffer = torch.zeros(sum(self.counts), CHUNK, dtype=dtype, device=device)
        if self.pieces:
            torch._foreach_copy_(self.views(buffer), list(map(values, self.pieces)))
        return buffer

    def views(self, buffer: Tensor) -> list[Tensor]:
        return [
            chunks.view(-1)[: len(piece.rows) * piece.width].view(len(piece.rows), piece.width)
            for piece, chunks in zip(self.pieces, buffer.split(self._sizes), strict=True)
        ]

    def chosen(self, messages: Tensor, other: "Parcel") -> Tensor:
        """Of this parcel's chunks, those of the other's pieces. That may have each several times."""
        if other.pieces == self.pieces:
            return messages
        starts = dict(zip(self.pieces, accumulate(self._sizes, initial=0), strict=False))
        return torch.cat([messages[starts[piece] : starts[piece] + piece.chunks] for piece in other.pieces])


class Route(NamedTuple):
    sent: Parcel
    received: Parcel

    def deliver(self, link: Link, messages: Tensor, dtype: torch.dtype) -> Steps[Pieces]:
        """Trades encoded chunks with all members, this one too, so that all copies of a piece get the same bits."""
        inbox = yield from link.all_to_all_rows(messages, self.sent.counts, self.received.counts).steps()
        if link.fp8:
            values = inbox.new_empty(len(inbox), CHUNK, dtype=dtype)
            link.codec.decode(inbox, values)
        else:
            values = inbox.view(dtype)
        return list(zip(self.received.pieces, self.received.views(values), strict=True))


class Round:
    """One member's part in a round. A matrix that no other member holds stays out of the parcels."""

    def __init__(self, homes: Homes, by_home: Sequence[Sequence[WholeMatrix]], member: int) -> None:
        self.matrices = by_home[member]
        shared = [[matrix for matrix in matrices if len(matrix.members) > 1] for matrices in by_home]
        self.has_transfers = any(shared)
        unshared = (matrix for matrix in self.matrices if len(matrix.members) == 1)
        self.local = [piece for matrix in unshared for piece in homes.pieces(matrix, member)]

        size = len(homes.members) // homes.instances

        def instance(distance: int) -> range:
            """The members of the one that is so far beyond this member's."""
            first = (member // size + distance) % homes.instances * size
            return range(first, first + size)

        def parcel(pieces_of: PiecesOf, peers: range, *, as_home: bool) -> Parcel:
            by_member: list[list[Piece]] = [[] for _ in homes.members]
            for peer in peers:
                home, owner = (member, peer) if as_home else (peer, member)
                for matrix in shared[home]:
                    by_member[peer] += pieces_of(matrix, owner)
            return Parcel(by_member)

        own = instance(0)
        self.gradients = Route(
            sent=parcel(homes.given_pieces, own, as_home=False),
            received=parcel(homes.given_pieces, own, as_home=True),
        )
        # To one instance after the other, so that the same messages serve for all.
        self.updates = [
            Route(
                sent=parcel(homes.pieces, instance(distance), as_home=True),
                received=parcel(homes.pieces, instance(-distance), as_home=False),
            )
            for distance in range(homes.instances)
        ]
