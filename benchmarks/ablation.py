"""Trains one small GPT in BF16 and with each part of FP8, on the same seeds and data, and compares the runs.

Every run has eight ranks, TP2 x PP2 x DP2. Flags that are not listed here go to the trainer. Run it again with
the same arguments to go on after an interruption.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from megatron.trainer import cli
from megatron.trainer.errors import UserError

VARIANTS = {
    "bf16": "--bf16",
    "gemms": "--bf16 --fp8-format hybrid",
    "tp-link": "--bf16 --fp8-comm tp",
    "pp-link": "--bf16 --fp8-comm pp",
    "dp-link": "--bf16 --fp8-comm dp",
    "O1": "--fp8-opt-level O1",
    "O2": "--fp8-opt-level O2",
    "O3": "--fp8-opt-level O3",
    "O3-fp8-grads": "--fp8-opt-level O3 --main-grads-dtype fp8",
}
_RUN = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --micro-batch-size 4 "
    "--global-batch-size 16 --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 "
    "--adam-beta2 0.95 --weight-decay 0.1 --attention-dropout 0 --hidden-dropout 0 --split 95,5 --eval-iters 30 "
    "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
    "--use-distributed-optimizer --log-interval 100 --save-interval 100 --keep-last-checkpoints 2"
)
_LAUNCH = "-m megatron.trainer.launch --standalone --local-addr 127.0.0.1 --nproc-per-node 8"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--vocab-size", type=int, default=1024)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    args, extra = parser.parse_known_args(argv)
    flags = [
        *_RUN.split(),
        "--train-iters",
        str(args.steps),
        "--eval-interval",
        str(-(-args.steps // 6)),
        *extra,
    ]
    _require_same_settings(args.out, [str(args.corpus.resolve()), args.vocab_size, *flags])
    flags += _prepare_data(args.corpus, args.out, args.vocab_size)
    files = []
    for seed in range(1, args.seeds + 1):
        for name in args.variants:
            files.append(args.out / f"{name}.seed{seed}.jsonl")
            if not _is_finished(files[-1], args.steps):
                print(f"\n{name}, seed {seed}", flush=True)
                _train([*flags, *VARIANTS[name].split(), "--seed", str(seed)], files[-1], args.steps)
    for page in ("ablation.html", "ablation.png"):
        cli.main(["compare", *map(str, files), "--output", str(args.out / page)])


def _require_same_settings(folder: Path, settings: list[object]) -> None:
    record = folder / "settings.json"
    if record.exists() and json.loads(record.read_text()) != settings:
        raise UserError(
            f"--out {folder} holds runs with another corpus or other flags; choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(settings))


def _prepare_data(corpus: Path, folder: Path, vocab_size: int) -> list[str]:
    model, prefix = folder / "tokenizer.model", folder / "corpus_text_document"
    tokenizer = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", str(model)]
    if not model.exists():
        cli.main(
            [
                "train-tokenizer",
                "--input",
                str(corpus),
                "--vocab-size",
                str(vocab_size),
                "--output",
                str(model),
            ]
        )
    if not prefix.with_suffix(".idx").exists():
        cli.main(
            [
                "preprocess",
                "--input",
                str(corpus),
                "--output-prefix",
                str(folder / "corpus"),
                "--append-eod",
                *tokenizer,
            ]
        )
    return ["--data-path", str(prefix), *tokenizer]


def _is_finished(metrics: Path, steps: int) -> bool:
    with contextlib.suppress(OSError, ValueError, IndexError):
        row = json.loads(metrics.read_text().splitlines()[-1])
        return row["iteration"] == steps and "valid_loss" in row
    return False


def _train(flags: list[str], metrics: Path, steps: int) -> None:
    saved = str(metrics.with_suffix(".checkpoints"))
    outputs = ["--metrics-file", str(metrics), "--save", saved, "--load", saved]
    subprocess.run(
        [sys.executable, *_LAUNCH.split(), "-m", cli.__name__, "pretrain-gpt", *flags, *outputs], check=False
    )
    if not _is_finished(metrics, steps):
        raise UserError(f"{metrics.stem} stopped early; the same command goes on from its last checkpoint")
    shutil.rmtree(saved)


if __name__ == "__main__":
    cli.run(main)
