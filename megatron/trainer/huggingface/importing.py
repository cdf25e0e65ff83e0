"""Builds a checkpoint from a Hugging Face model, with one of its tensors in memory at a time."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch

from megatron.trainer.checkpoint.stored import Computed
from megatron.trainer.checkpoint.writer import capture_tokenizer, write_checkpoint
from megatron.trainer.config.data import TokenizerConfig
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.families import configs
from megatron.trainer.families.family import Config, Family
from megatron.trainer.huggingface import files
from megatron.trainer.huggingface.decoding import Weight, decoded, quantization_of
from megatron.trainer.huggingface.spellings import as_the_family_spells
from megatron.trainer.huggingface.upcycling import Mixture, mixture_tensors
from megatron.trainer.huggingface.weights import Pairing, pairings, weight_name
from megatron.trainer.model.blocks.heads import OUTPUT_BIAS
from megatron.trainer.model.blocks.prediction import PREDICTION_STACK
from megatron.trainer.model.parameters import WORD_EMBEDDINGS, Shape
from megatron.trainer.storage.files import reading
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description
from megatron.trainer.support.errors import UserError
from megatron.trainer.tokenizers.kinds import build_tokenizer
from megatron.trainer.tokenizers.pretrained import COMPANIONS

_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"]
# Masks and frequencies, which some versions of transformers saved.
_DERIVED = (".attn.bias", ".attn.masked_bias", ".inv_freq", ".position_ids")


def read_config(name: str, notify: Callable[[str], None]) -> tuple[Config, ModelConfig, int]:
    """The `config.json` of a model's language model, its flags and the size of its vocabulary."""
    if Path(name, files.ADAPTER_CONFIG).is_file() and not Path(name, "config.json").exists():
        raise UserError(
            f"{name} holds an adapter; merge it into its base with PEFT's merge_and_unload, and give that"
        )
    config = files.read_json(path := files.fetch(name, ["config.json"]) / "config.json")
    with reading(path):
        config = configs.text_model_in(config, name, notify)
        model = configs.model_from_config(config, name, binary_head=True)
        configs.check_fields(config, model, name, notify)
        return config, model, int(config["vocab_size"])


def import_model(
    name: str, target: Folder, notify: Callable[[str], None], mixture: Mixture | None = None
) -> Path:
    # The config comes first, so that a model which cannot be imported is not downloaded.
    config, model, vocab_size = read_config(name, notify)
    family = configs.family_in(config, name)
    with reading(Path(name) / "config.json"):
        quantization = quantization_of(config, name)
    config.pop("quantization_config", None)
    if mixture is not None:
        mixture.model_from(model, name)
    patterns = ["m*.safetensors", files.WEIGHTS_INDEX, files.GENERATION, "tokenizer.json", *COMPANIONS]
    directory = files.fetch(name, patterns)
    weights = as_the_family_spells(decoded(files.tensors_in(directory), quantization), family)
    model = _as_its_tensors_say(family, model, weights, source=name, notify=notify)
    tensors = _tensors(family, model, vocab_size, weights=weights, source=name, notify=notify)
    if mixture is not None:
        model = mixture.model_from(model, name)
        tensors = mixture_tensors(tensors, model, vocab_size)
    tokenizer, extras = _tokenizer(directory, vocab_size, notify)
    origin = {"config": config, "dtype": str(tensors[WORD_EMBEDDINGS].dtype).removeprefix("torch.")}
    if mixture is None:  # for an adapter to name its base by
        origin["name"] = str(Path(name).resolve()) if Path(name).is_dir() else name
    if (directory / files.GENERATION).is_file():
        origin["generation_config"] = files.read_json(directory / files.GENERATION)
    description = Description(model, vocab_size, tokenizer=tokenizer, huggingface=origin)
    return write_checkpoint(target, description, tensors, extras)


def _as_its_tensors_say(
    family: Family,
    model: ModelConfig,
    weights: Mapping[str, Weight],
    source: str,
    notify: Callable[[str], None],
) -> ModelConfig:
    """Where a config says nothing, or is often wrong."""
    if model.family == "bert" and model.bert_binary_head:
        model = replace(model, bert_binary_head=weight_name(family, "binary_head") in weights)
    head = weight_name(family, "output_layer")
    words = weight_name(family, "embedding.word_embeddings")
    table = weights.get(words) or weights.get(words.removeprefix(family.base_prefix))
    is_tied = not model.untie_embeddings_and_output_weights
    if is_tied and head in weights and table and not _are_equal(weights[head].read(None), table.read(None)):
        notify(f"{source} says that its head is tied, but holds another {head}; both are kept, untied")
        model = replace(model, untie_embeddings_and_output_weights=True)
    if model.mtp_num_layers:
        predicting = (each for each in pairings(family, model, 1) if each.ours.startswith(PREDICTION_STACK))
        if not any(name in weights for pairing in predicting for name in pairing.theirs):
            notify(
                f"{source} names multi-token prediction, but has no weights for it; it is imported without"
            )
            model = replace(model, mtp_num_layers=None)
    return model


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


