"""A plan as a table to read."""

from collections.abc import Callable, Mapping, Sequence

from fp8 import mesh
from megatron.trainer.config.resolving import resolve_run
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.plan.alternatives import Layout
from megatron.trainer.plan.choice import grid_in_words
from megatron.trainer.plan.cluster import Cluster
from megatron.trainer.plan.dry_run.trace import Trace
from megatron.trainer.plan.run import Plan, StagePlan
from megatron.trainer.support.errors import UserError
from megatron.trainer.support.units import format_bytes, format_count

Row = tuple[str, Callable[[Plan], str] | None]
_SAFE_HOST_LOAD = 0.7
_TIME_PARTS = {
    "compute": "compute",
    **{axis: f"waiting for {axis}" for axis in mesh.AXES},
    "host": "waiting for the host",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
}


def heading(config: RunConfig, vocab_size: int, cluster: Cluster, plan: Plan) -> str:
    model, training = config.model, config.training
    micro_batches = "1 micro-batch" if plan.micro_batches == 1 else f"{plan.micro_batches} micro-batches"
    lines = {
        "model": f"{model.family.upper()}, {format_count(plan.parameters)} parameters ({plan.parameters:,}): "
        f"{model.num_layers} layers, hidden {model.hidden_size}, vocabulary {vocab_size}",
        "cluster": f"{cluster.nodes} x {cluster.gpus_per_node} {cluster.gpu} of {cluster.gpu_memory_gb:g} GB; "
        f"{cluster.intra_node_bandwidth:g} GB/s per GPU within a host, "
        f"{cluster.inter_node_bandwidth:g} GB/s per host between them",
        "layout": _layout(config),
        "batch": f"{training.global_batch_size} samples of {model.seq_length} tokens, as {micro_batches} "
        f"of {training.micro_batch_size}; pipeline bubble {plan.bubble_fraction:.1%}",
    }
    return "\n".join(f"{label:<8} {text}" for label, text in lines.items())


def table(columns: Mapping[str, Plan], cluster: Cluster) -> str:
    sample = next(iter(columns.values()))
    rows: list[Row] = [
        ("memory of the fullest GPU", None),
        ("  parameters held", lambda plan: format_count(_fullest(plan).parameters)),
        ("  weights, gradients, optimizer", lambda plan: format_bytes(_fullest(plan).state_bytes)),
        ("    bytes per parameter, all GPUs", lambda plan: f"{plan.state_bytes_per_param:.2f}"),
        ("  cached FP8 weights", lambda plan: format_bytes(_fullest(plan).weight_cache_bytes)),
        ("  activations (estimate)", lambda plan: format_bytes(_fullest(plan).estimated_activation_bytes)),
        ("  scratch (estimate)", lambda plan: format_bytes(_fullest(plan).estimated_scratch_bytes)),
        ("  allocator's slack (estimate)", lambda plan: format_bytes(_fullest(plan).estimated_slack_bytes)),
        ("  CUDA and NCCL (estimate)", lambda plan: format_bytes(_fullest(plan).estimated_runtime_bytes)),
        ("  total (estimate)", lambda plan: format_bytes(plan.estimated_memory_bytes)),
        ("  fits (estimate)", lambda plan: "yes" if plan.estimated_to_fit else "NO"),
        ("sent in a step by all GPUs", None),
        *(row for link in sample.wire_bytes for row in _link_rows(link, cluster.nodes > 1)),
        (f"time (estimate, at {cluster.efficiency:.0%} of nominal)", None),
        *(_time_row(part) for part in _TIME_PARTS if part in sample.estimated_seconds),
        ("  step", lambda plan: f"{plan.estimated_step_seconds:.3g} s"),
        ("  host's time over the GPU's", lambda plan: f"{plan.estimated_host_load:.2f}"),
        ("  samples per second", lambda plan: f"{plan.estimated_samples_per_second:,.1f}"),
        ("  tokens per second per GPU", lambda plan: f"{plan.estimated_tokens_per_second_per_gpu:,.0f}"),
        *_whole_run_rows(sample),
    ]
    lines = [f"{'':<36}" + "".join(f"{title:>16}" for title in columns)]
    for label, cell in rows:
        cells = "" if cell is None else "".join(f"{cell(plan):>16}" for plan in columns.values())
        lines.append(f"{label:<36}{cells}".rstrip())
    return "\n".join(lines)


def host_advice(config: RunConfig, load: float) -> list[str]:
    """A paragraph, or none if the host has time to spare."""
    if load <= _SAFE_HOST_LOAD:
        return []
    micro_batches = config.micro_batches(config.training.global_batch_size)
    # Half as many micro-batches must still be whole, and keep a pipeline's bubble below a tenth.
    stages = config.parallel.pipeline_model_parallel_size
    can_double = micro_batches % 2 == 0 and micro_batches // 2 >= 9 * (stages - 1)
    ways = [
        "a larger --micro-batch-size" if can_double else "a larger --global-batch-size and --micro-batch-size"
    ]
    if config.parallel.tensor_model_parallel_size > 1:
        ways.append("a smaller --tensor-model-parallel-size")
    if micro_batches > 2 and _could_take_graphs(config):
        ways.append("--cuda-graph-impl local, which takes memory that is not counted here")
    verdict = "is the limit" if load > 1 else "is near its limit"
    return [
        f"The host {verdict}: by estimate it takes {load:.2f} times as long to queue a step as the GPU to run it.\n"
        f"Try {', or '.join(ways)}."
    ]


