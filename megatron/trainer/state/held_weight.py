"""A parameter's weight on one rank, as the layers read it. `ParameterState` trains one, and `FrozenState` does not."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8.formats import E4M3
from fp8.kernels.operand import PACKED, scale_shape
from fp8.matmuls import weight_outliers
from fp8.optim.placement import Placement
from fp8.scaled_tensor import ScaledTensor
from fp8.scaling import Block, widened
from fp8.weights import ManagedParameter
from megatron.trainer.model.parameters import Parameter, Shape
from megatron.trainer.state.dtypes import StateDtypes


class HeldWeight:
    """`dtype` is that of the activations. A weight in FP8 has the columns of its `outlier_channels` too."""

    def __init__(
        self,
        entry: Parameter,
        placement: Placement,
        dtypes: StateDtypes,
        dtype: torch.dtype,
        device: torch.device,
        outlier_channels: Tensor | None = None,
    ) -> None:
        self.entry = entry
        self.placement = placement
        self.dtypes = dtypes
        is_fp8 = dtypes.weight == E4M3.dtype
        self.outliers = weight_outliers(outlier_channels) if is_fp8 else None
        shape = placement.local_shape
        self.weight: Tensor | ScaledTensor | None = None
        if dtypes.whole_weight:
            self.weight = self._new_weight(shape[0], device)
        # Autograd would cast gradients to a float8 parameter's type. It gets one NaN in the weight's shape.
        nan = torch.full((), torch.nan, dtype=dtype if is_fp8 else dtypes.weight, device=device)
        self.param = ManagedParameter(nan.expand(shape), requires_grad=not entry.is_frozen)
        self.param.set_weight(self.weight)

    def own_weight(self, ranks: int) -> Tensor | ScaledTensor:
        """This rank's share of a weight that is not held. Rows beyond those that it owns are padding."""
        raise NotImplementedError

    def tensors(self) -> Iterator[Tensor]:
        """All that it keeps. Some share their memory."""
        raise NotImplementedError

    def _shape_of(self, rows: int) -> Shape:
        """Of so many rows of the weight."""
        others = self.placement.local_shape[1:]
        if self.outliers is None:
            return rows, *others
        return rows, widened(others[0], len(self.outliers.channels), self.dtypes.weight_block)

    def _new_weight(self, rows: int, device: torch.device) -> Tensor | ScaledTensor:
        dtypes = self.dtypes
        return allocate(
            self._shape_of(rows), dtypes.weight, dtypes.weight_block, device, packed=dtypes.packed
        )


def allocate(
    shape: Shape, dtype: torch.dtype, block: Block, device: torch.device, packed: bool = False
) -> Tensor | ScaledTensor:
    data = torch.zeros(shape, dtype=dtype, device=device)
    if dtype != E4M3.dtype:
        return data
    scale = torch.ones(
        scale_shape(shape, block, packed), dtype=PACKED if packed else torch.float32, device=device
    )
    return ScaledTensor(data, scale, block)


def parts_of(*values: Tensor | ScaledTensor | None) -> Iterator[Tensor]:
    for x in values:
        if isinstance(x, ScaledTensor):
            yield x.data
            yield x.scale
        elif x is not None:
            yield x