def _tensors(
    family: Family,
    model: ModelConfig,
    vocab_size: int,
    weights: Mapping[str, Weight],
    source: str,
    notify: Callable[[str], None],
) -> dict[str, Computed]:
    unused = {name for name in weights if not name.endswith(_DERIVED)}

    def find(pairing: Pairing, wanted: str, shape: Shape) -> Weight:
        spellings = _spellings(family, model, pairing, wanted)
        name = next((spelling for spelling in spellings if spelling in weights), None)
        if name is None:
            raise UserError(f"{source} lacks the tensor {wanted}")
        weight = weights[name]
        shape = (pairing.experts, *shape) if pairing.experts else shape
        if weight.shape != shape:
            found = list(weight.shape)
            raise UserError(f"{source} has {name} of shape {found}, but its config.json gives {list(shape)}")
        unused.difference_update(spellings)
        return weight

    @functools.lru_cache(maxsize=1)
    def build(ours: str) -> torch.Tensor:
        pairing, parts = found[ours]
        return pairing.join([part.read(pairing.expert) for part in parts])

    found = {}
    tensors = {}
    for pairing in pairings(family, model, vocab_size):
        parts = [find(pairing, *wanted) for wanted in zip(pairing.theirs, pairing.their_shapes, strict=True)]
        dtype = functools.reduce(torch.promote_types, map(_float_type, parts))
        found[pairing.ours] = pairing, parts
        tensors[pairing.ours] = Computed(pairing.shape, dtype, functools.partial(build, pairing.ours))
    for copy, ours in family.copies(model).items():
        if copy in weights and not _are_equal(weights[copy].read(None), build(ours)):
            notify(
                f"{source} has a {copy} of its own; here, as in transformers, that layer shares the model's"
            )
        unused.discard(copy)
    if in_layers := [name for name in unused if re.search(r"\.\d+\.", name)]:
        raise UserError(
            f"{source} has the tensor {min(in_layers)}, which its config.json leaves no place for"
        )
    if unused:
        notify(f"left out {len(unused)} tensors that the language model does not use, such as {min(unused)}")
    return tensors


def _spellings(family: Family, model: ModelConfig, pairing: Pairing, name: str) -> list[str]:
    """The names that a file may have for one of the pairing's tensors, the best first."""
    spellings = [name, name.removeprefix(family.base_prefix)]
    if pairing.ours == OUTPUT_BIAS:  # an untied head computes with its own, and never trains the usual one
        return [f"{family.modules['output_layer']}.bias", *spellings]
    if pairing.ours == WORD_EMBEDDINGS and not model.untie_embeddings_and_output_weights:
        return [*spellings, weight_name(family, "output_layer")]  # either may be the one that was saved
    return spellings


def _float_type(weight: Weight) -> torch.dtype:
    if weight.dtype is None:
        path, name, _, code = weight.origin
        raise UserError(
            f"{path} holds {name} as {code}; only F32, F16 and BF16 can be imported, and FP8 or MXFP4 with their scales"
        )
    return weight.dtype


def _tokenizer(
    directory: Path, vocab_size: int, notify: Callable[[str], None]
) -> tuple[Config, dict[str, bytes]]:
    if not any((directory / name).exists() for name in _VOCABULARIES):
        notify(f"{directory} has no tokenizer, so training from it needs the tokenizer's flags")
        return {}, {}
    tokenizer = build_tokenizer(TokenizerConfig("HuggingFaceTokenizer", str(directory)))
    flags, contents = capture_tokenizer(tokenizer)
    if tokenizer.vocab_size > vocab_size:
        excess = (
            f"the tokenizer in {directory} has {tokenizer.vocab_size} ids, but the model only {vocab_size}"
        )
        bare = directory / "tokenizer.json"
        if not bare.is_file() or tokenizers.Tokenizer.from_file(str(bare)).get_vocab_size() > vocab_size:
            raise UserError(f"{excess}; resize the model's embeddings first")
        notify(
            f"{excess}; training from the checkpoint's tokenizer reads the others' spellings as plain text"
        )
        contents["tokenizer/tokenizer.json"] = bare.read_bytes()
    return flags, contents
