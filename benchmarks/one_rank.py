"""What FP8 costs and saves on one CPU rank: step time beside stock Megatron Core and FP32, and peak memory."""

import argparse
import os

from benchmarks.steps import STOCK, measure

_WIDE = "--hidden-size 1024 --num-attention-heads 16"
_STEP = f"{_WIDE} --num-layers 1 --seq-length 512 --micro-batch-size 4"  # 2048 tokens
_150M = f"{_WIDE} --num-layers 12 --seq-length 32 --micro-batch-size 1 --global-batch-size 2"


def step_times(rounds: int) -> None:
    variants = {
        "FP32": "",
        "stock FP32": STOCK,
        "BF16": "--bf16",
        "stock BF16": f"--bf16 {STOCK}",
        **{f"O2 {name}": f"--fp8-opt-level O2 --fp8-recipe {name}" for name in ("tensorwise", "blockwise")},
        "O1 tensorwise": "--fp8-opt-level O1",
        "O1 tensorwise, casts not fused": "--fp8-opt-level O1 --no-fused-casts",
    }
    timings = measure(_STEP, variants, rounds)
    for name, timing in timings.items():
        print(
            f"{name:<32}{timing['seconds']:7.3f} s {timing['seconds'] / timings['FP32']['seconds']:6.2f}x FP32's time"
        )


def peak_memory() -> None:
    variants = [
        "--bf16",
        "--fp8-opt-level O2",
        "--fp8-opt-level O2 --no-fp8-weight-cache",
        "--fp8-opt-level O3",
    ]
    threads = len(os.sched_getaffinity(0))
    peaks = [measure(_150M, {flags: flags}, 1, threads=threads)[flags]["peak_bytes"] for flags in variants]
    for flags, peak in zip(variants, peaks, strict=True):
        print(f"{flags:<44}{peak / 1e9:6.2f} GB resident {peak / peaks[0]:6.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    step_times(args.rounds) if args.what == "time" else peak_memory()


if __name__ == "__main__":
    main()
