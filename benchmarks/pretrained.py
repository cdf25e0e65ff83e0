"""The loss of a trained Hugging Face model on real text under each recipe and link, beside FP32's.

A trained model has outliers that a fresh one lacks. Flags that are not listed here go to the trainer.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.ranks import last_row, pretrain_gpt
from megatron.trainer import cli
from megatron.trainer.support.errors import UserError

_RUN = "--use-checkpoint-args --seq-length 1024 --micro-batch-size 1 --global-batch-size 2 --eval-iters 4"
_TP2_PP2 = "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2"
_EVALUATE = "--skip-train --train-iters 1 --lr 0"
_O1 = f"{_EVALUATE} --fp8-opt-level O1"
_VARIANTS = {
    "FP32": _EVALUATE,
    "BF16": f"{_EVALUATE} --bf16",
    "links": f"{_O1} --fp8-format none",
    "gemms": f"{_O1} --fp8-comm none",
    **{name: f"{_O1} --fp8-recipe {name}" for name in ("tensorwise", "rowwise", "blockwise", "mxfp8")},
    # A step that moves no weight gives the scales a history, from other samples than are evaluated.
    "delayed": "--train-iters 1 --lr 0 --fp8-opt-level O1 --fp8-recipe delayed",
}
_WITH_A_STAGE_PER_LAYER = ("links", "tensorwise")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "corpus", type=Path, help="text with blank lines between its paragraphs, or JSON Lines"
    )
    parser.add_argument("--hf-model", default="openai-community/gpt2")
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=list(_VARIANTS),
        default=list(_VARIANTS),
        help="gaps are to the first",
    )
    args, extra = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags, layers = prepare(args.hf_model, args.corpus, folder)
        runs = [("TP2 x PP2", 4, _TP2_PP2, variant) for variant in args.variants]
        deep = f"--pipeline-model-parallel-size {layers}"
        runs += [
            (f"PP{layers}", layers, deep, variant)
            for variant in _WITH_A_STAGE_PER_LAYER
            if variant in args.variants
        ]
        losses = []
        for number, (title, ranks, layout, variant) in enumerate(runs):
            metrics = folder / f"{number}.jsonl"
            own = f"{_RUN} {layout} {_VARIANTS[variant]}".split()
            if not pretrain_gpt([*flags, *own, "--metrics-file", str(metrics), *extra], ranks):
                raise UserError(f"{variant} at {title} failed")
            losses.append(last_row(metrics)["valid_loss"])
    for (title, _, _, variant), loss in zip(runs, losses, strict=True):
        print(f"{title:<11}{variant:<17}{loss:.4f} {loss / losses[0] - 1:+7.2%}")


def prepare(hf_model: str, corpus: Path, folder: Path) -> tuple[list[str], int]:
    """The flags that name the model and its data, and its number of layers."""
    cli.main(["import", "--hf-model", hf_model, "--save-dir", f"{folder}/model"])
    (manifest,) = folder.glob("model/*/manifest.json")
    tokenizer = [
        "--tokenizer-type",
        "HuggingFaceTokenizer",
        "--tokenizer-model",
        f"{manifest.parent}/tokenizer",
    ]
    cli.main(
        [
            "preprocess",
            "--input",
            str(corpus),
            "--output-prefix",
            f"{folder}/text",
            "--append-eod",
            *tokenizer,
        ]
    )
    data = ["--data-path", f"{folder}/text_text_document", "--split", "50,50"]
    layers = json.loads(manifest.read_text())["model"]["num_layers"]
    return ["--pretrained-checkpoint", f"{folder}/model", *data], layers


if __name__ == "__main__":
    cli.run(main)
