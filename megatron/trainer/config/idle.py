"""Notices for flags that were given but need another one to have any effect."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron.trainer.config.architecture.mixers import DELTA_NET_FIELDS, LATENT_FIELDS
from megatron.trainer.config.architecture.positions import ROTARY_FIELDS, YARN_FIELDS
from megatron.trainer.config.data import SENTENCEPIECE_TYPES, TOKENIZER_INPUTS
from megatron.trainer.config.optimizer import MUON_FLAG
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.settings import SETTINGS

_EXPERT_FIELDS = [name for name in SETTINGS if name.startswith("moe_")]


class _Lack(NamedTuple):
    """Something that the run does not have, and the fields that have no effect without it."""

    what: str
    fields: Sequence[str]


def idle_flags(config: RunConfig) -> list[str]:
    typed = {name: value for name, value in config.given.items() if name not in config.inherited}
    lacks = [
        *_precision_lacks(config),
        *_model_lacks(config),
        *_training_lacks(config),
        *_output_lacks(config),
        *_data_lacks(config),
    ]
    notices = [
        f"{SETTINGS[name].flag} has no effect without {lack.what}"
        for lack in lacks
        for name in lack.fields
        if name in typed and typed[name] != SETTINGS[name].default
    ]
    return [*notices, *_idle_links(config), *_other_notices(config)]


def _precision_lacks(config: RunConfig) -> Iterator[_Lack]:
    precision = config.precision
    if not (precision.fp8_gemms or precision.fp8_param_gather):
        yield _Lack("--fp8-format", ["fp8_recipe", "first_last_layers_bf16"])
    if not precision.scaling.delayed:
        yield _Lack("--fp8-recipe delayed", ["fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo"])
    if not precision.fp8_gemms or precision.uses_te:
        yield _Lack("our own FP8 GEMMs", ["recompute_linear_inputs", "fp8_outlier_channels"])
    has_fused_fp8 = precision.fp8_gemms and precision.fused_casts and config.training.mlp_tiles == 1
    if precision.fp8_saved_activations and not has_fused_fp8:
        yield _Lack("FP8 GEMMs, with neither --no-fused-casts nor --mlp-tiles", ["fp8_saved_activations"])
    if not precision.has_fusable_layers:
        yield _Lack("our own FP8 or BF16 layers", ["fused_casts"])
    if not precision.fp8_gemms:
        yield _Lack("--fp8-format", ["fp8_output_layer"])
    if not precision.uses_fp8:
        yield _Lack("anything in FP8", ["fp8_stats_interval", "fp8_weight_cache"])
    if not precision.first_last_layers_bf16:
        yield _Lack("--first-last-layers-bf16", ["num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"])


def _model_lacks(config: RunConfig) -> Iterator[_Lack]:
    """Of the model and its layout."""
    model = config.model
    parallel = config.parallel
    if not model.is_rotary:
        yield _Lack(
            "--position-embedding-type rope",
            [*ROTARY_FIELDS, *(["rope_type"] if model.rope_type == "yarn" else [])],
        )
    if model.position_embedding_type != "learned_absolute":
        yield _Lack("learned positions", ["position_offset"])
    if not model.asks_for_yarn:
        yield _Lack("--position-embedding-type yarn", ["rotary_scaling_factor", *YARN_FIELDS])
    elif not model.has_yarn:
        yield _Lack("a --rotary-scaling-factor above 1", YARN_FIELDS)
    if not model.multi_latent_attention:
        yield _Lack("--multi-latent-attention", LATENT_FIELDS)
    if not model.experimental_attention_variant:
        yield _Lack("--experimental-attention-variant", DELTA_NET_FIELDS)
    if not model.mtp_num_layers:
        yield _Lack("--mtp-num-layers", ["mtp_loss_scaling_factor"])
    if not model.num_experts:
        yield _Lack("--num-experts", _EXPERT_FIELDS)
    if not model.num_experts and parallel.expert_parts > 1:
        yield _Lack("--num-experts", ["expert_tensor_parallel_size"])
    if not model.moe_router_enable_expert_bias:
        yield _Lack("--moe-router-enable-expert-bias", ["moe_router_bias_update_rate"])
    if not model.moe_router_group_topk:
        yield _Lack("--moe-router-group-topk", ["moe_router_num_groups", "moe_router_group_score_topk"])
    if model.moe_router_score_function != "softmax":
        yield _Lack("softmax scores", ["moe_router_pre_softmax"])
    if not model.moe_shared_expert_intermediate_size:
        yield _Lack("--moe-shared-expert-intermediate-size", ["moe_shared_expert_gate"])
    if not parallel.use_megatron_fsdp and parallel.data_parallel_sharding_strategy != "no_shard":
        yield _Lack("--use-megatron-fsdp", ["data_parallel_sharding_strategy"])
    if not model.window:
        yield _Lack("--window-size", ["window_attn_skip_freq", "window_rotary_base"])
    if not model.use_rope_scaling:
        yield _Lack("--use-rope-scaling", ["rope_scaling_factor"])
    if model.family != "bert":
        yield _Lack(
            "pretrain_bert.py", ["mask_prob", "short_seq_prob", "bert_binary_head", "num_token_types"]
        )


def _training_lacks(config: RunConfig) -> Iterator[_Lack]:
    training = config.training
    schedule = config.schedule
    if not config.optimizer.uses_muon:
        yield _Lack(MUON_FLAG, [name for name in SETTINGS if "muon" in name])
    elif not config.model.multi_latent_attention:
        yield _Lack("--multi-latent-attention", ["muon_split_mla_qkv"])
    if training.recompute_granularity != "full":
        yield _Lack("--recompute-granularity full", ["recompute_method", "recompute_num_layers"])
    if training.recompute_granularity != "auto":
        yield _Lack("--recompute-granularity auto", ["memory_budget_gb"])
    if not (training.eval_iters or training.full_validation):
        yield _Lack("--eval-iters above 0", ["eval_interval"])
    if schedule.lr_decay_style != "WSD":
        yield _Lack(
            "--lr-decay-style WSD", ["lr_wsd_decay_style", "lr_wsd_decay_iters", "lr_wsd_decay_samples"]
        )
    if config.micro_batches(training.global_batch_size) < 3:
        yield _Lack("three micro-batches a step", ["cuda_graph_impl"])
    if schedule.lr_decay_style == "constant":
        yield _Lack("a rate that decays", ["min_lr", "decoupled_min_lr"])
    if schedule.decoupled_lr is None:
        yield _Lack("--decoupled-lr", ["decoupled_min_lr"])
    if not (schedule.lr_warmup_iters or schedule.lr_warmup_samples or schedule.lr_warmup_fraction):
        yield _Lack("a warm-up", ["lr_warmup_init"])


def _output_lacks(config: RunConfig) -> Iterator[_Lack]:
    """Of checkpoints and logs."""
    checkpoint = config.checkpoint
    logging = config.logging
    if not checkpoint.save:
        yield _Lack(
            "--save", ["save_interval", "async_save", "keep_last_checkpoints", "save_retain_interval"]
        )
        yield _Lack("--save", ["no_save_optim", "ckpt_format"])
    if not checkpoint.load:
        yield _Lack("--load", ["no_load_optim", "no_load_rng"])
        yield _Lack("--load", ["override_opt_param_scheduler", "use_checkpoint_opt_param_scheduler"])
    if not (checkpoint.load or checkpoint.pretrained_checkpoint):
        yield _Lack("a checkpoint", ["override_checkpoint_args"])
    if not logging.wandb_project:
        yield _Lack("--wandb-project", ["wandb_exp_name", "wandb_entity", "wandb_save_dir"])
    if not (logging.wandb_project or logging.tensorboard_dir):
        yield _Lack("--tensorboard-dir", ["tensorboard_log_interval"])
    if not logging.profile:
        yield _Lack(
            "--profile", ["profile_step_start", "profile_step_end", "profile_ranks", "use_pytorch_profiler"]
        )


def _data_lacks(config: RunConfig) -> Iterator[_Lack]:
    kind = config.tokenizer.tokenizer_type
    if config.data.mock_data:
        yield _Lack("real data", ["split", "data_cache_path"])
    if kind is not None:
        unread = {name for names in TOKENIZER_INPUTS.values() for name in names} - set(TOKENIZER_INPUTS[kind])
        yield _Lack(f"another --tokenizer-type than {kind}", sorted(unread))
    if kind not in SENTENCEPIECE_TYPES:
        yield _Lack("a SentencePiece tokenizer", ["append_special_tokens"])
    if kind != "HuggingFaceTokenizer" and config.tokenizer.tokenizer_hf_include_special_tokens:
        yield _Lack("a Hugging Face tokenizer", ["tokenizer_hf_include_special_tokens"])


def _idle_links(config: RunConfig) -> Iterator[str]:
    links = config.precision.fp8_links
    parallel = config.parallel
    has_no_gathers = parallel.tensor_model_parallel_size > 1 and not parallel.sequence_parallel
    if has_no_gathers and "tp-gather" in links and "tp" not in links:
        yield "--fp8-comm tp-gather has no effect without --sequence-parallel, which makes the gathers"
    if "cp" in links and parallel.context_parallel_size == 1:
        yield "--fp8-comm cp has no effect without --context-parallel-size"
    if not config.model.num_experts and any(link.startswith("ep") for link in links):
        yield "--fp8-comm ep has no effect without --num-experts"


def _other_notices(config: RunConfig) -> Iterator[str]:
    model = config.model
    training = config.training
    is_balanced = config.balance.has_balancing_loss or model.moe_router_enable_expert_bias
    if model.num_experts > model.moe_router_topk and not (is_balanced or training.skip_train):
        notice = "nothing evens out the experts' load; --moe-aux-loss-coeff 0.01 is usual for a new model"
        if config.checkpoint.pretrained_checkpoint or config.checkpoint.finetune:
            notice += ". An import's router_aux_loss_coef is not applied, as by default in transformers"
        yield notice
    optimizer = config.optimizer
    is_unscaled = optimizer.muon_scale_mode == "spectral" and "muon_extra_scale_factor" not in config.given
    if optimizer.uses_muon and is_unscaled and not training.skip_train:
        yield "Muon's steps are about five times AdamW's at the same --lr; --muon-extra-scale-factor 0.2 evens that"
    if model.position_embedding_type == "yarn" and not model.has_yarn:
        yield "--position-embedding-type yarn is plain rope without a --rotary-scaling-factor above 1"
    if training.recompute_per_stage and training.recompute_granularity:
        yield "--recompute-granularity has no effect beside --recompute-per-stage"
