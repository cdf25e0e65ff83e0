"""Keeps BF16 gradients over more micro-batches than a BF16 sum can take.

Before a bucket's sums would grow too long, they are reduced to the ranks that own their rows, and start from zero.
Each rank adds up only its own part of those reductions. That costs traffic, and saves an FP32 copy of every gradient.
"""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron.trainer.config.run_config import MOST_ACCUMULATIONS
from megatron.trainer.state.buckets import Bucket
from megatron.trainer.state.parameter_state import ParameterState


class LongSum:
    """Of one bucket. `part` is this rank's, summed over the ranks."""

    def __init__(self, bucket: Bucket, dtype: torch.dtype, device: torch.device) -> None:
        self.part = torch.zeros(bucket.length, dtype=dtype, device=device)
        self._bucket = bucket
        self._additions: Counter[ParameterState] = Counter()
        self._is_empty = True

    def begin_step(self) -> None:
        self._additions.clear()
        self._is_empty = True

    def count(self, state: ParameterState, uses: int) -> bool:
        """Counts a gradient that is about to be added, and says whether the bucket must be drained first.

        A weight with several `uses` gets so many in each backward pass.
        """
        is_full = (
            state.dtypes.grad == torch.bfloat16
            and self._additions[state] >= uses * MOST_ACCUMULATIONS["bf16"]
        )
        if is_full:
            self._additions.clear()
        self._additions[state] += 1
        return is_full

    def take_gradients(self) -> Tensor:
        """The bucket's staged gradients. Its rows of the sums are zero afterwards."""
        # Those without a contribution still hold the last step's.
        _zero(self._rows(state for state in self._bucket.states if not state.contributions))
        staged = self._bucket.staged_gradients()
        _zero(self._rows(self._bucket.states))
        return staged

    def add(self, reduced: Tensor) -> None:
        if self._is_empty:
            self.part.copy_(reduced)
        else:
            self.part.add_(reduced)
        self._is_empty = False

    def completed(self, last: Tensor, multiplier: float) -> Tensor:
        """`last` is the step's last reduction, which has been multiplied already. The result replaces it."""
        return last if self._is_empty else last.add_(self.part, alpha=multiplier)

    def _rows(self, states: Iterable[ParameterState]) -> list[Tensor]:
        chosen = set(states)
        pieces = (piece for part in self._bucket.pieces for piece in part if piece.state in chosen)
        return [piece.state.read_flat_grad(piece.rows) for piece in pieces]


def _zero(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)
