"""The factors between an adapter's two matrices, which a layer computes with and a merge multiplies out."""

import torch
from torch import Tensor

from megatron.trainer.model.parameters import Parameter
from megatron.trainer.tuning.table import Tuning


def adapter_scales(tuning: Tuning, linear: Parameter) -> Tensor:
    """`Adapter.scales` for the whole linear, or for one of its experts, on the CPU."""
    row_parts = torch.tensor(tuning.part_of_each_row(linear), device="cpu")
    adapted = torch.tensor(tuning.adapted_parts(linear), device="cpu")
    return (row_parts[:, None] == adapted).float() * tuning.config.lora_scale
