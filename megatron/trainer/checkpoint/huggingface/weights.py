"""Which Hugging Face tensors make up each of Megatron's, and how their rows are arranged."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.parameters import Parameter, Role, Shape, parameters, weight_shapes

TOKEN_TYPES = "embedding.tokentype_embeddings.weight"
# A model saved without its head lacks this prefix.
BASE_PREFIXES = {"gpt2": "transformer.", "llama": "model.", "megatron-bert": "bert."}

# Our module: theirs, stacked in this order. {} is the layer's number.
_MODULES: dict[str, dict[str, str | list[str]]] = {
    "gpt2": {
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "input_layernorm": "transformer.h.{}.ln_1",
        "self_attention.linear_qkv": "transformer.h.{}.attn.c_attn",
        "self_attention.linear_proj": "transformer.h.{}.attn.c_proj",
        "pre_mlp_layernorm": "transformer.h.{}.ln_2",
        "mlp.linear_fc1": "transformer.h.{}.mlp.c_fc",
        "mlp.linear_fc2": "transformer.h.{}.mlp.c_proj",
        "decoder.final_layernorm": "transformer.ln_f",
        "output_layer": "lm_head",
    },
    "llama": {
        "embedding.word_embeddings": "model.embed_tokens",
        "input_layernorm": "model.layers.{}.input_layernorm",
        "self_attention.linear_qkv": [f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
        "self_attention.linear_proj": "model.layers.{}.self_attn.o_proj",
        "pre_mlp_layernorm": "model.layers.{}.post_attention_layernorm",
        "mlp.linear_fc1": ["model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"],
        "mlp.linear_fc2": "model.layers.{}.mlp.down_proj",
        "decoder.final_layernorm": "model.norm",
        "output_layer": "lm_head",
    },
    "megatron-bert": {
        "embedding.word_embeddings": "bert.embeddings.word_embeddings",
        "embedding.position_embeddings": "bert.embeddings.position_embeddings",
        "embedding.tokentype_embeddings": "bert.embeddings.token_type_embeddings",
        "input_layernorm": "bert.encoder.layer.{}.attention.ln",
        "self_attention.linear_qkv": [
            f"bert.encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")
        ],
        "self_attention.linear_proj": "bert.encoder.layer.{}.attention.output.dense",
        "pre_mlp_layernorm": "bert.encoder.layer.{}.ln",
        "mlp.linear_fc1": "bert.encoder.layer.{}.intermediate.dense",
        "mlp.linear_fc2": "bert.encoder.layer.{}.output.dense",
        "encoder.final_layernorm": "bert.encoder.ln",
        "output_layer": "cls.predictions.decoder",
        "lm_head.dense": "cls.predictions.transform.dense",
        "lm_head.layer_norm": "cls.predictions.transform.LayerNorm",
        "pooler.dense": "bert.pooler.dense",
        "binary_head": "cls.seq_relationship",
    },
}


@dataclass(frozen=True)
class Pairing:
    """One of our tensors, and theirs with the same numbers."""

    model: ModelConfig
    ours: str
    shape: Shape
    theirs: list[str]
    role: Role
    transposed: bool  # GPT-2's Conv1D holds [in, out]

    @property
    def their_shapes(self) -> list[Shape]:
        shapes = [(rows, *self.shape[1:]) for rows in self._rows]
        return [shape[::-1] for shape in shapes] if self.transposed else shapes

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        stacked = torch.cat([part.T if self.transposed else part for part in parts])
        return stacked[self._qkv_order()] if self._is_qkv else stacked

    def split(self, tensor: Tensor) -> list[Tensor]:
        stacked = tensor[self._qkv_order().argsort()] if self._is_qkv else tensor
        return [part.T if self.transposed else part for part in stacked.split(self._rows)]

    @property
    def _is_qkv(self) -> bool:
        return ".linear_qkv." in self.ours

    @property
    def _qkv_rows(self) -> list[int]:
        groups, width = self.model.num_query_groups, self.model.kv_channels
        return [self.model.num_attention_heads * width, groups * width, groups * width]

    @property
    def _rows(self) -> list[int]:
        count = len(self.theirs)
        return self._qkv_rows if count == 3 else [self.shape[0] // count] * count

    def _qkv_order(self) -> Tensor:
        """Their rows are all queries, keys, values; ours are each group's queries, key, value in turn."""
        parts = torch.arange(self.shape[0]).split(self._qkv_rows)
        return torch.cat([part.view(self.model.num_query_groups, -1) for part in parts], dim=1).flatten()


def embedding_name(kind: str) -> str:
    return f"{_MODULES[kind]['embedding.word_embeddings']}.weight"


def pairings(kind: str, model: ModelConfig, vocab_size: int) -> Iterator[Pairing]:
    return (_pairing(kind, model, entry) for entry in parameters(model, vocab_size))


def zero_pairings(kind: str, model: ModelConfig, vocab_size: int) -> Iterator[Pairing]:
    """What their architecture cannot leave out although `model` does, and which zeros make harmless."""
    ours = dict(weight_shapes(model, vocab_size))
    for pairing in pairings(kind, dataclasses.replace(model, add_bias_linear=True), vocab_size):
        # Llama's attention_bias covers the output projection too.
        needed = kind != "llama" or (model.add_qkv_bias and ".linear_proj." in pairing.ours)
        if pairing.ours not in ours and needed:
            yield pairing
    if model.family == "bert" and TOKEN_TYPES not in ours:
        with_types = pairings(kind, dataclasses.replace(model, bert_binary_head=True), vocab_size)
        yield next(pairing for pairing in with_types if pairing.ours == TOKEN_TYPES)


def _pairing(kind: str, model: ModelConfig, entry: Parameter) -> Pairing:
    name, layer = entry.name, entry.layer
    module, _, leaf = name.rpartition(".")
    modules = _MODULES[kind][module if layer is None else module.split(".", 3)[3]]
    theirs = [f"{part.format(layer)}.{leaf}" for part in ([modules] if isinstance(modules, str) else modules)]
    if name == "output_layer.bias":
        theirs = ["cls.predictions.bias"]
    return Pairing(model, name, entry.shape, theirs, entry.role, kind == "gpt2" and entry.role == Role.LINEAR)
