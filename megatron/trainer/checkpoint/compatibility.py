"""Whether a checkpoint's model is the one that the flags describe."""

import dataclasses
from collections.abc import Callable
from typing import Any

from megatron.trainer.checkpoint.reader import Checkpoint
from megatron.trainer.config.flags import spelling
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.model.parameters import WORD_EMBEDDINGS
from megatron.trainer.support.errors import UserError

# Fields that do not bear on what the weights compute, and those that change it without changing any weight.
_FREE = {"family", "seq_length", "attention_dropout", "hidden_dropout", "init_method_std"}
_FREE |= {"make_vocab_size_divisible_by", "group_query_attention"}  # --num-query-groups says it all
_BEHAVIOUR = {"norm_epsilon", "openai_gelu", "window_size", "window_attn_skip_freq"}
_BEHAVIOUR |= {"rotary_base", "rotary_percent", "use_rope_scaling", "rope_scaling_factor"}
_BEHAVIOUR |= {
    f"moe_router_{name}" for name in ("topk", "score_function", "pre_softmax", "topk_scaling_factor")
}
_BEHAVIOUR |= {"moe_router_num_groups", "moe_router_group_topk"}


def check_model(
    checkpoint: Checkpoint, model: ModelConfig, vocab_size: int, finetune: bool, notify: Callable[[str], None]
) -> None:
    """Refuses another model. Fine-tuning may change what the same tensors compute, such as the rotary base."""
    where, saved = checkpoint.directory, checkpoint.description
    if saved is not None:
        if saved.model.family != model.family:
            family = saved.model.family
            raise UserError(f"{where} holds a {family.upper()} model; load it with pretrain_{family}.py")
        differences = _differences(_in_effect(saved.model), _in_effect(model))
        structure = [text for name, text in differences.items() if name not in _BEHAVIOUR]
        behaviour = [text for name, text in differences.items() if name in _BEHAVIOUR]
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
    """The fields that cannot change while the weights stay. A new one is among them until it is listed above."""
    return _in_effect(model).keys() - _BEHAVIOUR | {"group_query_attention"}


def _in_effect(model: ModelConfig) -> dict[str, Any]:
    rope = model.position_embedding_type == "rope"
    idle = {
        **dict.fromkeys(("add_qkv_bias", "add_proj_bias"), model.add_bias_linear),
        "window_attn_skip_freq": model.window is None,
        "max_position_embeddings": model.position_embedding_type != "learned_absolute",
        "bert_binary_head": model.family != "bert",
        **dict.fromkeys(("rotary_base", "rotary_percent", "use_rope_scaling"), not rope),
        "rope_scaling_factor": not (rope and model.use_rope_scaling),
        "ffn_hidden_size": all(model.expert_layers),
        **{name: not model.num_experts for name in vars(model) if name.startswith("moe_")},
    }
    values = dataclasses.asdict(model) | {"window_size": model.window and ",".join(map(str, model.window))}
    values["window_attn_skip_freq"] = str([*map(int, model.windowed_layers)]).replace(" ", "")
    values["moe_layer_freq"] = str([*map(int, model.expert_layers)]).replace(" ", "")
    return {name: value for name, value in values.items() if name not in _FREE and not idle.get(name)}


def _differences(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, str]:
    differences = {}
    for field in dataclasses.fields(ModelConfig):
        if (name := field.name) in saved and given.get(name, saved[name]) != saved[name]:
            was = f"it was saved {'without' if saved[name] == field.default else 'with'} {spelling(field)}"
            is_switch = isinstance(field.default, bool)
            differences[name] = (
                was if is_switch else f"{spelling(field)} is {given[name]} but was {saved[name]}"
            )
    return differences
