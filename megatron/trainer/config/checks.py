"""What the parts of a run's config must agree on. Each check raises a `UserError` with all that it finds."""

from megatron.trainer.config import recomputation
from megatron.trainer.config.flags import flag_name
from megatron.trainer.config.optimizer import MUON_FLAG
from megatron.trainer.config.parallel import EP_FLAG, ETP_FLAG, FSDP_FLAG, INSTANCES_FLAG, PP_FLAG
from megatron.trainer.config.run_config import MOST_ACCUMULATIONS, RunConfig
from megatron.trainer.support.errors import Problems, UserError
from megatron.trainer.support.messages import WarningText

_MOST_MICRO_BATCH_TOKENS = 2**24
_MOST_BATCH_TOKENS = 2**31
_NOT_IN_GRAPHS = (
    "qk_layernorm",
    "num_experts",
    "multi_latent_attention",
    "experimental_attention_variant",
    "mtp_num_layers",
    "sandwich_norm",
    "apply_residual_connection_post_layernorm",
    "window_rotary_base",
)


def _check_layout(config: RunConfig) -> None:
    config.parallel.check(config.model)


def _check_pairs(config: RunConfig) -> None:
    model = config.model
    training = config.training
    parallel = config.parallel
    problems = Problems()
    has_length = training.train_iters or training.train_samples or training.train_epochs
    if has_length and not training.skip_train and config.schedule.lr is None:
        problems.add("the run has no learning rate; give --lr, for example 1.5e-4")
    is_sharded = parallel.use_distributed_optimizer or config.precision.fp8_param_gather
    if parallel.overlap_param_gather and not is_sharded:
        problems.add("--overlap-param-gather has nothing to gather without --use-distributed-optimizer")
    if config.precision.uses_te:
        if model.add_proj_bias or parallel.context_parallel_size > 1 or training.mlp_tiles > 1:
            problems.add(
                "--add-proj-bias, --context-parallel-size and --mlp-tiles need --transformer-impl local"
            )
        if config.chooses_recomputation:
            problems.add(
                "--recompute-granularity auto needs --transformer-impl local, whose layers a dry run can step"
            )
    is_bert = model.family == "bert"
    if is_bert and config.data.sft:
        problems.add("--sft is for GPT")
    if is_bert and (training.seq_length_schedule or (training.loss_tiles or 1) > 1):
        problems.add("--seq-length-schedule and --loss-tiles are for GPT")
    if training.longest_piece() > model.seq_length:
        problems.add(
            f"--seq-length-schedule goes beyond --seq-length {model.seq_length}; raise that to the last length"
        )
    if model.has_sinks and model.attention_dropout:
        problems.add("--softmax-type learnable needs --attention-dropout 0")
    problems.raise_all()


def _check_graphs(config: RunConfig) -> None:
    if config.training.cuda_graph_impl == "none":
        return
    model = config.model
    precision = config.precision
    parallel = config.parallel
    needs = []
    if not (precision.has_fusable_layers and precision.fused_casts):
        needs.append("our own FP8 or BF16 layers, fused")
    if not precision.fp8_weight_cache:
        needs.append("cached FP8 weights")
    if precision.main_grads_dtype == "fp8":
        needs.append("a --main-grads-dtype other than fp8")
    if model.attention_dropout or model.hidden_dropout:
        needs.append("--attention-dropout 0 and --hidden-dropout 0")
    if model.apply_layernorm_1p:
        needs.append("norms without --apply-layernorm-1p")
    needs += [f"no {flag_name(name)}" for name in _NOT_IN_GRAPHS if getattr(model, name)]
    if model.has_sinks:
        needs.append("no --softmax-type learnable")
    if config.tuning.lora_rank:
        needs.append("no --lora-rank")
    if parallel.fsdp_shards("grads"):
        needs.append(f"no {FSDP_FLAG}")
    stages = range(parallel.pipeline_model_parallel_size)
    if any(config.on_stage(stage).training.recompute_granularity for stage in stages):
        needs.append("no recomputation")
    if model.family != "gpt" or config.has_documents:
        needs.append("a GPT without --reset-attention-mask, conversations (--sft) or --seq-length-schedule")
    if parallel.context_parallel_size > 1 or config.training.mlp_tiles > 1:
        needs.append("neither --context-parallel-size nor --mlp-tiles")
    if parallel.tensor_model_parallel_size > 1 and parallel.distributed_backend == "gloo":
        needs.append("NCCL between TP ranks")
    if needs:
        raise UserError(f"--cuda-graph-impl local needs {'; '.join(needs)}")


def _check_batches(config: RunConfig) -> None:
    training = config.training
    _limit_tokens(config, "--micro-batch-size", training.micro_batch_size, _MOST_MICRO_BATCH_TOKENS)
    _limit_tokens(config, "--global-batch-size", config.largest_batch, _MOST_BATCH_TOKENS)
    unit = training.micro_batch_size * config.data_parallel_size
    factors = (
        f"--micro-batch-size {training.micro_batch_size} x {config.data_parallel_size} data-parallel ranks"
    )
    if config.parallel.virtual_stages(config.model.num_layers):
        stages = config.parallel.pipeline_model_parallel_size
        unit *= stages
        factors += f" x {PP_FLAG} {stages}, as interleaving needs"
    ramp = "--step-batch-size-schedule's" if training.step_batch_size_schedule else "--rampup-batch-size's"
    for size in reversed(training.batch_sizes()):
        if size % unit:
            name = "--global-batch-size" if size == training.global_batch_size else ramp
            raise UserError(
                f"{name} {size} is not divisible by {factors}; {-(-size // unit) * unit} would work"
            )


