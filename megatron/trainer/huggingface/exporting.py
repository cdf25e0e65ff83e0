"""Writes a checkpoint's weights, config and tokenizer as a Hugging Face model."""

import dataclasses
import functools
import json
from collections.abc import Callable

import torch

from megatron.trainer.checkpoint.base import Lineage
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.families import configs
from megatron.trainer.families.family import Config, Family
from megatron.trainer.families.fitting import differences, family_for, read_back
from megatron.trainer.huggingface import files
from megatron.trainer.huggingface.quantizing import Quantizer
from megatron.trainer.huggingface.shards import ShardWriter
from megatron.trainer.huggingface.tokenizer import ends_of_answers, tokenizer_for_export
from megatron.trainer.huggingface.weights import Pairing, pairings, zero_pairings
from megatron.trainer.model.blocks.heads import OUTPUT_BIAS
from megatron.trainer.storage.folder import Folder
from megatron.trainer.support.errors import UserError


def export_model(
    lineage: Lineage,
    target: Folder,
    dtype_name: str | None,
    shard_bytes: int,
    notify: Callable[[str], None],
    scale_rows: bool = False,
) -> str:
    """Returns the architecture's name."""
    checkpoint = lineage.checkpoint
    description = checkpoint.described()
    model = description.model
    vocab_size = description.vocab_size
    origin = description.huggingface
    imported_as = description.imported_as
    family = family_for(model, imported_as, notify)
    config = configs.config_from_model(family, model, vocab_size)
    written = pairings_to_write(family, model, vocab_size)
    quantizer = Quantizer(family, written, scale_rows) if dtype_name == "fp8" else None
    lineage.verify()
    weights = lineage.merged_weights()
    is_untrained_import = bool(origin) and description.iteration is None
    if quantizer:
        dtype = torch.bfloat16
    elif dtype_name or is_untrained_import:
        dtype = getattr(torch, dtype_name or origin["dtype"])
    else:  # one that holds every stored type exactly
        stored = (weights[each.ours] for each in written if each.ours in weights)
        dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in stored))
    writer = ShardWriter(
        tensors=weights,
        dtype=dtype,
        keeps_types=is_untrained_import and not dtype_name,
        gain_shift=model.apply_layernorm_1p - read_back(family, model).apply_layernorm_1p,
        quantizer=quantizer,
    )
    extras, special_ids, chosen_end = tokenizer_for_export(checkpoint, family.model_type, notify)
    dtype_text = str(dtype).removeprefix("torch.")
    new_ids = special_ids if origin.get("tokenizer_replaced") else {}
    if imported_as != family.model_type:
        config |= special_ids | {"torch_dtype": dtype_text}
    else:
        config = configs.with_changes(origin["config"], model, config) | new_ids
        if dtype_text != origin["dtype"]:
            config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"} or ["torch_dtype"], dtype_text)
    _require_same_model(config, model)
    if quantizer:
        config["quantization_config"] = quantizer.config()
    if "generation_config" in origin:
        extras[files.GENERATION] = files.as_json(origin["generation_config"] | new_ids)
    if description.trained_on_chats:
        for token in ends_of_answers(extras, notify):
            _stop_at(token, "an answer in the chat template", config=config, extras=extras, notify=notify)
    if model.family == "gpt":
        _stop_at(
            chosen_end, "the documents that it was trained on", config=config, extras=extras, notify=notify
        )
    shards = list(writer.shards(written, shard_bytes))
    with target.staging() as staging:
        places: dict[str, str] = {}
        total = 0
        for number, shard in enumerate(shards, 1):
            name = (
                f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else files.WEIGHTS
            )
            sizes = writer.write(staging / name, shard)
            places |= dict.fromkeys(sizes, name)
            total += sum(sizes.values())
        if len(shards) > 1:
            extras[files.WEIGHTS_INDEX] = files.as_json(
                {"metadata": {"total_size": total}, "weight_map": places}
            )
        files.publish(
            staging, target.path, extras | {"config.json": files.as_json(config)}, last="config.json"
        )
    return config["architectures"][0]


def _stop_at(
    token: int | None,
    ended: str,
    config: Config,
    extras: dict[str, bytes],
    notify: Callable[[str], None],
) -> None:
    """A model stops only at the tokens that its config names, and training may have taught it another."""
    generation = json.loads(extras.get(files.GENERATION, "{}"))
    ends = generation.get("eos_token_id", config.get("eos_token_id"))
    ends = [ends] if isinstance(ends, int) else ends or []
    if token is not None and token not in ends:
        extras[files.GENERATION] = files.as_json(generation | {"eos_token_id": [*ends, token]})
        notify(f"{files.GENERATION} now also stops at token {token}, which ends {ended}")


def pairings_to_write(family: Family, model: ModelConfig, vocab_size: int) -> list[Pairing]:
    stored = {pairing.ours: pairing for pairing in pairings(family, model, vocab_size)}
    copies = dict(family.copies(model))
    if OUTPUT_BIAS in stored and model.untie_embeddings_and_output_weights:
        copies[f"{family.modules['output_layer']}.bias"] = OUTPUT_BIAS
    repeated = [dataclasses.replace(stored[ours], theirs=[name]) for name, ours in copies.items()]
    return [*stored.values(), *zero_pairings(family, model, vocab_size), *repeated]


def _require_same_model(config: Config, model: ModelConfig) -> None:
    """Of the config as it will be written: with an imported one's fields, and with the tokenizer's ids."""
    written = configs.model_from_config(config, "the export", model.bert_binary_head)
    if model.position_offset and written.position_offset != model.position_offset:
        raise UserError(
            f"a {config['model_type']} counts its positions from after the padding's id, so --position-offset "
            f"{model.position_offset} needs a tokenizer that pads with {model.position_offset - 1}, and not with "
            f"{written.position_offset - 1}"
        )
    if not model.mtp_num_layers:  # an imported config may name layers that its files lacked too
        written = dataclasses.replace(written, mtp_num_layers=None)
    if differing := differences(model, written):
        raise UserError(f"the export's config.json would give the model another {', '.join(differing)}")
