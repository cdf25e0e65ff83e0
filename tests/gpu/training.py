"""Trains small models on whatever device there is, and compares them with FP32 runs that were saved before.

Arguments: the folder of those runs, and a group of `CASES`, or `reference` to make them.
"""

import contextlib
import io
import os
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from fp8.gemm import gemm_support
from megatron.trainer.support.quiet import quiet_megatron
from tests.support.experts import BALANCED, EP2, UNEVEN, fix_routing
from tests.support.numerics import assert_same_direction
from tests.support.training import (
    INTERLEAVED,
    PP2,
    SP,
    TINY,
    TP2,
    call_with_trainer,
    first_batches,
    whole_tensors,
)

BASE = f"{TINY} --hidden-size 256 --seq-length 64 --train-iters 4 --lr 2e-4"
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 2"
# name: (family, flags)
MODELS = {
    "gpt": ("gpt", ""),
    "llama": ("gpt", LLAMA),
    "bert": ("bert", ""),
    "odd": ("gpt", "--seq-length 17"),
    "documents": ("gpt", "--reset-attention-mask --reset-position-ids"),
    "window": ("gpt", "--window-size 15,0"),
    "qwen3": (
        "gpt",
        # Two layers: over so few tokens, FP8's noise turns the gradients of deeper QK-norm gains too far.
        f"{LLAMA} --qk-layernorm --window-size 15,0 --window-attn-skip-freq 2 --seq-length-schedule 0:24 "
        "--num-layers 2",
    ),
    "experts": ("gpt", f"{LLAMA} --disable-bias-linear --num-experts 4 --moe-ffn-hidden-size 256 {BALANCED}"),
    "long": ("gpt", "--seq-length 1024 --num-layers 1 --global-batch-size 4"),  # whose GEMMs are split at TP2
}
RECIPES = [f"--fp8-recipe {name}" for name in ("tensorwise", "delayed", "rowwise", "blockwise", "mxfp8")]
O1, O2, O3 = (f"--fp8-opt-level O{level}" for level in (1, 2, 3))
CP2 = "--context-parallel-size 2"
OVERLAP = "--overlap-grad-reduce --overlap-param-gather"
CASES = {
    "alone": [
        *((model, flags) for model in MODELS for flags in ("--bf16", O3)),
        *((model, f"{O1} {recipe}") for model in ("gpt", "odd", "experts") for recipe in RECIPES),
        ("gpt", f"{O2} --no-fused-casts --main-grads-dtype fp8 --recompute-granularity full"),
        ("gpt", f"{O2} --fp8-output-layer"),
        ("llama", f"{O3} --mlp-tiles 2 --loss-tiles 3"),
        ("gpt", f"{O2} --fp8-format none"),
        *(
            [("gpt", f"{O2} --transformer-impl transformer_engine")]
            if find_spec("transformer_engine")
            else []
        ),
        # Last, since a capture that fails can spoil the process.
        *((model, f"{O3} --cuda-graph-impl local") for model in ("gpt", "llama")),
    ],
    "pair": [
        *(("gpt", f"{TP2} {SP} {O2} {recipe}") for recipe in RECIPES),
        ("gpt", f"{TP2} {O1}"),
        ("long", f"{TP2} {SP} {O3} --fp8-comm tp-gather"),
        ("gpt", f"{INTERLEAVED} {O1}"),
        ("gpt", f"{O3} {OVERLAP}"),
        ("gpt", f"{O3} --use-megatron-fsdp"),
        ("llama", f"{O3} --use-megatron-fsdp {RECIPES[3]} --recompute-granularity full"),
        *(("experts", f"{EP2} {O3} {OVERLAP} {recipe}") for recipe in (RECIPES[0], RECIPES[3])),
        *((model, f"{CP2} {O3} {OVERLAP} --loss-tiles 2") for model in ("documents", "qwen3")),
        ("gpt", f"{PP2} {O3} --cuda-graph-impl local"),
        *([("gpt", f"{TP2} {SP} {O3} --cuda-graph-impl local")] if torch.cuda.device_count() >= 2 else []),
    ],
    "four": [
        *((model, f"{TP2} {SP} {PP2} {O3} --recompute-linear-inputs") for model in ("gpt", "llama", "bert")),
        ("experts", f"{TP2} {SP} {EP2} {O3}"),
        ("llama", f"{O3} --use-megatron-fsdp --num-distributed-optimizer-instances 2"),
        ("qwen3", f"{TP2} {SP} {CP2} {O3} --recompute-activations"),
    ],
}


