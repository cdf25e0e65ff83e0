"""Writes a LoRA run's adapters as the folder that PEFT loads over a Hugging Face model."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.families.configs import model_from_config
from megatron.trainer.families.family import Config, Family
from megatron.trainer.families.fitting import differences, family_for
from megatron.trainer.huggingface import files
from megatron.trainer.huggingface.exporting import pairings_to_write
from megatron.trainer.huggingface.tokenizer import tokenizer_for_export
from megatron.trainer.huggingface.weights import Pairing, weight_name
from megatron.trainer.model.blocks.parameter import LORA_A, LORA_B
from megatron.trainer.model.parameters import WORD_EMBEDDINGS, Role, as_stored, parameters, stored_parameters
from megatron.trainer.storage.folder import Folder
from megatron.trainer.storage.manifest import Description
from megatron.trainer.storage.schema import Box
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.messages import WarningText
from megatron.trainer.tuning.table import Tuning

_PREFIX = "base_model.model."


def export_adapter(
    checkpoint: Checkpoint, target: Folder, dtype_name: str | None, notify: Callable[[str], None]
) -> None:
    """It needs no base."""
    description = checkpoint.described()
    if not description.tuning.lora_rank:
        raise UserError(
            f"{checkpoint.directory} was trained without --lora-rank, so it has no adapter; drop --adapter"
        )
    family = family_for(description.model, description.imported_as, notify)
    pairings = pairings_to_write(family, description.model, description.vocab_size)
    checkpoint.verify()
    adapters = _adapters(checkpoint, description, {pairing.ours: pairing for pairing in pairings})
    if idle := _idle_beside_experts(adapters, pairings, description):
        adapters = idle | adapters
        notify("load it with PEFT 0.22 or later: earlier ones drop the adapters of dense MLPs beside experts")
    tensors = {f"{module}.{name}.weight": x for module, pair in adapters.items() for name, x in pair.items()}
    tensors |= _trained_tables(checkpoint, description, family, pairings)
    dtype = getattr(torch, dtype_name or "float32")
    config = _config(description, family, list(adapters), _base_name(description, notify))
    extras, _, _ = tokenizer_for_export(checkpoint, family.model_type, notify)
    with target.staging() as staging:
        written = {_PREFIX + name: x.to(dtype, copy=True).contiguous() for name, x in tensors.items()}
        files.write_tensors(staging / files.ADAPTER_WEIGHTS, written)
        contents = extras | {files.ADAPTER_CONFIG: files.as_json(config)}
        files.publish(staging, target.path, contents, last=files.ADAPTER_CONFIG)


def _adapters(
    checkpoint: Checkpoint, description: Description, pairings: Mapping[str, Pairing]
) -> dict[str, dict[str, Tensor]]:
    """The two matrices of each of their modules."""
    tuning = Tuning(description.model, description.tuning)
    adapters = {}
    for linear in filter(tuning.adapted_parts, parameters(description.model, description.vocab_size)):
        parts = tuning.adapted_parts(linear)
        for entry in as_stored([linear]):
            pairing = pairings[entry.name]
            if pairing.experts:
                raise UserError(
                    f"{pairing.theirs[0]} holds all of a layer's experts, so PEFT has no module for their adapters; "
                    "drop --adapter, to export them merged"
                )
            all_a = checkpoint.tensors[entry.module + LORA_A].read().chunk(len(parts))
            all_b = pairing.split_rows(checkpoint.tensors[entry.module + LORA_B].read())
            for a, part in zip(all_a, parts, strict=True):
                adapters[pairing.theirs[part].removesuffix(".weight")] = {"lora_A": a, "lora_B": all_b[part]}
    return adapters


def _idle_beside_experts(
    adapters: Mapping[str, object], pairings: list[Pairing], description: Description
) -> dict[str, dict[str, Tensor]]:
    """Adapters of zeros. PEFT joins a layer's experts, and drops their adapters unless it finds them everywhere."""
    entries = stored_parameters(description.model, description.vocab_size)
    names = {entry.name for entry in entries if entry.role == Role.LINEAR}
    linears = [each for each in pairings if each.ours in names and not each.experts]
    of_experts = {
        _last_word(name) for each in linears if ".local_experts." in each.ours for name in each.theirs
    }
    words = set(map(_last_word, adapters))
    if words.isdisjoint(of_experts):
        return {}
    rank = description.tuning.lora_rank or 0
    idle = {}
    for pairing in linears:
        outputs, inputs = pairing.shape
        for name, b in zip(pairing.theirs, pairing.split_rows(torch.zeros(outputs, rank)), strict=True):
            if _last_word(name) in words | of_experts:
                idle[name.removesuffix(".weight")] = {"lora_A": torch.zeros(rank, inputs), "lora_B": b}
    return idle


def _last_word(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]


def _trained_tables(
    checkpoint: Checkpoint, description: Description, family: Family, pairings: list[Pairing]
) -> dict[str, Tensor]:
    """Under the base model's own names, as PEFT saves embeddings that were resized."""
    tables = {}
    for pairing in pairings:
        if stored := checkpoint.tensors.get(pairing.ours):
            tables[pairing.theirs[0]] = stored.read(Box.whole(pairing.shape))
    if WORD_EMBEDDINGS in checkpoint.tensors and not description.model.untie_embeddings_and_output_weights:
        tables[weight_name(family, "output_layer")] = tables[weight_name(family, "embedding.word_embeddings")]
    return tables


def _base_name(description: Description, notify: Callable[[str], None]) -> str | None:
    """None unless the base is just the model that was imported."""
    origin = description.huggingface
    if origin:
        imported = model_from_config(origin["config"], "the import", description.model.bert_binary_head)
        if changed := [name for name in differences(description.model, imported) if name != "mtp_num_layers"]:
            notify(
                WarningText(
                    f"the run has another {', '.join(changed)} than its import, so the adapter names no base model; "
                    "load it over one whose config.json has the same changes"
                )
            )
            return None
        if description.vocab_size > origin["config"].get("vocab_size", description.vocab_size):
            notify(
                f"before PEFT loads the adapter, resize its base's embedding to {description.vocab_size:,} tokens"
            )
    name = origin.get("name") if description.base.get("is_import") else None
    if name is None:
        notify(
            f"the adapter names no base model; export {description.base['path']}, and load the adapter over that"
        )
    return name


def _config(description: Description, family: Family, modules: list[str], base_name: str | None) -> Config:
    tuning = description.tuning
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if description.model.family == "gpt" else None,
        "base_model_name_or_path": base_name,
        "r": tuning.lora_rank,
        "lora_alpha": tuning.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": family.transposed,
        "inference_mode": True,
        "target_modules": _shortest_names(modules, description, family),
    }


def _shortest_names(modules: list[str], description: Description, family: Family) -> list[str]:
    """Their last words, as servers expect them, unless those would also name a module without an adapter."""
    words = set(map(_last_word, modules))
    pairings = pairings_to_write(family, description.model, description.vocab_size)
    every = {name.removesuffix(".weight") for pairing in pairings for name in pairing.theirs}
    named = {module for module in every if _last_word(module) in words}
    return sorted(words if named == set(modules) else modules)
