"""Trains a GPT model: `python pretrain_gpt.py FLAGS` on one rank, or under torchrun. `--help` lists the flags."""

from megatron.trainer.cli import run
from megatron.trainer.entry import pretrain_gpt

if __name__ == "__main__":
    run(pretrain_gpt)