def gradients_and_losses(trainer):
    engine, rows = trainer.engine, []
    batches = first_batches(trainer)
    assert not [notice for notice in trainer.config.notices if "failed its check" in notice], (
        trainer.config.notices
    )
    engine.backward(batches, seed=0, iteration=0)
    gradients = whole_tensors(engine, lambda state: state.read_grad(state.owns).cpu())
    if engine.rank.device.type == "cuda" and dist.get_world_size() == 1 and not engine.state.routers:
        torch.cuda.set_sync_debug_mode("error")  # a dense model's passes must never wait for the GPU
        try:
            engine.backward(batches, seed=0, iteration=0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    trainer.console.step = lambda row, *rest: rows.append(row)
    trainer.run()
    return gradients, [row["lm_loss"] for row in rows]


def train(model, flags):
    family, shape = MODELS[model]
    shared = f"--distributed-backend {dist.get_backend()}"
    with contextlib.redirect_stdout(io.StringIO()):
        return call_with_trainer(gradients_and_losses, f"{BASE} {shape} {shared} {flags}".split(), family)


def compare(folder, model, flags):
    (gradients, losses), (exact_gradients, exact_losses) = train(model, flags), torch.load(folder / model)
    assert_same_direction(gradients, exact_gradients)
    torch.testing.assert_close(losses, exact_losses, rtol=0.01, atol=0)


def resume(folder):
    """With dropout, at the layout and level that keep the most state."""
    dropout = "--hidden-dropout 0.1 --attention-dropout 0.1"
    flags = f"{TP2} {SP} {PP2} {O3} --fp8-recipe delayed {dropout} --deterministic-mode"
    flags += " --reset-attention-mask --recompute-activations"  # which must draw the same dropout again
    saving = f"{flags} --save {folder}/saved --load {folder}/saved"
    whole, first, second = (
        call_with_trainer(
            losses_alone, f"{BASE} --distributed-backend {dist.get_backend()} {words}".split(), "gpt"
        )
        for words in (flags, f"{saving} --exit-interval 2", saving)
    )
    assert first + second == whole, (first, second, whole)


def losses_alone(trainer):
    rows = []
    trainer.console.step, trainer.console.say = lambda row, *rest: rows.append(row), lambda text: None
    trainer.run()
    return [row["lm_loss"] for row in rows]


def is_refused(flags):
    try:
        recipe = next((name for name in ("blockwise", "mxfp8") if name in flags), "tensorwise")
        support = gemm_support("cuda" if torch.cuda.is_available() else "cpu", recipe)
    except ValueError:
        return True
    return recipe == "mxfp8" and support == "absent"


def main(folder, group):
    fix_routing(UNEVEN)
    # Ranks share a GPU over gloo only if there are too few for NCCL.
    backend = "nccl" if torch.cuda.device_count() >= int(os.environ.get("WORLD_SIZE", 1)) else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if group == "reference":
        folder.mkdir()
        for model in MODELS:
            torch.save(train(model, ""), folder / model)
        return 0
    checks = {
        f"{model} {flags}": (compare, model, flags) for model, flags in CASES[group] if not is_refused(flags)
    }
    failures = 0
    for title, (check, *arguments) in {
        **checks,
        **({"resume": (resume,)} if group == "four" else {}),
    }.items():
        try:
            check(folder, *arguments)
            outcome = "ok"
        except Exception:
            from megatron.core import parallel_state

            parallel_state.destroy_model_parallel()
            outcome, failures = "FAILED\n" + traceback.format_exc(limit=-4), failures + 1
        if dist.get_rank() == 0 or outcome != "ok":
            print(f"{title}: {outcome}", flush=True)
    dist.destroy_process_group()
    return failures


if __name__ == "__main__":
    with quiet_megatron():
        sys.exit(main(Path(sys.argv[1]), sys.argv[2]))
