"""Test values whose sums every rank can work out alone, and that no link may round.

Each value is a small whole number times a power of two that changes every 128 values. At most two members have
something other than zero at one place, so every partial sum, in any order, is exact in E4M3. The right answer
thus owes nothing to the casts under test, and one wrong bit of a value or of a scale shows.
"""

import torch
from torch import Tensor


class Pattern:
    """`count` values for each of `members`. Patterns of different `seed`s differ, so a stale buffer shows too."""

    def __init__(self, count: int, members: int, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        index = torch.arange(count, device=device)
        power = (1 << _scramble(index // 128, seed) % 8).to(dtype) / 1024
        self._terms = []
        for term in (1, 2):
            bits = _scramble(index, 3 * seed + term)
            self._terms.append((bits // 15 % members, (bits % 15 - 7).to(dtype) * power))

    def of(self, member: int) -> Tensor:
        first, second = (values * (owner == member) for owner, values in self._terms)
        return first + second

    def total(self) -> Tensor:
        (_, first), (_, second) = self._terms
        return first + second


def _scramble(index: Tensor, seed: int) -> Tensor:
    # Integers give the same result on every device, which torch's random generators do not.
    bits = (index + 7919 * seed) & 0x7FFFFFFF
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        bits = bits * multiplier & 0x7FFFFFFF
        bits ^= bits >> 14
    return bits
