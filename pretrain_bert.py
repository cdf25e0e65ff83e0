"""Trains a BERT model: `python pretrain_bert.py FLAGS` on one rank, or under torchrun. `--help` lists the flags."""

from megatron.trainer.cli import run
from megatron.trainer.entry import pretrain_bert

if __name__ == "__main__":
    run(pretrain_bert)
