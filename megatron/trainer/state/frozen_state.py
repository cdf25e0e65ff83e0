"""A parameter that is not trained: its weight alone, with no master, gradient or moments."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8.cast import finite_amax, quantize, scale_for
from fp8.comm import Link
from fp8.formats import E4M3
from fp8.optim.placement import Placement, WeightBlock
from fp8.scaled_tensor import ScaledTensor
from megatron.trainer.model.parameters import Parameter
from megatron.trainer.state.dtypes import StateDtypes
from megatron.trainer.state.held_weight import HeldWeight, parts_of
from megatron.trainer.state.placements import runs_of


class FrozenState(HeldWeight):
    """If the weight is not held whole, the members of `shard_group` each keep an equal share of its rows."""

    def __init__(
        self,
        entry: Parameter,
        placement: Placement,
        dtypes: StateDtypes,
        *,
        shard_group: Link,
        dtype: torch.dtype,
        device: torch.device,
        outlier_channels: Tensor | None = None,
    ) -> None:
        super().__init__(entry, placement, dtypes, dtype, device, outlier_channels)
        self._shard_group = shard_group
        self._rows = range(len(self.param))
        if self.weight is None:
            share = dtypes.share(len(self.param), shard_group.size)
            self._rows = self._rows[shard_group.rank * share :][:share]
            self._kept = self._new_weight(share, device)
        else:
            self._kept = self.weight

    @torch.no_grad()
    def fill(self, write: Callable[[list[WeightBlock]], None]) -> None:
        """`write` gives the blocks their values, and raises on all ranks or on none. Only the result is kept."""
        kept = self._kept
        count = len(self._rows)
        if isinstance(kept, Tensor):
            write([run.block(kept) for run in runs_of(self.entry, self.placement, self._rows)])
        else:
            values = torch.zeros(count, self.param.shape[1], device=kept.device)
            write([run.block(values) for run in runs_of(self.entry, self.placement, self._rows)])
            scale = self._shared_scale(values) if kept.block is None else None
            quantize(values, E4M3, kept.block, scale=scale, out=kept.rows(0, count), outliers=self.outliers)
        self.param.drop_casts()

    def own_weight(self, ranks: int) -> Tensor | ScaledTensor:
        return self._kept

    def tensors(self) -> Iterator[Tensor]:
        return parts_of(self._kept)

    def _shared_scale(self, values: Tensor) -> Tensor:
        amax = finite_amax(values)
        if self.weight is None:
            self._shard_group.raise_to_largest(amax)
        return scale_for(amax, E4M3)
