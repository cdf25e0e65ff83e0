"""Trains one small GPT in BF16 and with each part of FP8, on the same seeds and data, and compares the runs.

The model has 8 layers, a step has 8 micro-batches, and the layout is TP2 x PP2.
Flags that are not listed here go to the trainer. Run it again with the same
arguments to go on after an interruption.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

from benchmarks.ranks import last_row, pretrain_gpt
from megatron.trainer import cli
from megatron.trainer.support.errors import UserError

_MUON = "--optimizer muon --muon-extra-scale-factor 0.2"
VARIANTS = {
    "bf16": "--bf16",
    "gemms": "--bf16 --fp8-format hybrid",
    "tp-link": "--bf16 --fp8-comm tp",
    "pp-link": "--bf16 --fp8-comm pp",
    "dp-link": "--bf16 --fp8-comm dp",  # with data-parallel ranks
    "cp-link": "--bf16 --fp8-comm cp",  # with --context-parallel-size
    "ep-dispatch": "--bf16 --fp8-comm ep-dispatch",  # these two with --num-experts
    "ep-link": "--bf16 --fp8-comm ep",
    "O1": "--fp8-opt-level O1",
    "O2": "--fp8-opt-level O2",
    "O3": "--fp8-opt-level O3",
    "O3-mxfp8": "--fp8-opt-level O3 --fp8-recipe mxfp8",
    "O3-fp8-head": "--fp8-opt-level O3 --fp8-output-layer",
    "O3-bf16-saved": "--fp8-opt-level O3 --no-fp8-saved-activations",
    "O3-fp8-grads": "--fp8-opt-level O3 --main-grads-dtype fp8",
    "muon": f"--bf16 {_MUON}",
    "muon-O3": f"--fp8-opt-level O3 {_MUON}",
}
_RUN = (
    "--num-layers 8 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --micro-batch-size 4 "
    "--global-batch-size 32 --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-fraction 0.05 "
    "--adam-beta2 0.95 --weight-decay 0.1 --attention-dropout 0 --hidden-dropout 0 --split 95,5 --eval-iters 15 "
    "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 --num-workers 0 "
    "--use-distributed-optimizer --log-interval 100 --save-interval 100 --keep-last-checkpoints 2"
)
_EVALUATIONS = 2


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--vocab-size", type=int, default=1024)
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=list(VARIANTS),
        default=["bf16", "O3", "O3-mxfp8"],
    )
    args, extra = parser.parse_known_args(argv)
    for name in ("seeds", "steps", "ranks"):
        if getattr(args, name) < 1:
            raise UserError(f"--{name} is {getattr(args, name)}, but it must be at least 1")
    interval = math.ceil(args.steps / _EVALUATIONS)
    flags = [*f"{_RUN} --train-iters {args.steps} --eval-interval {interval}".split(), *extra]
    _require_same_settings(args.out, [str(args.corpus.resolve()), args.vocab_size, args.ranks, *flags])
    flags += _prepare_data(args.corpus, args.out, args.vocab_size)
    files = []
    for seed in range(1, args.seeds + 1):
        for name in args.variants:
            files.append(args.out / f"{name}.seed{seed}.jsonl")
            _train([*flags, *VARIANTS[name].split(), "--seed", str(seed)], args.ranks, files[-1], args.steps)
    cli.main(["compare", *map(str, files), "--output", str(args.out / "ablation.html"), "--overwrite"])


def _require_same_settings(folder: Path, settings: list[object]) -> None:
    """Until a run has begun, a mistake in them can still be corrected."""
    record = folder / "settings.json"
    text = json.dumps(settings)
    if record.exists() and record.read_text() != text:
        if any(path.stat().st_size for path in folder.glob("*.seed*.jsonl")):
            raise UserError(
                f"--out {folder} holds runs with another corpus or other flags; choose another folder"
            )
        shutil.rmtree(folder / "data", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(text)


def _prepare_data(corpus: Path, folder: Path, vocab_size: int) -> list[str]:
    model = f"{folder}/data/tokenizer.model"
    prefix = f"{folder}/data/corpus"
    source = ["--input", str(corpus)]
    tokenizer = ["--tokenizer-type", "SentencePieceTokenizer", "--tokenizer-model", model]
    if not Path(model).exists():
        cli.main(["train-tokenizer", *source, "--vocab-size", str(vocab_size), "--output", model])
    if not Path(f"{prefix}_text_document.idx").exists():
        cli.main(["preprocess", *source, "--output-prefix", prefix, "--append-eod", *tokenizer])
    return ["--data-path", f"{prefix}_text_document", *tokenizer]


def _train(flags: list[str], ranks: int, metrics: Path, steps: int) -> None:
    def is_finished() -> bool:
        row = last_row(metrics)
        return row.get("iteration") == steps and "valid_loss" in row

    if is_finished():
        return
    print(f"\n{metrics.stem}", flush=True)
    saved = str(metrics.with_suffix(".checkpoints"))
    pretrain_gpt([*flags, "--metrics-file", str(metrics), "--save", saved, "--load", saved], ranks)
    if not is_finished():
        raise UserError(f"{metrics.stem} stopped early; the same command goes on from its last checkpoint")
    shutil.rmtree(saved, ignore_errors=True)


if __name__ == "__main__":
    cli.run(main)