def trace_table(trace: Trace) -> str:
    layer = trace.layer
    operations = sorted(layer.by_operation.items(), key=lambda item: -item[1]["bytes"])
    rows = [
        ("one layer, forward and backward", ""),
        ("  GEMMs, collectives", f"{layer.gemms}, {layer.collectives}"),
        ("  other launches, their bytes", f"{layer.launches}, {format_bytes(layer.bytes)}"),
        *(
            (f"    {name}", f"{count['launches']}, {format_bytes(count['bytes'])}")
            for name, count in operations
        ),
        ("  Python calls, host syncs", f"{layer.python_calls:,}, {layer.host_syncs}"),
        ("the loss, bytes for each logit", f"{trace.loss_bytes_per_logit:.1f}"),
    ]
    for stage in trace.stages:
        rows += [
            (f"stage {stage.stage}", ""),
            ("  peak memory of tensors", format_bytes(stage.peak_memory_bytes)),
            ("  launches to reduce and update", f"{stage.update.launches:,}"),
        ]
        if stage.update.gemm_flops:
            rows.append(("  Muon's TFLOP on its busiest rank", f"{stage.update.gemm_flops / 1e12:.3g}"))
    lines = (f"{label:<36}{value:>16}".rstrip() for label, value in rows)
    return "\n".join(["Counted in a dry run of the given flags:", *lines])


def suggestions(layouts: Sequence[Layout]) -> str:
    if not layouts:
        return (
            "No layout that divides the model and --global-batch-size is estimated to fit; "
            "try more --nodes, --fp8-opt-level O3 or --no-fp8-weight-cache."
        )
    lines = ["The fastest layouts that fit (estimates), to use in place of the given layout's flags:"]
    for layout in layouts:
        plan = layout.plan
        lines.append(
            f"  {plan.estimated_step_seconds:.3g} s a step, {format_bytes(plan.estimated_memory_bytes)} per GPU\n"
            f"    {layout.flags}"
        )
    return "\n".join(lines)


def _layout(config: RunConfig) -> str:
    parallel = config.parallel
    parts = [grid_in_words(config)]
    if parallel.sequence_parallel:
        parts.append("sequence parallel")
    if config.model.num_experts:
        parts.append(f"experts over EP{parallel.expert_model_parallel_size} x TP{parallel.expert_parts}")
    if chunks := parallel.virtual_stages(config.model.num_layers):
        parts.append(f"{chunks} interleaved chunks")
    return ", ".join(parts)


def _could_take_graphs(config: RunConfig) -> bool:
    try:
        resolve_run({**config.given, "cuda_graph_impl": "local"}, config.world_size)
    except UserError:
        return False
    return config.training.cuda_graph_impl == "none"


def _whole_run_rows(sample: Plan) -> list[Row]:
    """Those for which the flags give a figure. Precision changes the figures, but not which there are."""
    figures: list[tuple[str, Callable[[Plan], float | None], Callable[[float], str]]] = [
        ("steps", lambda plan: plan.steps, "{:,}".format),
        (
            "days (estimate)",
            lambda plan: plan.estimated_days,
            lambda days: f"{days:,.{1 if days >= 1 else 3}f}",
        ),
        ("one checkpoint", _of_checkpoints("bytes_each"), format_bytes),
        ("checkpoints saved", _of_checkpoints("saved"), "{:,}".format),
        ("checkpoints kept", _of_checkpoints("kept"), "{:,}".format),
        ("disk at the end", _of_checkpoints("kept_bytes"), format_bytes),
        ("disk during a save, at most", _of_checkpoints("peak_bytes"), format_bytes),
        ("async save, a host (estimate)", lambda plan: plan.estimated_async_save_bytes, format_bytes),
    ]
    rows = [
        _figure_row(label, figure, to_text)
        for label, figure, to_text in figures
        if figure(sample) is not None
    ]
    return [("the whole run", None), *rows] if rows else []


def _of_checkpoints(name: str) -> Callable[[Plan], float | None]:
    return lambda plan: getattr(plan.checkpoints, name) if plan.checkpoints else None


def _figure_row(label: str, figure: Callable[[Plan], float | None], to_text: Callable[[float], str]) -> Row:
    return f"  {label}", lambda plan: to_text(figure(plan) or 0)


def _fullest(plan: Plan) -> StagePlan:
    return max(plan.stages, key=lambda stage: stage.total_bytes)


def _link_rows(link: str, several_hosts: bool) -> list[Row]:
    total: Row = (f"  {link}", lambda plan: format_bytes(plan.wire_bytes[link]))
    between: Row = ("    between hosts", lambda plan: format_bytes(plan.wire_bytes_between_hosts[link]))
    return [total, between] if several_hosts else [total]


def _time_row(part: str) -> Row:
    return f"  {_TIME_PARTS[part]}", lambda plan: f"{plan.estimated_seconds[part]:.3g} s"
