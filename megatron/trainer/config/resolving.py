"""From the fields that a user gave to a run's config: checked, complete and frozen."""

from megatron.trainer.config import checks
from megatron.trainer.config.flags import FlagDict, FlagValues, build
from megatron.trainer.config.idle import idle_flags
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.config.training import USUAL_EVAL_INTERVAL, USUAL_EVAL_ITERS
from megatron.trainer.support.errors import Problems


def resolve_run(values: FlagValues, world_size: int, inherited: frozenset[str] = frozenset()) -> RunConfig:
    """Refuses all that is wrong in one message. `inherited` names the values that the user did not type."""
    problems = Problems()
    parts: FlagDict = {}
    for name, kind in RunConfig.parts().items():
        with problems.collecting():
            parts[name] = build(kind, values)
    problems.raise_all()
    config = RunConfig(**parts, world_size=world_size, given=values, inherited=inherited, settings=values)
    with problems.collecting():
        _derive_across_parts(config)
    config.make_frozen()
    to_check = list(checks.ALWAYS)
    if not problems.found:
        to_check += checks.WITH_A_BATCH
    for check in to_check:
        with problems.collecting():
            check(config)
    problems.raise_all()
    return config.with_notices(*checks.warnings(config), *idle_flags(config))


def _derive_across_parts(config: RunConfig) -> None:
    """Sets the fields of one part that follow from another's. Each part has derived what it can by itself."""
    training = config.training
    parallel = config.parallel
    precision = config.precision
    parallel.fit_experts(config.model)
    training.tokens_per_sample = config.model.seq_length
    training.calculate_per_token_loss |= config.data.trains_on_chats or config.data.has_own_data
    if config.data.names_held_out_data and config.given.get("eval_iters") is None:
        training.eval_iters = USUAL_EVAL_ITERS
        if training.eval_interval is None and not training.evaluates_once:
            training.eval_interval = USUAL_EVAL_INTERVAL
    if config.tokenizer.tokenizer_type is None and config.tokenizer.vocab_file:  # Megatron-LM's defaults
        is_gpt = config.model.family == "gpt"
        config.tokenizer.tokenizer_type = "GPT2BPETokenizer" if is_gpt else "BertWordPieceLowerCase"
    if not training.global_batch_size:
        training.global_batch_size = training.micro_batch_size * config.data_parallel_size
    if config.has_long_sums(config.additions) and not config.drained_sum_bytes(of_experts=False):
        precision.main_grads_dtype = "fp32"
    if precision.fp8_opt_level and not config.given.get("fp8_comm"):
        if parallel.context_parallel_size > 1:
            precision.fp8_comm += ("cp",)
        if config.model.num_experts:
            precision.fp8_comm += ("ep",)
    parallel.use_distributed_optimizer |= precision.fp8_param_gather or parallel.fsdp_shards("optim")
    # Or a matrix's home would send its whole update to every data-parallel rank.
    parallel.use_distributed_optimizer |= config.optimizer.uses_muon
    if parallel.sequence_parallel and parallel.tensor_model_parallel_size == 1:
        parallel.sequence_parallel = False
        if "sequence_parallel" not in config.inherited:
            config.notices.append("--sequence-parallel has nothing to split at TP 1")