def _limit_tokens(config: RunConfig, flag: str, samples: int, most_tokens: int) -> None:
    if samples * config.model.seq_length > most_tokens:
        raise UserError(
            f"{flag} {samples} x --seq-length {config.model.seq_length} is over the limit of "
            f"{most_tokens:,} tokens; the batch size counts samples"
        )


def _check_recomputation(config: RunConfig) -> None:
    training = config.training
    if training.recompute_per_stage:
        recomputation.check_words(training.recompute_per_stage, config.chunk_layers)
    elif training.recompute_granularity == "full" and training.recompute_method == "uniform":
        for layers in config.parallel.chunk_sizes(config.model.num_layers):
            if layers % training.recompute_num_layers:
                raise UserError(
                    f"--recompute-num-layers {training.recompute_num_layers} does not divide the "
                    f"{layers} layers that a stage runs at a time; 1 would work"
                )


def _check_experts(config: RunConfig) -> None:
    if not config.model.num_experts:
        return
    parallel = config.parallel
    tp = parallel.tensor_model_parallel_size
    stage_ranks = config.shards * tp
    problems = Problems()
    if stage_ranks % parallel.expert_ranks:
        problems.add(
            f"{EP_FLAG} {parallel.expert_model_parallel_size} x {ETP_FLAG} {parallel.expert_parts} does not divide "
            f"the {stage_ranks} ranks of a pipeline stage; launch a multiple of "
            f"{parallel.expert_ranks * parallel.pipeline_model_parallel_size} ranks, or lower those sizes"
        )
    if tp > 1 and not parallel.sequence_parallel:
        problems.add("under TP, --num-experts needs --sequence-parallel, which gives each token to one rank")
    if config.precision.uses_te:
        problems.add("--num-experts needs --transformer-impl local")
    if config.training.mlp_tiles > 1:
        problems.add("--mlp-tiles is for dense models; with --num-experts, use --recompute-granularity")
    if config.checkpoint.save and config.checkpoint.ckpt_format == "torch" and parallel.expert_parts != tp:
        problems.add(
            f"--ckpt-format torch has a file for each TP rank, so it needs {ETP_FLAG} {tp}; use torch_dist"
        )
    problems.raise_all()


def _check_sharding(config: RunConfig) -> None:
    parallel = config.parallel
    instances = parallel.num_distributed_optimizer_instances
    problems = Problems()
    if instances > 1 and not parallel.use_distributed_optimizer:
        problems.add(f"{INSTANCES_FLAG} {instances} needs --use-distributed-optimizer or {FSDP_FLAG}")
    if config.shards % instances:
        problems.add(f"{INSTANCES_FLAG} {instances} does not divide the {config.shards} data-parallel ranks")
    if config.model.num_experts and config.expert_shards % instances:
        problems.add(
            f"{INSTANCES_FLAG} {instances} does not divide the {config.expert_shards} ranks that hold each expert; "
            f"lower it, or {EP_FLAG}"
        )
    if parallel.fsdp_shards("grads"):
        if config.precision.uses_te:
            problems.add(f"{FSDP_FLAG} needs --transformer-impl local")
        if config.precision.main_grads_dtype == "fp8":
            problems.add(
                f"{FSDP_FLAG} sums each rank's share of the gradients in FP32; drop --main-grads-dtype fp8"
            )
    problems.raise_all()


def _check_tuning(config: RunConfig) -> None:
    freezing_flag = config.tuning.freezing_flag
    if freezing_flag is None:
        return
    problems = Problems()
    if config.precision.uses_te:
        problems.add(f"{freezing_flag} needs --transformer-impl local")
    if config.tuning.lora_rank and config.optimizer.uses_muon:
        problems.add(f"{MUON_FLAG} updates the linears, which --lora-rank freezes; give --optimizer adam")
    if config.checkpoint.ckpt_format == "torch":
        problems.add(f"{freezing_flag} saves only a part of the model, which needs --ckpt-format torch_dist")
    problems.raise_all()


ALWAYS = (_check_layout, _check_pairs, _check_graphs, _check_tuning)
# These need the data-parallel size and the batch, which a wrong number of ranks leaves unknown.
WITH_A_BATCH = (_check_batches, _check_recomputation, _check_experts, _check_sharding)


def warnings(config: RunConfig) -> list[str]:
    """About what is allowed, but may cost memory or loss. `config` has passed the checks."""
    found = []
    backend = config.training.attention_backend
    if backend in ("unfused", "local"):
        found.append(
            f"--attention-backend {backend} keeps every score matrix for backward; plan counts those only with --trace"
        )
    additions = config.training.mlp_tiles
    reduces_each_micro_batch = (
        config.parallel.fsdp_shards("grads") and config.owners(bool(config.model.num_experts)) > 1
    )
    if not reduces_each_micro_batch:
        additions *= config.micro_batches(config.largest_batch)
    dtype = str(config.precision.main_grads_dtype)
    if additions > MOST_ACCUMULATIONS[dtype] and not config.has_long_sums(additions):
        wider = next(name for name, limit in MOST_ACCUMULATIONS.items() if additions <= limit)
        found.append(
            WarningText(
                f"--main-grads-dtype {dtype} rounds the gradient {additions} times a step, and above "
                f"{MOST_ACCUMULATIONS[dtype]} that noise can cost loss; use {wider}, or larger micro-batches"
            )
        )
    return found
