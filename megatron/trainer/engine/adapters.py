"""Gives the linears of a model on the meta device the adapters that the table of parameters has for them."""

from collections.abc import Sequence

import torch
from torch import nn

from fp8.mcore import Links
from fp8.mcore.blocks.experts import StackedLinear
from fp8.mcore.layers.adapters import Adapter, Cut, Ranks
from fp8.mcore.layers.linear import ParallelLinear
from fp8.target import Target
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.state.model_state import named_modules, stage_parameters
from megatron.trainer.state.placements import placement_of
from megatron.trainer.tuning.scales import adapter_scales
from megatron.trainer.tuning.table import Tuning


def attach_adapters(
    chunks: Sequence[nn.Module], config: RunConfig, links: Links, *, target: Target, device: torch.device
) -> None:
    rank = config.tuning.lora_rank
    if rank is None:
        return
    tuning = Tuning(config.model, config.tuning)
    modules = dict(named_modules(chunks))
    expert_rank = links.ep_dispatch.rank if links.ep_dispatch else 0
    for _, entry in stage_parameters(config, vocab_size=1, stage=links.pp.rank):
        if not tuning.adapted_parts(entry):
            continue
        linear = modules[entry.module]
        assert isinstance(linear, ParallelLinear | StackedLinear)
        place = placement_of(entry, config, links.vocab.rank, expert_rank)
        whole = adapter_scales(tuning, entry)
        spans = place.spans(0, place.local_shape[0])
        stacked_rows = torch.cat([torch.arange(row, row + stop - start) for start, stop, row in spans])
        own_rows = stacked_rows % len(whole)  # within each expert
        ranks = None  # the parts of an expert are summed on their way back
        if isinstance(linear, ParallelLinear) and linear.gather.size > 1:
            cut = Cut.OUTPUTS if linear.split_dim == 0 else Cut.INPUTS
            ranks = Ranks(links.vocab, cut, linear.sequence_parallel)
        scales = whole[own_rows].to(device)
        experts = len(place.stack_range)
        linear.lora = Adapter(linear.weight, scales, rank=rank, target=target, ranks=ranks, experts=experts)
