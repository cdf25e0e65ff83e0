"""How far FP8 moves a trained model's predictions: the KL divergence from those of `transformers` in FP32.

Flags that are not listed here go to the trainer, such as a layout's.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from benchmarks.pretrained import prepare
from benchmarks.ranks import last_row, run_on_ranks
from megatron.trainer import Batch, Objective, Output, RunInfo, UserError, cli, flag, train

_RUN = (
    "--skip-train --seq-length 512 --micro-batch-size 1 --global-batch-size 2 --eval-iters 4 --num-workers 0"
)
_VARIANTS = {
    "BF16": "--bf16",
    "O2, as for a fresh model": "--fp8-opt-level O2 --fp8-outlier-channels 0 --output-logit-dtype bf16",
    "O2 without outlier channels": "--fp8-opt-level O2 --fp8-outlier-channels 0",
    "O2": "--fp8-opt-level O2",
}


@dataclass
class Flags:
    """Divergence."""

    exact_model: str = flag("", "its name on the hub, or its folder")


class Divergence(Objective):
    token_value_names = ("kl",)

    def setup(self, info: RunInfo) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        self._exact = transformers.AutoModelForCausalLM.from_pretrained(info.flags.exact_model).float()
        self._exact.to(info.device)

    def prepare(self, batch: Batch) -> Batch:
        return {"exact": self._exact(batch["tokens"]).logits.log_softmax(-1)}

    def token_values(self, batch: Batch, logits: Tensor) -> dict[str, Tensor]:
        return {"kl": (batch["exact"].exp() * (batch["exact"] - logits.log_softmax(-1))).sum(-1)}

    def loss(self, batch: Batch, output: Output) -> Tensor:
        return output.token_values["kl"]


def evaluate(argv: list[str]) -> None:
    train(Divergence(), flags=Flags, argv=argv)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "corpus", type=Path, help="text with blank lines between its paragraphs, or JSON Lines"
    )
    parser.add_argument("--hf-model", default="openai-community/gpt2")
    parser.add_argument("--ranks", type=int, default=1)
    args, extra = parser.parse_known_args(argv)
    divergences = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags, _ = prepare(args.hf_model, args.corpus, folder)
        for number, (variant, own) in enumerate(_VARIANTS.items()):
            metrics = folder / f"{number}.jsonl"
            words = [
                *flags,
                *f"{_RUN} {own}".split(),
                "--exact-model",
                args.hf_model,
                "--metrics-file",
                str(metrics),
            ]
            if not run_on_ranks(evaluate, [*words, *extra], args.ranks):
                raise UserError(f"{variant} failed")
            divergences[variant] = last_row(metrics)["valid_loss"]
    for variant, divergence in divergences.items():
        print(f"{variant:<30}{divergence:.5f}")


if __name__ == "__main__":
    cli.run(main)
