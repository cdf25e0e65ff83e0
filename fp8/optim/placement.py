"""Where one rank's parameter lies in the whole model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Span(NamedTuple):
    """A rank's rows [start, stop), which in the whole tensor follow each other from `row` on."""

    start: int
    stop: int
    row: int


@dataclass(frozen=True)
class Placement:
    """A 1-D or 2-D tensor of `shape`, cut in `parts` along `split_dim`, of which this rank holds `part`.

    With `stride` 2 the tensor is two stacked halves, each cut on its own (SwiGLU's gate and up projections).
    A `duplicate` is the second copy of a tied weight, and has the first one's name. The whole may also be a `stack`
    of such tensors, one below the other, as a layer's experts are. The rank has its part of those in `stack_range`.
    """

    name: str
    shape: tuple[int, ...]
    split_dim: int | None = None
    parts: int = 1
    part: int = 0
    stride: int = 1
    duplicate: bool = False
    stack: int = 1
    stack_range: range = range(1)

    @property
    def local_shape(self) -> tuple[int, ...]:
        rows, *others = (
            size // self.parts if dim == self.split_dim else size for dim, size in enumerate(self.shape)
        )
        return rows // self.stack * len(self.stack_range), *others

    @property
    def col_offset(self) -> int:
        return self.shape[1] // self.parts * self.part if self.split_dim == 1 else 0

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Cuts local rows [start, stop) into runs that are consecutive in the whole."""
        if start >= stop:
            return
        above = self.shape[0] // self.stack * self.stack_range.start
        if self.split_dim != 0 or self.parts == 1:
            yield Span(start, stop, above + start)
            return
        run = self.shape[0] // (self.stack * self.stride * self.parts)
        for index in range(start // run, -(-stop // run)):
            first = max(start, index * run)
            row = above + (index * self.parts + self.part) * run + first % run
            yield Span(first, min(stop, (index + 1) * run), row)


@dataclass(frozen=True)
class WeightBlock:
    """A view of one block, at `offset`, of the whole tensor `name` of `shape`."""

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    master: Tensor


@dataclass(frozen=True)
class StateBlock(WeightBlock):
    """Of all the ranks that hold a trained block, it is `primary` on exactly one."""

    primary: bool
