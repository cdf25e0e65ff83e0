"""Whether a checkpoint's model is the one that the flags describe."""

from collections.abc import Callable
from typing import Any

from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.checkpoint.schema import WORD_EMBEDDINGS
from megatron.trainer.config.flags import flag_name
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.errors import UserError

_UNDOING_FLAGS = {"add_bias_linear": "--disable-bias-linear", "bert_binary_head": "--bert-no-binary-head"}


def check_model(
    checkpoint: Checkpoint, model: ModelConfig, vocab_size: int, finetune: bool, notify: Callable[[str], None]
) -> None:
    """Refuses another model. Fine-tuning may change what the same tensors compute, such as the rotary base."""
    where, saved = checkpoint.directory, checkpoint.description
    if saved is not None:
        if saved.model.family != model.family:
            family = saved.model.family
            raise UserError(f"{where} holds a {family.upper()} model; load it with pretrain_{family}.py")
        structure = _differences(_structure(saved.model), _structure(model))
        behaviour = _differences(_behaviour(saved.model), _behaviour(model))
        if structure or (behaviour and not finetune):
            raise UserError(
                f"the model in {where} differs from the flags: {'; '.join(structure + behaviour)}. "
                "Give the checkpoint's values, or --use-checkpoint-args"
                + "; with --override-checkpoint-args beside it, yours are kept"
                * (not structure)
            )
        if behaviour:
            notify(f"WARNING: the weights in {where} were trained with other flags: {'; '.join(behaviour)}")
        # Outside a run of ours, embeddings often have spare rows beyond the tokenizer's.
        if vocab_size > saved.vocab_size or (vocab_size < saved.vocab_size and saved.progress is not None):
            raise UserError(
                f"{where} has a vocabulary of {saved.vocab_size}, but the tokenizer has {vocab_size} ids; "
                "give the tokenizer that it was trained with, or --use-checkpoint-args"
            )
    checkpoint.check_tensors(model, vocab_size)
    rows = saved.vocab_size if saved else checkpoint.tensors[WORD_EMBEDDINGS].shape[0]
    if rows > vocab_size:
        notify(
            f"{where} has {rows} embedding rows; those beyond the tokenizer's {vocab_size} count as padding"
        )


def weight_fields(model: ModelConfig) -> set[str]:
    """The fields that cannot change while the weights stay."""
    return {*_structure(model), "group_query_attention"}


def _structure(model: ModelConfig) -> dict[str, Any]:
    """What decides which tensors there are, and what their rows mean."""
    names = [
        "num_layers",
        "hidden_size",
        "ffn_hidden_size",
        "num_attention_heads",
        "kv_channels",
        "num_query_groups",
        "position_embedding_type",
        "normalization",
        "swiglu",
        "add_bias_linear",
        "untie_embeddings_and_output_weights",
        "apply_layernorm_1p",
    ]
    names += ["add_qkv_bias"] * (not model.add_bias_linear)
    names += ["max_position_embeddings"] * (model.position_embedding_type == "learned_absolute")
    names += ["bert_binary_head"] * (model.family == "bert")
    return {name: getattr(model, name) for name in names}


def _behaviour(model: ModelConfig) -> dict[str, Any]:
    names = ["norm_epsilon", "openai_gelu"]
    if model.position_embedding_type == "rope":
        names += ["rotary_base", "rotary_percent", "use_rope_scaling"]
        names += ["rope_scaling_factor"] * model.use_rope_scaling
    window = model.window and ",".join(map(str, model.window))
    return {name: getattr(model, name) for name in names} | {"window_size": window}


def _differences(saved: dict[str, Any], given: dict[str, Any]) -> list[str]:
    differences = []
    for name, value in saved.items():
        if given.get(name, value) == value:
            continue
        if isinstance(value, bool):
            was_given = value != (name in _UNDOING_FLAGS)
            spelling = _UNDOING_FLAGS.get(name, flag_name(name))
            differences.append(f"it was saved {'with' if was_given else 'without'} {spelling}")
        else:
            differences.append(f"{flag_name(name)} is {given[name]} but was {value}")
    return differences
