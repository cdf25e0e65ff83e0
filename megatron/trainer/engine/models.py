"""Builds this rank's chunks of a GPT or BERT model, without allocating them."""

import math
from collections.abc import Callable

import torch
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

import fp8
from fp8.kernels.tensor_cores import target_of
from fp8.mcore import LayerBlocks, Links, block_spec
from fp8.mcore.blocks.activation import tanh_gelu
from fp8.mcore.layers.rotary import Rotary, Yarn
from fp8.mcore.models import BertModel, GPTModel, LanguageModel, Vocabulary
from fp8.scaling import DEFAULT_RECIPE
from megatron.trainer.cluster.device_paths import gemm_mode, make_recipe
from megatron.trainer.config.model import ModelConfig
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.engine import te_layers
from megatron.trainer.engine.adapters import attach_adapters
from megatron.trainer.model.layers import layers_of
from megatron.trainer.support.imports import compiling_at_first_call
from megatron.trainer.support.quiet import quiet_megatron

_GROUP_SCORE = "moe_router_group_score_topk"


def head_recipe(recipe: fp8.Recipe) -> fp8.Recipe:
    """Outside MXFP8 the logits' gradient needs E5M2's range, and no checkpoint holds a history for the head."""
    name = DEFAULT_RECIPE if recipe.scaling.delayed else recipe.name
    return fp8.Recipe(name, cache_weights=recipe.cache_weights)


def transformer_config(config: RunConfig, device: torch.device, has_fp8_gemms: bool) -> TransformerConfig:
    model, parallel, training = config.model, config.parallel, config.training
    dtype = torch.bfloat16 if config.precision.bf16 else torch.float32
    chunks = parallel.virtual_stages(model.num_layers)
    overlap = chunks is not None and parallel.overlap_p2p_comm
    full = training.recompute_granularity == "full"
    functions: dict[str, object] = {"activation_func": _activation(model)}
    if config.precision.uses_te and device.type == "cuda":
        functions |= te_layers.fusion_settings(model)
    windowed = [int(has_window) for has_window in model.windowed_layers]
    te_fp8 = config.precision.uses_te and has_fp8_gemms
    shared = TransformerConfig(
        num_layers=model.num_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.ffn_hidden_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_query_groups,
        kv_channels=model.kv_channels,
        normalization=model.normalization,
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.apply_layernorm_1p,
        gated_linear_unit=model.is_gated,
        softmax_scale=model.score_scale if model.multi_latent_attention else model.softmax_scale,
        attention_output_gate=model.attention_output_gate,
        add_bias_linear=model.add_bias_linear,
        add_qkv_bias=model.add_qkv_bias,
        attention_dropout=model.attention_dropout,
        hidden_dropout=model.hidden_dropout,
        window_size=model.window,
        window_attn_skip_freq=windowed if model.window_attn_skip_freq is not None else None,
        qk_layernorm=model.qk_layernorm,
        bf16=config.precision.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=chunks,
        num_layers_in_first_pipeline_stage=parallel.decoder_first_pipeline_num_layers,
        num_layers_in_last_pipeline_stage=parallel.decoder_last_pipeline_num_layers,
        pipeline_model_parallel_layout=_pipeline_layout(config),
        sequence_parallel=parallel.sequence_parallel,
        overlap_p2p_comm=overlap,
        batch_p2p_comm=not overlap,
        deallocate_pipeline_outputs=not overlap,  # for which later versions wait for each send
        recompute_granularity=training.recompute_granularity,
        recompute_method=training.recompute_method if full else None,
        recompute_num_layers=training.recompute_num_layers if full else None,
        bias_dropout_fusion=training.bias_dropout_fusion and device.type == "cuda",
        # Together these make Megatron's layers follow the default device, and leave their weights unwritten.
        use_cpu_initialization=True,
        perform_initialization=False,
        **functions,
        **(te_layers.fp8_settings(config.precision) if te_fp8 else {}),
        **(_expert_settings(config) if model.num_experts else {}),
    )
    vars(shared).update(_attributes(model))
    return shared


def _pipeline_layout(config: RunConfig) -> list[list[str]] | None:
    if config.parallel.pipeline_model_parallel_layout is None:
        return None
    chunks = [["decoder"] * size for size in config.parallel.chunk_sizes(config.model.num_layers)]
    chunks[0].insert(0, "embedding")
    chunks[-1].append("loss")
    return chunks


def _activation(model: ModelConfig) -> Callable[[Tensor], Tensor]:
    if model.swiglu:
        return nn.functional.silu
    if model.quick_geglu:
        return quick_gelu
    return tanh_gelu if model.openai_gelu or model.geglu else nn.functional.gelu


def _attributes(model: ModelConfig) -> dict[str, object]:
    """What modules look for on the config, but it has no field for, or takes only where Megatron's kernels would."""
    attributes: dict[str, object] = {
        "glu_linear_offset": model.glu_linear_offset,
        "activation_func_clamp_value": model.activation_func_clamp_value,
    }
    if model.has_yarn:
        attributes["yarn_rotary_scaling_factor"] = model.rotary_scaling_factor
        attributes["yarn_mscale"] = model.mscale
        attributes["yarn_mscale_all_dim"] = model.mscale_all_dim
    if model.num_experts:
        attributes[_GROUP_SCORE] = model.moe_router_group_score_topk
    return attributes


def _rotary(model: ModelConfig) -> Rotary | None:
    if not model.is_rotary:
        return None
    yarn = Yarn(
        stretch=model.rotary_scaling_factor,
        original_length=model.yarn_original_max_position_embeddings,
        fast_turns=model.yarn_beta_fast,
        slow_turns=model.yarn_beta_slow,
        rounds_bounds=model.yarn_correction_range_round_to_int,
    )
    return Rotary(
        width=model.rotated_width,
        base=model.rotary_base,
        llama_stretch=model.rope_scaling_factor if model.use_rope_scaling else None,
        linear_stretch=model.rotary_seq_len_interpolation_factor,
        yarn=yarn if model.has_yarn else None,
    )


