"""Running out of memory: seeing it coming, and saying what would help."""

import gc
import resource

import psutil
import torch

from fp8.comm.hosts import host_name
from megatron.trainer.cluster.ranks import Rank
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.support.errors import UserError

_LONG = 8192  # tokens of a sample on one rank, from which it is worth cutting further


def check_state_fits(state_bytes: int, config: RunConfig, rank: Rank) -> None:
    """Refuses, on all ranks, a model whose state alone cannot fit. Linux would kill a CPU rank without a word."""
    world = rank.links.world
    table = torch.zeros(world.size, 2, dtype=torch.int64, device=rank.device)
    on_gpu = rank.device.type == "cuda"
    free = torch.cuda.mem_get_info(rank.device)[0] if on_gpu else psutil.virtual_memory().available
    table[world.rank] = torch.tensor([state_bytes, free])
    rows = world.all_reduce_exact(table).tolist()
    hosts = world.transport.hosts
    for index, (needed, free) in enumerate(rows):
        if not on_gpu:  # a host's ranks share its memory
            needed = sum(own for (own, _), host in zip(rows, hosts, strict=True) if host == hosts[index])
        if needed > free:
            raise UserError(
                f"out of memory: weights, gradients and optimizer state need {needed / 1e9:.1f} GB on the "
                f"{'GPU' if on_gpu else 'host'} of rank {index}, which has {free / 1e9:.1f} GB free; try "
                + ", ".join(_smaller_state(config))
            )


def is_out_of_memory(error: BaseException) -> bool:
    signs = (
        "can't allocate memory",
        "Cannot allocate memory",
        "out of memory",
        "not enough memory",
        "bad_alloc",
    )
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        sign in str(error) for sign in signs
    )


def out_of_memory(config: RunConfig, stores_scores: bool) -> UserError:
    training = config.training
    advice = _smaller_activations(config)
    if config.chooses_recomputation:
        advice.insert(0, "a lower --memory-budget-gb")
    elif training.recompute_per_stage:
        advice.insert(0, "more layers in --recompute-per-stage")
    elif training.recompute_granularity != "full":
        place = 1 if training.micro_batch_size > 1 else 0  # a smaller micro-batch costs less time
        advice.insert(place, "--recompute-granularity full")
    sentences = [f"out of memory on the host {host_name()}"]
    if stores_scores:
        sentences.append(f"Unfused attention keeps a score for every pair of tokens{_way_to_fuse(config)}")
    sentences += [
        f"For smaller activations, try {', '.join(advice)}",
        f"For smaller weights and optimizer state, try {', '.join(_smaller_cache(config) + _smaller_state(config))}",
        "megatron-fp8 plan, given this run's flags, shows which is the larger",
    ]
    return UserError(". ".join(sentences))


def ways_to_save(config: RunConfig) -> list[str]:
    """Other than recomputation."""
    return _smaller_activations(config) + _smaller_cache(config) + _smaller_state(config)


def _way_to_fuse(config: RunConfig) -> str:
    if config.training.attention_backend in ("unfused", "local"):
        return ", so try --attention-backend auto first"
    if config.model.attention_dropout:
        return ", so try --attention-dropout 0 first"
    return ""


def _smaller_activations(config: RunConfig) -> list[str]:
    training, parallel, precision = config.training, config.parallel, config.precision
    ways = []
    if training.micro_batch_size > 1:
        ways.append(f"a --micro-batch-size below {training.micro_batch_size}")
    if config.rank_seq_length >= _LONG and config.model.family == "gpt" and not precision.uses_te:
        ways.append("a larger --context-parallel-size")
        if training.mlp_tiles == 1 and not config.model.num_experts:
            ways.append("--mlp-tiles 4")
    if parallel.tensor_model_parallel_size > 1 and not parallel.sequence_parallel:
        ways.append("--sequence-parallel")
    return [*ways, "a shorter --seq-length"]


def _smaller_cache(config: RunConfig) -> list[str]:
    precision = config.precision
    has_cache = precision.fp8_weight_cache and (precision.fp8_gemms or precision.fp8_opt_level == "O2")
    return ["--no-fp8-weight-cache"] if has_cache else []


def release_memory(device: torch.device) -> None:
    """After a model has been dropped, whose parts refer to each other."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(device: torch.device) -> int:
    """The most that this rank has held: of the GPU's memory, or resident in the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _smaller_state(config: RunConfig) -> list[str]:
    parallel = config.parallel
    ways = []
    if config.precision.fp8_opt_level != "O3":
        ways.append("--fp8-opt-level O3")
    if config.shards > 1 and not parallel.use_distributed_optimizer:
        ways.append("--use-distributed-optimizer")
    if config.shards > 1 and not parallel.use_megatron_fsdp:
        ways.append("--use-megatron-fsdp")
    if config.model.num_experts > parallel.expert_model_parallel_size:
        ways.append("a larger --expert-model-parallel-size")
    return [
        *ways,
        "or more ranks with a larger --tensor-model-parallel-size or --pipeline-model-parallel-size",
    ]
