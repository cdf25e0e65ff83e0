"""A LoRA step on this machine's CPU at O3, beside PEFT's in BF16: its time, and the process's peak memory.

Each side runs in a process of its own, on the same imported model, with adapters on all linears.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

_UNTIMED_STEPS = 2


class Job(NamedTuple):
    model: str
    rank: int
    samples: int
    length: int
    steps: int


class Result(NamedTuple):
    seconds: list[float]
    peak_bytes: float


def ours(job: Job, folder: Path, flags: str) -> Result:
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    words = (
        f"--fp8-opt-level O3 --lora-rank {job.rank} --mock-data --seq-length {job.length} --lr 1e-4 --num-workers 0 "
        f"--micro-batch-size {job.samples} --train-iters {job.steps} {flags}"
    )
    _command(
        "pretrain-gpt", "--pretrained-checkpoint", folder / "base", "--metrics-file", metrics, *words.split()
    )
    rows = [row for row in map(json.loads, metrics.read_text().splitlines()) if "step_seconds" in row]
    return Result([row["step_seconds"] for row in rows], rows[-1]["peak_memory_bytes"])


def with_peft(job: Job, adapters_in_fp32: bool) -> Result:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, torch_dtype=torch.bfloat16, use_cache=False
    )
    config = peft.LoraConfig(r=job.rank, lora_alpha=job.rank, target_modules="all-linear")
    model = peft.get_peft_model(base, config, autocast_adapter_dtype=adapters_in_fp32).train()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    seconds = []
    for _ in range(job.steps):
        tokens = torch.randint(base.config.vocab_size, (job.samples, job.length))
        began = time.perf_counter()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return Result(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def _command(*words: object) -> None:
    command = [sys.executable, "-m", "megatron.trainer.cli", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--samples", type=int, default=2)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    job = Job(**vars(parser.parse_args()))
    with tempfile.TemporaryDirectory() as name:
        _command("import", "--hf-model", job.model, "--save-dir", Path(name, "base"))
        results = {
            "ours": ours(job, Path(name), ""),
            "ours, without outlier channels": ours(job, Path(name), "--fp8-outlier-channels 0"),
        }
    for title, in_fp32 in (("PEFT", True), ("PEFT, with BF16 adapters", False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[title] = process.submit(with_peft, job, in_fp32).result()
    for title, (seconds, peak_bytes) in results.items():
        print(f"{title:<32}{statistics.median(seconds[_UNTIMED_STEPS:]):6.2f} s {peak_bytes / 1e9:6.2f} GB")


if __name__ == "__main__":
    main()
