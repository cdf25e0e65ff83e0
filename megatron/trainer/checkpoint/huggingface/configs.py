"""Between a Hugging Face `config.json` and the model's flags. What the other side lacks is refused by name."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.storage.manifest import typed
from megatron.trainer.support.errors import UserError

# model_type: {its field: (ours, its default)}
_FIELDS: dict[str, dict[str, tuple[str, Any]]] = {
    "gpt2": {
        "n_layer": ("num_layers", 12),
        "n_embd": ("hidden_size", 768),
        "n_inner": ("ffn_hidden_size", 0),
        "n_head": ("num_attention_heads", 12),
        "n_positions": ("max_position_embeddings", 1024),
        "layer_norm_epsilon": ("norm_epsilon", 1e-5),
        "attn_pdrop": ("attention_dropout", 0.1),
        "resid_pdrop": ("hidden_dropout", 0.1),
    },
    "llama": {
        "num_hidden_layers": ("num_layers", 32),
        "hidden_size": ("hidden_size", 4096),
        "intermediate_size": ("ffn_hidden_size", 11008),
        "num_attention_heads": ("num_attention_heads", 32),
        "num_key_value_heads": ("num_query_groups", 0),
        "head_dim": ("kv_channels", 0),
        "max_position_embeddings": ("max_position_embeddings", 2048),
        "rms_norm_eps": ("norm_epsilon", 1e-6),
        "attention_dropout": ("attention_dropout", 0.0),
        "mlp_bias": ("add_bias_linear", False),
    },
    "megatron-bert": {
        "num_hidden_layers": ("num_layers", 24),
        "hidden_size": ("hidden_size", 1024),
        "intermediate_size": ("ffn_hidden_size", 4096),
        "num_attention_heads": ("num_attention_heads", 16),
        "max_position_embeddings": ("max_position_embeddings", 512),
        "layer_norm_eps": ("norm_epsilon", 1e-12),
        "attention_probs_dropout_prob": ("attention_dropout", 0.1),
        "hidden_dropout_prob": ("hidden_dropout", 0.1),
    },
}
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# model_type: {its field: the values that we can follow, its default first}
_FIXED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": (*_TANH_GELUS, "gelu"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {"hidden_act": ("silu", "swish"), "rope_interleaved": (False,), "partial_rotary_factor": (1.0,)},
    "megatron-bert": {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "type_vocab_size": (2,),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
    },
}
_FIXED_FOR_ALL = {"is_encoder_decoder": (False,), "pruned_heads": ({},)}
_ALIASES = {  # which GPT-2's config takes too
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_READ_ELSEWHERE = (
    "model_type vocab_size tie_word_embeddings initializer_range quantization_config "
    "attention_bias rope_theta rope_scaling rope_parameters embd_pdrop is_causal"
)
# These do not change what the language model computes.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|(torch_)?dtype|architectures|transformers_version|transformers\.js_config|use_cache|return_dict"
    r"|output_.*|id2label|label2id|problem_type|chunk_size_feed_forward|task_specific_params|summary_.*|n_ctx"
    r"|reorder_and_upcast_attn|pretraining_tp|attn_implementation|gradient_checkpointing|is_llama_config"
)
# In some family or later version, fields with these words change the model.
_SUSPECT = re.compile(
    r"(^|_)(rope|rotary|window|attention|attn|norm|layernorm|bias|scale|scaling|scalar|multiplier|softcapping|experts?"
    r"|moe|act|activation|layers?|clip|clamp|alibi|residual|positions?|heads?|qkv?|mlp|logits?)(_|$)"
)
# What an export leaves as it was imported, though a run may have set it otherwise.
_TRAINING_SETTINGS = re.compile(r".*(dropout|pdrop).*|initializer_range")
# Megatron Core fixes all of Llama 3's rotary scaling but its factor.
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def model_type_in(config: Mapping[str, Any], source: str) -> str:
    kind = config.get("model_type")
    if kind in ("bert", "roberta", "xlm-roberta", "distilbert"):
        raise UserError(
            f"{source} is a {kind} model, which normalizes after each residual sum; Megatron's BERT normalizes "
            "before each block, so no weights of it compute the same. Only model_type megatron-bert agrees"
        )
    if not isinstance(kind, str) or kind not in _FIELDS:
        raise UserError(f"{source} has model_type {kind}; {', '.join(_FIELDS)} can be imported")
    if config.get("quantization_config"):
        raise UserError(f"{source} is quantized; import the model's FP32, BF16 or FP16 weights")
    return kind


def unknown_fields(config: Mapping[str, Any]) -> list[str]:
    """Those that are neither followed, nor checked, nor known to be harmless."""
    kind = config["model_type"]
    known = {*_FIELDS[kind], *_FIXED[kind], *_FIXED_FOR_ALL, *_READ_ELSEWHERE.split(), *_ALIASES}
    return [name for name in config if name not in known and not _HARMLESS.fullmatch(name)]


def check_fields(config: Mapping[str, Any], source: str, notify: Callable[[str], None]) -> None:
    kind = model_type_in(config, source)
    unknown = [name for name in unknown_fields(config) if config[name] is not None]
    if suspect := [
        f"{name} {config[name]}" for name in unknown if _SUSPECT.search(name) and config[name] is not False
    ]:
        raise UserError(
            f"{source} has {', '.join(suspect)}, which may change the model and which this trainer would not follow; "
            "remove from its config.json what you know to have no effect"
        )
    if unknown:
        notify(f"{source} has {', '.join(unknown)}, which training does not use; an export will keep that")
    if kind == "gpt2" and config.get("embd_pdrop", 0.1) != config.get("resid_pdrop", 0.1):
        notify(f"{source} has an embd_pdrop of its own; training drops the embeddings by resid_pdrop instead")


def model_from_config(config: Mapping[str, Any], source: str, binary_head: bool) -> ModelConfig:
    kind = model_type_in(config, source)
    given = {name: value for name, value in config.items() if value is not None}
    if kind == "gpt2":
        given |= {name: given[alias] for alias, name in _ALIASES.items() if alias in given}
    fixed: dict[str, tuple[Any, ...]] = {
        **_FIXED[kind],
        **_FIXED_FOR_ALL,
        "is_causal": (kind != "megatron-bert",),
    }
    for name, allowed in fixed.items():
        if given.setdefault(name, allowed[0]) not in allowed:
            choices = " or ".join(map(str, allowed))
            raise UserError(f"{source} has {name} {given[name]}, and only {choices} can be imported")
    values = {ours: given.get(theirs, default) for theirs, (ours, default) in _FIELDS[kind].items()}
    values["init_method_std"] = given.get("initializer_range", 0.02)
    values["untie_embeddings_and_output_weights"] = not given.get("tie_word_embeddings", kind != "llama")
    if kind == "gpt2":
        values["openai_gelu"] = given["activation_function"] in _TANH_GELUS
    elif kind == "llama":
        if given.get("attention_bias", False) != values["add_bias_linear"]:
            raise UserError(
                f"{source} has only one of attention_bias and mlp_bias; Megatron has both or neither"
            )
        values |= _rope_flags(given, source) | {
            "normalization": "RMSNorm",
            "swiglu": True,
            "hidden_dropout": 0.0,
        }
        values["group_query_attention"] = values["num_query_groups"] not in (0, values["num_attention_heads"])
    else:
        values |= {"family": "bert", "bert_binary_head": binary_head}
    return typed(ModelConfig, values)


def _rope_flags(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    # transformers 5 keeps in rope_parameters what 4 kept in rope_scaling and rope_theta.
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if rope.pop("partial_rotary_factor", 1) != 1 or rope.keys() - {
        *_LLAMA3_ROPE,
        "type",
        "factor",
        "rope_theta",
    }:
        given = config.get("rope_scaling") or config["rope_parameters"]
        raise UserError(f"{source} scales rotary positions by {given}; only {_LLAMA3_ROPE} can be imported")
    flags = {
        "position_embedding_type": "rope",
        "rotary_base": rope.get("rope_theta", config.get("rope_theta", 10000)),
    }
    if kind == "default":
        return flags
    if any(rope.get(name) != value for name, value in _LLAMA3_ROPE.items()):
        raise UserError(f"{source} scales rotary positions by {rope}; only {_LLAMA3_ROPE} can be imported")
    return flags | {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}


def model_type_of(model: ModelConfig) -> str:
    """The architecture that computes exactly what `model` does."""
    classic = {
        "--position-embedding-type learned_absolute": model.position_embedding_type == "learned_absolute",
        "--normalization LayerNorm": model.normalization == "LayerNorm",
        "no --swiglu": not model.swiglu,
        "no query groups": model.num_query_groups == model.num_attention_heads,
        "--kv-channels of hidden / heads": model.kv_channels * model.num_attention_heads == model.hidden_size,
    }
    llama = {
        "--position-embedding-type rope": model.position_embedding_type == "rope",
        "--rotary-percent 1": model.rotary_percent == 1,
        "--normalization RMSNorm": model.normalization == "RMSNorm",
        "--swiglu": model.swiglu,
        "a --hidden-size that the heads divide": model.hidden_size % model.num_attention_heads == 0,
    }
    # Its head would share the layers' activation, while Megatron's always has the exact GELU.
    bert = classic | {"no --openai-gelu": not model.openai_gelu}
    options = {"megatron-bert": bert} if model.family == "bert" else {"gpt2": classic, "llama": llama}
    reasons = []
    for kind, needs in options.items():
        unmet = [
            need for need, met in (needs | {"no --window-size": model.window is None}).items() if not met
        ]
        if not unmet:
            return kind
        reasons.append(f"{kind} needs {', '.join(unmet)}")
    raise UserError(
        f"no Hugging Face architecture that can be exported fits this model: {'; '.join(reasons)}"
    )


def with_changes(imported: Mapping[str, Any], model: ModelConfig, now: Mapping[str, Any]) -> dict[str, Any]:
    """The `imported` config, with those fields of `now`, the config of `model`, that no longer mean the same."""
    then = config_from_model(model_from_config(imported, "", model.bert_binary_head), imported["vocab_size"])
    changes = {k: v for k, v in now.items() if then.get(k) != v and not _TRAINING_SETTINGS.fullmatch(k)}
    if changes.get("max_position_embeddings", 0) < then.get("max_position_embeddings", 0):
        changes.pop("max_position_embeddings", None)  # a run on shorter samples takes nothing away
    kept = dict(imported)
    if changes.keys() & {"rope_theta", "rope_scaling"}:
        kept.pop("rope_parameters", None)
        changes |= {name: now[name] for name in ("rope_theta", "rope_scaling")}
    return kept | changes | {"architectures": now["architectures"]}


def config_from_model(model: ModelConfig, vocab_size: int) -> dict[str, Any]:
    """In the spelling of transformers 4, which 5 reads too."""
    kind = model_type_of(model)
    config = {
        "model_type": kind,
        "vocab_size": vocab_size,
        "initializer_range": model.init_method_std,
        "tie_word_embeddings": not model.untie_embeddings_and_output_weights,
        **{theirs: getattr(model, ours) for theirs, (ours, _) in _FIELDS[kind].items()},
    }
    if kind == "gpt2":
        return config | {
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": "gelu_new" if model.openai_gelu else "gelu",
            "embd_pdrop": model.hidden_dropout,
        }
    if kind == "llama":
        scaling = _LLAMA3_ROPE | {"factor": float(model.rope_scaling_factor)}
        return config | {
            "architectures": ["LlamaForCausalLM"],
            "hidden_act": "silu",
            "attention_bias": model.add_bias_linear or model.add_qkv_bias,
            "rope_theta": float(model.rotary_base),
            "rope_scaling": scaling if model.use_rope_scaling else None,
        }
    head = "MegatronBertForPreTraining" if model.bert_binary_head else "MegatronBertForMaskedLM"
    return config | {"architectures": [head], "hidden_act": "gelu", "type_vocab_size": 2}
