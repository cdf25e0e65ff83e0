"""GPT-2."""

from megatron.trainer.config.model import ModelConfig
from megatron.trainer.families.family import Config, Family, Field, Settings
from megatron.trainer.families.llama import needs_whole_heads

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


def _read(config: Config) -> Settings:
    return {"openai_gelu": config["activation_function"] in TANH_GELUS}


def _write(model: ModelConfig) -> Config:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "activation_function": "gelu_new" if model.openai_gelu else "gelu",
        "embd_pdrop": model.hidden_dropout,
    }


GPT2 = Family(
    model_type="gpt2",
    base_prefix="transformer.",
    modules={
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
    fields={
        "n_layer": Field("num_layers", 12),
        "n_embd": Field("hidden_size", 768),
        "n_inner": Field("ffn_hidden_size", 0),
        "n_head": Field("num_attention_heads", 12),
        "n_positions": Field("max_position_embeddings", 1024),
        "layer_norm_epsilon": Field("norm_epsilon", 1e-5),
        "attn_pdrop": Field("attention_dropout", 0.1),
        "resid_pdrop": Field("hidden_dropout", 0.1),
    },
    fixed={
        "activation_function": (*TANH_GELUS, "gelu"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    is_tied=True,
    read=_read,
    also_read=("embd_pdrop",),
    write=_write,
    unmet_needs=needs_whole_heads,
    transposed=True,
    has_large_logits=True,  # about -100, where BF16 has steps of 0.5
    aliases={
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
)
