"""Builds a checkpoint from a Hugging Face model, with one of its tensors in memory at a time."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron.trainer.checkpoint.files import reading
from megatron.trainer.checkpoint.folder import Folder
from megatron.trainer.checkpoint.huggingface import configs, files
from megatron.trainer.checkpoint.huggingface.weights import (
    BASE_PREFIXES,
    TOKEN_TYPES,
    pairings,
    zero_pairings,
)
from megatron.trainer.checkpoint.manifest import Description
from megatron.trainer.checkpoint.schema import Box, Shape
from megatron.trainer.checkpoint.writer import capture_tokenizer, write_checkpoint
from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.data.tokenizers import build_tokenizer
from megatron.trainer.errors import UserError

_POSITIONS = "embedding.position_embeddings.weight"
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]
# Of no use in training, but an export should give them back.
_SETTINGS = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
]
# Masks, frequencies and copies of tied tensors, which some versions of transformers saved.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".position_ids", "predictions.decoder.bias")
_TIED_HEADS = ("lm_head.weight", "cls.predictions.decoder.weight")


@dataclass(frozen=True)
class _Converted:
    shape: Shape
    dtype: torch.dtype
    build: Callable[[], torch.Tensor]

    def read(self, box: Box) -> torch.Tensor:
        result, whole = torch.zeros(box.size, dtype=self.dtype), Box.whole(self.shape)
        if part := box.overlap(whole):
            result[part.within(box)] = self.build()[part.within(whole)]
        return result


def import_model(name: str, target: Folder, notify: Callable[[str], None]) -> Path:
    # The config comes first, so that a model which cannot be imported is not downloaded.
    config_path = files.fetch(name, ["config.json"]) / "config.json"
    config = files.read_json(config_path)
    kind = configs.model_type_in(config, name)
    patterns = ["model*.safetensors", files.WEIGHTS_INDEX, "merges.txt", *_VOCABULARIES, *_SETTINGS]
    directory = files.fetch(name, patterns)
    weights = files.Weights(directory)
    with reading(config_path):
        model = configs.model_from_config(config, name, "cls.seq_relationship.weight" in weights.shapes)
        vocab_size = int(config["vocab_size"])
    tensors = _tensors(kind, model, vocab_size, weights, name, notify)
    tokenizer, extras = _tokenizer(directory, vocab_size, notify)
    return write_checkpoint(target, Description(model, vocab_size, tokenizer=tokenizer), tensors, extras)


def _tensors(
    kind: str,
    model: ModelConfig,
    vocab_size: int,
    weights: files.Weights,
    source: str,
    notify: Callable[[str], None],
) -> dict[str, _Converted]:
    unused = {name for name in weights.shapes if not name.endswith(_DERIVED)}
    if not model.untie_embeddings_and_output_weights:
        unused -= set(_TIED_HEADS)

    def find(wanted: str, shape: Shape) -> str:
        spellings = [wanted, wanted.removeprefix(BASE_PREFIXES[kind])]
        # An untied head computes with its own bias, and never trains the spare one.
        spellings[:0] = ["cls.predictions.decoder.bias"] * (wanted == "cls.predictions.bias")
        name = next((spelling for spelling in spellings if spelling in weights.shapes), None)
        if name is None:
            raise UserError(f"{source} lacks the tensor {wanted}")
        if weights.shapes[name] != shape:
            found = list(weights.shapes[name])
            raise UserError(f"{source} has {name} of shape {found}, but its config.json gives {list(shape)}")
        unused.difference_update(spellings)
        return name

    @functools.lru_cache(maxsize=1)
    def build(ours: str) -> torch.Tensor:
        pairing, names = found[ours]
        return pairing.join([weights.read(name) for name in names])

    found, tensors = {}, {}
    for pairing in pairings(kind, model, vocab_size):
        names = list(map(find, pairing.theirs, pairing.their_shapes))
        dtype = functools.reduce(torch.promote_types, map(weights.dtype, names))
        found[pairing.ours] = pairing, names
        tensors[pairing.ours] = _Converted(pairing.shape, dtype, functools.partial(build, pairing.ours))
    for pairing in zero_pairings(kind, model, vocab_size):
        if (
            pairing.ours == TOKEN_TYPES
            and (types := weights.read(find(pairing.theirs[0], pairing.shape))).any()
        ):
            notify(
                f"{source} has no sentence head, and without one Megatron's BERT has no token types; "
                "type 0 is added to the position embeddings, which keeps the result for single segments"
            )
            positions = build(_POSITIONS).float() + types[0].float()
            tensors[_POSITIONS] = _Converted(tuple(positions.shape), torch.float32, positions.clone)
    if in_layers := [name for name in unused if re.search(r"\.\d+\.", name)]:
        raise UserError(
            f"{source} has the tensor {min(in_layers)}, which its config.json leaves no place for"
        )
    if unused:
        notify(f"left out {len(unused)} tensors that the language model does not use, such as {min(unused)}")
    return tensors


def _tokenizer(
    directory: Path, vocab_size: int, notify: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, bytes]]:
    if not any((directory / name).exists() for name in _VOCABULARIES):
        notify(f"{directory} has no tokenizer, so training from it needs the tokenizer's flags")
        return {}, {}
    tokenizer = build_tokenizer(TokenizerConfig("HuggingFaceTokenizer", str(directory)))
    if tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"the tokenizer in {directory} has {tokenizer.vocab_size} ids, but the model only {vocab_size}; "
            "resize the model's embeddings first"
        )
    flags, extras = capture_tokenizer(tokenizer)
    for name in _SETTINGS if (directory / "tokenizer.json").exists() else []:
        if (directory / name).is_file():
            with reading(directory / name):
                extras[f"tokenizer/{name}"] = (directory / name).read_bytes()
    return flags, extras