def _expert_settings(config: RunConfig) -> dict[str, object]:
    model, balance = config.model, config.balance
    weights = balance.loss_weights
    # In BF16, the sigmoid scores of a token's best experts would often be equal.
    usual_dtype = "fp32" if model.moe_router_score_function == "sigmoid" else None
    kinds = [kind for kind in weights if kind != "z_loss"]
    return {
        **{
            name: value
            for name, value in vars(model).items()
            if name.startswith("moe_") and name != _GROUP_SCORE
        },
        "num_moe_experts": model.num_experts,
        "moe_layer_freq": model.expert_pattern,
        "moe_router_load_balancing_type": kinds,
        "moe_aux_loss_coeff": [weights[kind] for kind in kinds],
        "moe_z_loss_coeff": balance.moe_z_loss_coeff,
        "moe_router_bias_update_rate": balance.moe_router_bias_update_rate,
        "moe_router_dtype": balance.moe_router_dtype or usual_dtype,
        "expert_model_parallel_size": config.parallel.expert_model_parallel_size,
        "expert_tensor_parallel_size": config.parallel.expert_parts,
    }


def build_chunks(
    config: RunConfig, links: Links, vocab_size: int, device: torch.device
) -> list[LanguageModel]:
    """One model per virtual stage, on the meta device, with the GEMMs that the rank's `device` can run."""
    config = config.on_stage(links.pp.rank)
    precision = config.precision
    if precision.uses_te:
        te_layers.check(config, device)
    target = links.target or target_of(device)
    recipe = make_recipe(precision) if gemm_mode(precision, target) in ("native", "emulated") else None
    head = head_recipe(recipe) if recipe and precision.fp8_output_layer else None
    model = config.model
    vocabulary = Vocabulary(
        link=links.vocab,
        size=vocab_size,
        head_recipe=head,
        target=target,
        logit_dtype=torch.float32 if precision.widens_logits else None,
        dropout=0.0 if model.apply_residual_connection_post_layernorm else model.hidden_dropout,
        scale=math.sqrt(model.hidden_size) if model.scale_embeddings else 1.0,
        first_position=model.position_offset if model.position_embedding_type == "learned_absolute" else 0,
        token_types=model.token_types,
    )
    with quiet_megatron(), compiling_at_first_call():  # a config of megatron-core 0.21 imports more of it
        shared = transformer_config(config, device, has_fp8_gemms=recipe is not None)
    count = shared.virtual_pipeline_model_parallel_size
    chunks = []
    for vp_stage in range(count) if count else [None]:
        with quiet_megatron(), torch.device("meta"):
            spec = _layers(config, shared, links, recipe=recipe, vp_stage=vp_stage)
            chunks.append(_chunk(config, shared, links, spec=spec, vocabulary=vocabulary, vp_stage=vp_stage))
    attach_adapters(chunks, config, links, target=target, device=device)
    return chunks


def _layers(
    config: RunConfig,
    shared: TransformerConfig,
    links: Links,
    *,
    recipe: fp8.Recipe | None,
    vp_stage: int | None,
) -> ModuleSpec:
    model, precision = config.model, config.precision
    is_causal = model.family == "gpt"
    if precision.uses_te:
        return te_layers.block_spec(shared, causal=is_causal, vp_stage=vp_stage)
    plain = precision.plain_layers(model.num_layers)
    layers = [
        LayerBlocks(
            mixer=layer.mixer.kind,
            mlp=layer.mlp.kind,
            window=layer.mixer.window,
            mixer_options=layer.mixer.module_options(),
            has_output_norms=model.sandwich_norm,
            is_post_norm=model.apply_residual_connection_post_layernorm,
        )
        for layer in layers_of(model)
    ]
    return block_spec(
        shared,
        links,
        recipe,
        layers=layers[: model.num_layers],
        prediction_layers=layers[model.num_layers :],
        causal=is_causal,
        vp_stage=vp_stage,
        in_fp8=lambda number: number not in plain,
        fused=precision.fused_casts,
        rebuild_inputs=precision.recompute_linear_inputs,
        fp8_saved_activations=bool(precision.fp8_saved_activations),
        cache_weights=precision.fp8_weight_cache,
        projection_bias=model.add_proj_bias,
        mlp_tiles=config.training.mlp_tiles,
    )


def _chunk(
    config: RunConfig,
    shared: TransformerConfig,
    links: Links,
    *,
    spec: ModuleSpec,
    vocabulary: Vocabulary,
    vp_stage: int | None,
) -> LanguageModel:
    model = config.model
    last_vp_stage = (shared.virtual_pipeline_model_parallel_size or 1) - 1
    is_last = links.pp.rank == links.pp.size - 1 and vp_stage in (None, last_vp_stage)
    common = {
        "config": shared,
        "transformer_layer_spec": spec,
        "vocab_size": model.padded_vocab_size(vocabulary.size, links.vocab.size),
        "max_sequence_length": model.max_position_embeddings,
        "pre_process": links.pp.rank == 0 and vp_stage in (None, 0),
        "share_embeddings_and_output_weights": not model.untie_embeddings_and_output_weights,
        "position_embedding_type": "rope" if model.is_rotary else model.position_embedding_type,
        "vp_stage": vp_stage,
    }
    if model.family == "bert":
        return BertModel(
            vocabulary, _rotary(model), post_process=is_last, add_binary_head=model.bert_binary_head, **common
        )
    return GPTModel(vocabulary, _rotary(model), context=links.cp, post_process=is_last, **common)
