"""What a layer costs the host on simulated GPUs, beside stock Megatron Core with Transformer Engine.

    scripts/simulate_gpu.sh --no-values python -m benchmarks.host

Rank 0 of each job runs alone. A launch costs nothing there, so a real host is slower, and no figure is a GPU's.
"""

import argparse
import contextlib
import gc
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.lone_rank import DEVICE, lone_rank
from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.config.run_config import RunConfig
from megatron.trainer.support.imports import heavy_imports
from simulated_gpu.counts import counts

with heavy_imports():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    from benchmarks.stock import stock_config
    from fp8.kernels.dispatch import kernels_for
    from fp8.kernels.tensor_cores import target_of
    from megatron.trainer.cluster import ranks
    from megatron.trainer.engine.stepping import Engine

MODELS = {
    "13B": "--hidden-size 5120 --num-attention-heads 40 --seq-length 2048",
    "Llama-8B": (
        "--hidden-size 4096 --num-attention-heads 32 --seq-length 8192 --ffn-hidden-size 14336 --swiglu "
        "--group-query-attention --num-query-groups 8 --normalization RMSNorm --disable-bias-linear "
        "--position-embedding-type rope"
    ),
}
LAYOUTS = {
    "TP1": "",
    "TP2": "--tensor-model-parallel-size 2 --sequence-parallel",
}


class Precision(NamedTuple):
    flags: str
    stock_fields: dict[str, str]  # which give Transformer Engine the same GEMMs


