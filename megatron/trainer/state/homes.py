"""For a rule that needs whole matrices: which rank is each matrix's home, and which ranks own its pieces.

A home keeps the matrix's moments, gathers its gradient, and deals out its update. The ranks are the *members* of one
pipeline stage, numbered as Megatron Core orders them: TP varies fastest. Nothing here needs a process group.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8.polynomials import step_flops
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.parameters import Parameter, as_stored
from megatron.trainer.model.update_rules import Split, splits_of
from megatron.trainer.state.placements import placement_of, runs_of

# The values in a row of a message. In FP8 its four scales fill the 16 bytes that they are padded to.
CHUNK = 512
# What a home takes in a round, unless one matrix has more. That bounds the scratch memory.
_ROUND_VALUES = 1 << 26


@dataclass(frozen=True, eq=False)
class WholeMatrix:
    """A weight, or one expert's."""

    held: Parameter  # with all of a layer's experts
    stored: Parameter
    splits: tuple[Split, ...]
    flops: int
    members: Sequence[int]  # all that may own a piece of it

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape)


class Piece(NamedTuple):
    """Some of a member's own `rows`, which lie at `top` and `left` in the matrix."""

    matrix: WholeMatrix
    rows: range
    top: int
    left: int
    width: int

    @property
    def region(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + len(self.rows)), slice(self.left, self.left + self.width)

    @property
    def chunks(self) -> int:
        return -(-len(self.rows) * self.width // CHUNK)


class Seat(NamedTuple):
    """A member's place among the ranks that hold a parameter."""

    tensor: int
    expert: int  # within EP x expert TP
    shard: int
    copy: tuple[int, int]  # equal for the members that together own the matrix just once


class Homes:
    """`cuts` has each parameter with the rows that each rank of its shard group owns."""

    def __init__(self, cuts: Mapping[Parameter, Sequence[range]], config: RunConfig) -> None:
        self._cuts = cuts
        self._config = config
        self.members = range(config.shards * config.parallel.tensor_model_parallel_size)
        self.instances = config.parallel.num_distributed_optimizer_instances  # equal runs of the members
        self.flops = [0] * len(self.members)  # of each
        self.home: dict[WholeMatrix, int] = {}
        self._pieces: dict[tuple[str, int], dict[str, list[Piece]]] = {}
        matrices = [self._matrix(held, stored) for held in cuts for stored in as_stored([held])]
        self._by_name = {matrix.stored.name: matrix for matrix in matrices}
        # Among equals, the next is far from the last ones, so that the homes share few hosts' links.
        turns = [f"{member:032b}"[::-1] for member in self.members]
        # The costliest first, each to the member that has least so far. Alike matrices follow each other.
        for matrix in sorted(
            matrices, key=lambda matrix: (-matrix.flops, matrix.stored.shape, matrix.splits)
        ):
            member = min(matrix.members, key=lambda member: (self.flops[member], turns[member]))
            self.home[matrix] = member
            self.flops[member] += matrix.flops

    @functools.cached_property
    def rounds(self) -> list[list[list[WholeMatrix]]]:
        """For each round, each member's matrices. Members wait for each other, so a round's work is bounded too."""
        if not self.home:
            return []
        largest = max(matrix.size for matrix in self.home)
        room = round_values(largest, self._config)
        most_flops = max(matrix.flops for matrix in self.home) * room // largest
        queues: list[list[list[WholeMatrix]]] = [[[]] for _ in self.members]
        for matrix, member in self.home.items():
            together = [*queues[member][-1], matrix]
            if (
                sum(each.size for each in together) > room
                or sum(each.flops for each in together) > most_flops
            ):
                queues[member].append([])
            queues[member][-1].append(matrix)
        count = max(map(len, queues))
        return [[queue[number] if number < len(queue) else [] for queue in queues] for number in range(count)]

    def seat(self, entry: Parameter, member: int) -> Seat:
        parallel = self._config.parallel
        tensor = member % parallel.tensor_model_parallel_size
        expert = member % parallel.expert_ranks
        if entry.experts:
            part = expert % parallel.expert_parts
            data = member // parallel.expert_ranks
        else:
            part = tensor
            data = member // parallel.tensor_model_parallel_size
        instance, shard = divmod(data, self._config.owners(bool(entry.experts)))
        return Seat(tensor, expert, shard, copy=(instance, part if entry.tp_axis is None else 0))

    def pieces(self, matrix: WholeMatrix, member: int) -> list[Piece]:
        """Those that the member owns, and so must be sent the update of."""
        key = matrix.held.name, member
        if key not in self._pieces:
            self._pieces[key] = self._cut_up(matrix.held, member)
        return self._pieces[key].get(matrix.stored.name, [])

    def given_pieces(self, matrix: WholeMatrix, member: int) -> list[Piece]:
        """Those whose gradient the member sends. Of several copies, that is the one which the home belongs to."""
        is_source = self.seat(matrix.held, member).copy == self.seat(matrix.held, self.home[matrix]).copy
        return self.pieces(matrix, member) if is_source else []

    def _cut_up(self, held: Parameter, member: int) -> dict[str, list[Piece]]:
        seat = self.seat(held, member)
        placement = placement_of(held, self._config, seat.tensor, seat.expert)
        owns = self._cuts[held][seat.shard]
        pieces: dict[str, list[Piece]] = {}
        for stored, (top, left), rows in runs_of(held, placement, owns):
            piece = Piece(self._by_name[stored.name], owns[rows], top, left, width=placement.local_shape[1])
            pieces.setdefault(stored.name, []).append(piece)
        return pieces

    def _matrix(self, held: Parameter, stored: Parameter) -> WholeMatrix:
        members: Sequence[int] = self.members
        if stored.expert is not None:
            parallel = self._config.parallel
            group = stored.expert * parallel.expert_model_parallel_size // held.experts
            firsts = self.members[group * parallel.expert_parts :: parallel.expert_ranks]
            members = [first + part for first in firsts for part in range(parallel.expert_parts)]
        splits = splits_of(stored, self._config.optimizer)
        return WholeMatrix(held, stored, splits, flops_of(stored, self._config), members)


def round_values(largest: int, config: RunConfig) -> int:
    """The most that a home takes at once, given the size of the largest matrix."""
    return max(largest, min(4 * config.bucket_size, _ROUND_VALUES))


def flops_of(stored: Parameter, config: RunConfig) -> int:
    """Of its orthogonalization."""
    rows, cols = stored.shape
    splits = splits_of(stored, config.optimizer)
    groups = rows // sum(split.rows for split in splits)
    step = sum(groups * split.rows // split.height * step_flops(split.height, cols) for split in splits)
    return config.optimizer.muon_num_ns_steps * step
