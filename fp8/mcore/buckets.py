"""Which rows of which parameter each data-parallel rank owns, and how they are batched into messages."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from fp8.comm.codec import VALUES_PER_SCALE, round_up
from fp8.optim.parameter_state import ParameterState


def split_rows(rows: int, unit: int, load: list[int], cols: int) -> list[range]:
    """Cuts `rows` among the ranks at multiples of `unit`, and adds each rank's elements to `load`.

    Single rows are dealt from rank 0 on, so both copies of a tied embedding are cut alike. Spare rows of tiles
    go to the ranks that have least so far, since there can be fewer of them than ranks.
    """
    each, spare = divmod(-(-rows // unit), len(load))
    order = range(len(load)) if unit == 1 else sorted(range(len(load)), key=load.__getitem__)
    lucky = set(order[:spare])
    edges = [
        min(rows, unit * n) for n in accumulate((each + (r in lucky) for r in range(len(load))), initial=0)
    ]
    shards = [range(start, stop) for start, stop in pairwise(edges)]
    for rank, shard in enumerate(shards):
        load[rank] += len(shard) * cols
    return shards


@dataclass(frozen=True)
class Piece:
    """Rows of one parameter, at `offset` in their owner's part of a bucket."""

    state: ParameterState
    rows: range
    offset: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + len(self.rows) * self.state.param.shape[1])


@dataclass(eq=False)
class Bucket:
    """`pieces[r]` is what rank r owns. A piece starts at a multiple of 128, so no scale spans two parameters."""

    pieces: list[list[Piece]]
    states: list[ParameterState] = field(default_factory=list)

    def end(self, rank: int) -> int:
        return round_up(self.pieces[rank][-1].span.stop, VALUES_PER_SCALE) if self.pieces[rank] else 0

    @property
    def length(self) -> int:
        """Elements in each rank's part, padded to the longest."""
        return max(self.end(rank) for rank in range(len(self.pieces)))


def plan_buckets(
    states: Sequence[ParameterState], shards: Sequence[Sequence[range]], bucket_size: int
) -> list[Bucket]:
    """Batches matrices, in order, into buckets of about `bucket_size` elements. A large one takes several."""
    buckets: list[Bucket] = []
    for state, owned in zip(states, shards, strict=True):
        ranks, cols, unit = len(owned), state.param.shape[1], state.storage.rows_per_scale
        room = bucket_size // ranks
        step = max(room // (cols * unit), 1) * unit
        for first in range(0, max(map(len, owned)), step):
            slices = [rows[first : first + step] for rows in owned]
            if not buckets or _is_full(buckets[-1], state, max(map(len, slices)) * cols, room):
                buckets.append(Bucket([[] for _ in owned]))
            bucket = buckets[-1]
            bucket.states.append(state)
            for rank, rows in enumerate(slices):
                if rows:
                    bucket.pieces[rank].append(Piece(state, rows, bucket.end(rank)))
    return buckets


def _is_full(bucket: Bucket, state: ParameterState, needed: int, room: int) -> bool:
    return bucket.length + needed > room or bucket.states[-1] is state
