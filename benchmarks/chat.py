"""Fine-tunes a public chat model in BF16 and in FP8, and scores each run and its exports on held-out conversations.

The conversations are made from any text: the user gives a paragraph, and the assistant answers with the next.
Flags that are not listed here go to the trainer.
"""

import argparse
import itertools
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.ranks import last_row, pretrain_gpt
from megatron.trainer.token_files.token_file import TokenFile

VARIANTS = {
    "bf16": "--bf16 --use-distributed-optimizer",
    "state": "--fp8-opt-level O2 --use-distributed-optimizer --fp8-format none",
    **{name: f"--fp8-opt-level O3 --fp8-recipe {name}" for name in ("tensorwise", "blockwise")},
    "rowwise": "--fp8-opt-level O2 --use-distributed-optimizer --fp8-recipe rowwise",
    "no-outliers": "--fp8-opt-level O3 --fp8-outlier-channels 0",
    "lora-bf16": "--bf16 --lora-rank 16 --lr 1e-3",
    "lora": "--fp8-opt-level O3 --lora-rank 16 --lr 1e-3",
}
_RUN = (
    "--use-checkpoint-args --sft --seq-length 256 --micro-batch-size 1 --global-batch-size 2 --train-epochs 1 "
    "--lr 1e-4 --lr-decay-style cosine --lr-warmup-fraction 0.1 --full-validation --no-save-optim --num-workers 0"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=128, help="to train on")
    parser.add_argument("--held-out", type=int, default=520, help="conversations to score")
    parser.add_argument(
        "--seeds", type=int, default=3, help="each orders the conversations, alike for all variants"
    )
    parser.add_argument(
        "--exports", type=int, default=1, help="so many of a variant's runs are also scored as exports"
    )
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--ranks", type=int, default=2)
    args, extra = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _command("import", "--hf-model", args.model, "--save-dir", folder / "base")
        paragraphs = [
            " ".join(text.split()) for text in re.split(r"\n\s*\n", args.corpus.read_text("utf-8-sig"))
        ]
        pairs = [
            pair for pair in itertools.pairwise(paragraphs) if all(60 < len(text) < 350 for text in pair)
        ][::2]
        if len(pairs) < args.conversations + args.held_out:
            parser.error(f"the corpus gives only {len(pairs)} conversations")
        train = _tokenized(pairs[: args.conversations], folder / "train")
        valid = _tokenized(pairs[-args.held_out :], folder / "valid")
        for seed, name in itertools.product(range(args.seeds), args.variants):
            run = folder / f"{name}-{seed}"
            paths = {
                "pretrained-checkpoint": folder / "base",
                "train-data-path": train,
                "valid-data-path": valid,
            }
            paths |= {"save": run / "saved", "metrics-file": run / "metrics.jsonl"}
            flags = [
                *_RUN.split(),
                *VARIANTS[name].split(),
                *(f"--{key}={path}" for key, path in paths.items()),
            ]
            pretrain_gpt([*flags, f"--seed={seed}", *extra], args.ranks)
            row = last_row(run / "metrics.jsonl")
            line = f"{name:<15}seed {seed}: {row['valid_loss']:.4f} on {row['valid_tokens']} tokens"
            for dtype in ("bfloat16", "fp8") if seed < args.exports else ():
                line += f"; {dtype} export {_score(run, dtype, valid):.4f}"
            print(line, flush=True)
            shutil.rmtree(run)


def _command(*words: object) -> None:
    command = [sys.executable, "-m", "megatron.trainer.cli", *map(str, words)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def _tokenized(pairs: list[tuple[str, str]], prefix: Path) -> Path:
    chats = (
        [{"role": "user", "content": said}, {"role": "assistant", "content": answer}]
        for said, answer in pairs
    )
    prefix.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    tokenizer = ("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", prefix.parent / "base")
    _command("preprocess", "--chat", "--input", prefix, "--output-prefix", prefix, *tokenizer)
    return Path(f"{prefix}_messages_document")


@torch.no_grad()
def _score(run: Path, dtype: str, data: Path) -> float:
    """By transformers, with each conversation alone."""
    _command("export", "--load-dir", run / "saved", "--save-dir", run / dtype, "--dtype", dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(run / dtype)
    file = TokenFile(str(data), sys.maxsize)
    losses = []
    for first in file.document_indices[:-1]:
        question, answer = (torch.from_numpy(file[first + turn]) for turn in (1, 2))
        logits = model(torch.cat([question, answer[:-1]])[None], logits_to_keep=len(answer)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits.float(), answer, reduction="none"))
    return torch.cat(losses).mean().item()


if __name__ == "__main__":
    main()