# O3's links are those of the 13B script.
PRECISIONS = {
    "BF16": Precision("--bf16", {}),
    "FP8": Precision(
        "--fp8-opt-level O3 --fp8-comm tp-gather pp dp", {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
    ),
}
# The first of two stages has nothing after its layers.
LAYERS = 4
WORLD = 4
JOB = (
    f"--num-layers {2 * LAYERS} --pipeline-model-parallel-size 2 --micro-batch-size 1 --global-batch-size 16 "
    "--attention-dropout 0 --hidden-dropout 0 --train-iters 1 --lr 1e-4"
)
VOCABULARY = 1024


@dataclass
class Cost:
    """Of one layer, forward and backward, in a micro-batch that is neither a step's first nor its last."""

    host_ms: float = math.inf
    launches: float = 0  # apart from GEMMs, attention and NCCL
    gemms: float = 0
    transfers: float = 0
    events: float = 0
    kept_mb: float = 0  # for the backward pass


@dataclass
class Layers:
    block: TransformerBlock
    accumulating: Callable[[], contextlib.AbstractContextManager[None]]  # holds back the gradients' reduction


def our_layers(config: RunConfig) -> Layers:
    kernels_for(DEVICE).proves_at_first_use = False  # as after the trainer's own proofs
    links = ranks.make_links(config, DEVICE, target_of(DEVICE), hosts=[0] * WORLD)
    engine = Engine(config, ranks.Rank(DEVICE, "nccl", links), VOCABULARY, draw_weights=False)
    engine.reducer.begin_step((0, 0))

    @contextlib.contextmanager
    def accumulating() -> Iterator[None]:
        with engine.reducer.no_sync():
            yield
        links.ledger.take()

    return Layers(engine.chunks[0].decoder, accumulating)


def stock_layers(config: RunConfig, fp8_fields: dict[str, str]) -> Layers:
    """With the fusions that Megatron-LM turns on by default. Its overlap of TP's transfers needs real GPUs."""
    shared = stock_config(
        config,
        DEVICE,
        use_cpu_initialization=False,
        sequence_parallel=config.parallel.sequence_parallel,
        gradient_accumulation_fusion=True,
        bias_activation_fusion=True,
        apply_rope_fusion=config.model.position_embedding_type == "rope",
        **fp8_fields,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    spec = get_gpt_layer_with_transformer_engine_spec()
    block = TransformerBlock(shared, spec, post_process=False).to(DEVICE)
    reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, overlap_grad_reduce=True)
    return Layers(block, DistributedDataParallel(shared, reduction, block).no_sync)


def one_micro_batch(layers: Layers, x: Tensor, angles: Tensor | None) -> Cost:
    dy = x.clone()
    x = x.clone().requires_grad_()
    with layers.accumulating():
        allocated = torch.cuda.memory_allocated()
        before = counts()
        began = time.thread_time()
        y = layers.block(x, None, rotary_pos_emb=angles)
        seconds = time.thread_time() - began
        kept = torch.cuda.memory_allocated() - allocated
        began = time.thread_time()
        torch.autograd.backward(y, dy)
        seconds += time.thread_time() - began
        asked = counts().since(before)
    return Cost(
        host_ms=1e3 * seconds / LAYERS,
        launches=asked.launches / LAYERS,
        gemms=asked.gemms / LAYERS,
        transfers=asked.transfers / LAYERS,
        events=asked.events / LAYERS,
        kept_mb=kept / 1e6 / LAYERS,
    )


@contextlib.contextmanager
def job(model: str, layout: str, precision: str) -> Iterator[RunConfig]:
    gc.collect()  # the last job's layers
    torch.cuda.empty_cache()
    config = parse_run(
        f"{JOB} {MODELS[model]} {LAYOUTS[layout]} {PRECISIONS[precision].flags}".split(), "gpt", WORLD
    )
    ranks.make_groups(config)
    yield config
    parallel_state.destroy_model_parallel()


def inputs_of(config: RunConfig) -> tuple[Tensor, Tensor | None]:
    """A rank's tokens, and the angles of rotary positions."""
    shape = config.model
    angles = None
    if shape.position_embedding_type == "rope":
        angles = RotaryEmbedding(shape.kv_channels, rotary_percent=1.0)(shape.seq_length)
    tokens = shape.seq_length // config.parallel.tensor_model_parallel_size
    return torch.empty(tokens, 1, shape.hidden_size, dtype=torch.bfloat16, device=DEVICE), angles


def compare(model: str, layout: str, precision: str, rounds: int) -> dict[str, Cost]:
    """The two take turns, and the fastest round of each counts."""
    with job(model, layout, precision) as config:
        peers = {
            "ours": our_layers(config),
            "Transformer Engine": stock_layers(config, PRECISIONS[precision].stock_fields),
        }
        inputs = inputs_of(config)
        best = {name: Cost() for name in peers}
        for number in range(-3, rounds):  # the first ones compile, and cast the weights
            for name, layers in peers.items():
                cost = one_micro_batch(layers, *inputs)
                if number >= 0 and cost.host_ms < best[name].host_ms:
                    best[name] = cost
    return best


def print_costs(title: str, costs: dict[str, Cost]) -> None:
    for name, cost in costs.items():
        print(
            f"{title:<20}{name:<20}{cost.host_ms:8.2f}{cost.launches:10.1f}{cost.gemms:7.0f}"
            f"{cost.transfers:11.0f}{cost.events:8.0f}{cost.kept_mb:9.0f}"
        )
    ours, theirs = costs.values()
    print(f"{title:<20}{'ours over theirs':<20}{ours.host_ms / theirs.host_ms:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--rounds", type=int, default=200, help="timed micro-batches; the fastest counts")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; one layer, forward and backward")
    print(f"{'':<40}{'host ms':>8}{'launches':>10}{'GEMMs':>7}{'transfers':>11}{'events':>8}{'kept MB':>9}")
    figures = {}
    for model in args.models:
        for layout in args.layouts:
            for precision in args.precisions:
                title = f"{model} {layout} {precision}"
                costs = compare(model, layout, precision, args.rounds)
                print_costs(title, costs)
                figures[title] = {name: asdict(cost) for name, cost in costs.items()}
    if args.json:
        args.json.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    with lone_rank(0, WORLD):
        main()
