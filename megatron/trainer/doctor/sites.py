"""The process groups to examine, each with the messages that training would send on it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from fp8 import mesh
from fp8.comm import Link
from fp8.comm.codec import round_up
from fp8.mcore.parallel.context import key_copies
from megatron.trainer.cluster.ranks import Rank
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.model.parameters import linear_shapes


@dataclass(frozen=True)
class Site:
    """An axis of the mesh, as a link in FP8 and as one in `dtype`.

    `values` counts a whole tensor, before it is scattered. Training `scatters` it there, or else all-reduces it.
    """

    name: str
    fp8: Link
    plain: Link
    values: int
    dtype: torch.dtype
    scatters: bool
    device: torch.device


def find_sites(config: RunConfig, rank: Rank, has_model: bool, values: int | None) -> list[Site]:
    """Those with more than one member. Every rank must call it, and gets sites of the same names.

    With neither a model nor a layout, `tp` is the ranks of each host, and `pp` and `dp` are all ranks.
    """
    links, parallel, precision = rank.links, config.parallel, config.precision
    groups = {axis: links.along(axis) for axis in links.axes}
    if not has_model and parallel.model_ranks == 1:
        groups = dict.fromkeys(groups, links.world) | {"tp": _within_host(links.world) or links.tp_reduce}
    sizes = dict.fromkeys(groups, 1 << (23 if rank.device.type == "cuda" else 18))
    dtypes = dict.fromkeys(groups, torch.bfloat16)
    scatters = dict.fromkeys(groups, True)
    if has_model:
        sizes = _message_sizes(config)
        activations = torch.bfloat16 if precision.bf16 else torch.float32
        gradients = torch.float32 if precision.main_grads_dtype == "fp32" else torch.bfloat16
        dtypes = dict.fromkeys(groups, activations) | {mesh.GRADIENTS: gradients}
        scatters |= {"tp": parallel.sequence_parallel, "dp": parallel.use_distributed_optimizer}
    sites = []
    for name, link in groups.items():
        if link.size > 1:
            group, hosts = link.transport.group, link.transport.hosts
            wide = mesh.LINKS[mesh.AXES[name]].wide_sums
            fp8, plain = (
                Link(group, fp8=is_fp8, name=name, hosts=hosts, wide_sums=wide) for is_fp8 in (True, False)
            )
            count = round_up(values or sizes[name], link.size)
            sites.append(Site(name, fp8, plain, count, dtypes[name], scatters[name], rank.device))
    return sites


def _message_sizes(config: RunConfig) -> dict[str, int]:
    model, parallel = config.model, config.parallel
    tp = parallel.tensor_model_parallel_size
    activation = config.rank_seq_length * config.training.micro_batch_size * model.hidden_size
    heads, groups, cp = (
        model.num_attention_heads // tp,
        model.num_query_groups // tp,
        parallel.context_parallel_size,
    )
    layer = sum(rows * cols for rows, cols in linear_shapes(model, tp))
    return dict.fromkeys(mesh.AXES, activation) | {
        "cp": activation
        // model.hidden_size
        * (heads + 2 * groups * key_copies(groups, cp))
        * model.kv_channels,
        "ep": activation // tp * model.moe_router_topk * parallel.expert_parts,
        "pp": activation // tp if parallel.sequence_parallel else activation,
        mesh.GRADIENTS: min(config.bucket_size, layer * max(parallel.stage_layers(model.num_layers))),
    }


def _within_host(world: Link) -> Link | None:
    """None unless every host has as many ranks."""
    hosts = world.transport.hosts
    members = [[rank for rank, other in enumerate(hosts) if other == host] for host in dict.fromkeys(hosts)]
    if len(set(map(len, members))) > 1:
        return None
    return Link(dist.new_subgroups_by_enumeration(members)[0])
