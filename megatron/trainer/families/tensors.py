"""Which of a family's tensors make up one of ours, and where their rows lie in it."""

from typing import NamedTuple

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.families.family import Family
from megatron.trainer.model.blocks.delta_net import CONV_WEIGHT, IN_PROJ, DeltaNet
from megatron.trainer.model.parameters import Parameter
from megatron.trainer.storage.schema import with_expert


class Rows(NamedTuple):
    """They have each part whole, one below the other. We have each group's share of all parts in turn."""

    parts: list[int]  # such as the queries, keys and values, or the gates and ups
    groups: int = 1
    # The rows of each of their tensors, if those are several but not the parts.
    by_tensor: list[int] | None = None
    gated_head_width: int = 0  # if their first part has each head's queries and then its gates
    take_turns: bool = False  # if theirs has a row of each part in turn

    def order(self) -> list[int] | None:
        """For each of our rows, the one of theirs. None if that is the same one."""
        if self.groups == 1 and not (self.take_turns or self.gated_head_width):
            return None
        import numpy as np  # which takes longer than checking a command line does

        rows = np.arange(sum(self.parts))
        if self.take_turns:
            return rows.reshape(-1, len(self.parts)).T.ravel().tolist()
        parts = [part.reshape(self.groups, -1) for part in np.split(rows, np.cumsum(self.parts[:-1]))]
        if self.gated_head_width:
            by_head = parts[0].reshape(self.groups, -1, 2, self.gated_head_width)
            parts[0] = by_head.swapaxes(1, 2).reshape(self.groups, -1)
        return np.concatenate(parts, axis=1).ravel().tolist()

    def heights(self, tensors: int) -> list[int]:
        """The rows of each of their so many tensors."""
        return self.by_tensor or self.parts if tensors > 1 else [sum(self.parts)]


def their_names(family: Family, model: ModelConfig, entry: Parameter) -> list[str]:
    """Of a stored tensor, in the order in which they are stacked."""
    layer = model.num_layers if entry.layer is None else entry.layer
    templates = _templates(family, _within_layer(entry))
    names = [family.in_layer(each.format(layer, entry.expert), layer, model) for each in templates]
    # Of latent attention's two, the first may be absent.
    return names[-len(their_rows(family, model, entry).parts) :]


def their_rows(family: Family, model: ModelConfig, entry: Parameter) -> Rows:
    is_stacked = family.stacks_experts and entry.expert is not None
    return _rows(_within_layer(entry), entry, model)._replace(take_turns=is_stacked)


def _within_layer(entry: Parameter) -> str:
    name = with_expert(entry.name, None)
    return name if entry.layer is None else name.partition(f".layers.{entry.layer}.")[2]


def _templates(family: Family, name: str) -> list[str]:
    if name in family.tensors:
        return [family.tensors[name]]
    module, _, leaf = name.rpartition(".")
    theirs = family.modules[module]
    modules = [theirs] if isinstance(theirs, str) else theirs
    return [f"{module}.{leaf}" for module in modules]


def _rows(name: str, entry: Parameter, model: ModelConfig) -> Rows:
    rows = entry.shape[0]
    if name.startswith("self_attention.linear_qkv."):
        keys = model.num_query_groups * model.kv_channels
        gated_head_width = model.kv_channels if model.attention_output_gate else 0
        return Rows([rows - 2 * keys, keys, keys], model.num_query_groups, gated_head_width=gated_head_width)
    if name.startswith("self_attention.linear_down_proj.") and model.q_lora_rank:
        return Rows([model.q_lora_rank, rows - model.q_lora_rank])
    if name.startswith((IN_PROJ, CONV_WEIGHT)):
        parts = DeltaNet.of(model).parts
        if name == CONV_WEIGHT:
            return Rows(parts[:3], model.linear_num_key_heads)
        return Rows(parts, model.linear_num_key_heads, by_tensor=[sum(parts[:3]), *parts[3:]])
    return Rows([rows // entry.stride] * entry.stride)
