"""Trains small models on whatever device there is, and compares them with FP32 runs that were saved before."""

import argparse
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
from tests.gpu.cases import BASE, CASES, EARLIER_RUNS, MODELS, O3, TE
from tests.support.experts import UNEVEN, fix_routing
from tests.support.numerics import assert_same_direction
from tests.support.training import PP2, SP, TP2, call_with_trainer, first_batches, whole_tensors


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
    trainer.console.step = lambda row, *rest, **options: rows.append(row)
    trainer.run()
    return gradients, [row["lm_loss"] for row in rows]


def train(model, flags, folder=None):
    family, shape = MODELS[model]
    shape = shape.format(folder=folder)
    shared = f"--distributed-backend {dist.get_backend()}"
    with contextlib.redirect_stdout(io.StringIO()):
        return call_with_trainer(gradients_and_losses, f"{BASE} {shape} {shared} {flags}".split(), family)


def compare(folder, model, flags):
    (gradients, losses), (exact_gradients, exact_losses) = (
        train(model, flags, folder),
        torch.load(folder / model),
    )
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
    trainer.console.step = lambda row, *rest, **options: rows.append(row)
    trainer.console.say = lambda text: None
    trainer.run()
    return [row["lm_loss"] for row in rows]


def reason_to_skip(flags):
    recipe = next((name for name in ("blockwise", "mxfp8") if name in flags), "tensorwise")
    try:
        support = gemm_support("cuda" if torch.cuda.is_available() else "cpu", recipe)
    except ValueError:
        support = "absent"
    if recipe != "tensorwise" and support == "absent":
        return "this GPU lacks the recipe"
    if TE in flags and not (find_spec("transformer_engine") and torch.cuda.is_available()):
        return "it needs a GPU and Transformer Engine"
    needs_nccl = TP2 in flags and (TE in flags or "--cuda-graph-impl" in flags)
    return "it needs a GPU for each rank" if needs_nccl and dist.get_backend() != "nccl" else None


def join_ranks():
    # Ranks share a GPU over gloo only if there are too few for NCCL.
    backend = "nccl" if torch.cuda.device_count() >= int(os.environ.get("WORLD_SIZE", 1)) else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def save_references(folder, models):
    folder.mkdir(exist_ok=True)
    for model in models:
        for flags in EARLIER_RUNS.get(model, ()):
            call_with_trainer(losses_alone, f"{BASE} {flags.format(folder=folder)}".split(), "gpt")
        torch.save(train(model, "", folder), folder / model)


def outcome_of(check, *arguments):
    try:
        check(*arguments)
    except Exception:
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()
        return "FAILED\n" + traceback.format_exc(limit=-4)
    return "ok"


def outcomes(folder, group):
    for model, flags in CASES[group]:
        reason = reason_to_skip(flags)
        yield (
            f"{model} {flags}",
            f"skipped: {reason}" if reason else outcome_of(compare, folder, model, flags),
        )
    if group == "four":
        yield "resume", outcome_of(resume, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the FP32 runs")
    parser.add_argument("group", choices=["reference", *CASES], help="`reference` makes those runs")
    args = parser.parse_args()
    fix_routing(UNEVEN)
    join_ranks()
    failures = 0
    if args.group == "reference":
        save_references(args.folder, MODELS)
    else:
        for title, outcome in outcomes(args.folder, args.group):
            failed = outcome.startswith("FAILED")
            failures += failed
            if dist.get_rank() == 0 or failed:
                print(f"{title}: {outcome}", flush=True)
    dist.destroy_process_group()
    return failures


if __name__ == "__main__":
    with quiet_megatron():
        sys.exit(main())
