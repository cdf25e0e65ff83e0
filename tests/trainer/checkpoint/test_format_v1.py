"""A checkpoint of format version 1 must load for ever. Never write `format_v1/` again; add a new one.

The trainer made it on two ranks, with FLAGS below and
    --num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 16 --make-vocab-size-divisible-by 16
    --tokenizer-type BertWordPieceCase --vocab-file vocab.txt --tensor-model-parallel-size 2 --exit-interval 20
where `vocab.txt` had BERT's five special tokens and the letters a to z.

`format_v1_experts/` has the same flags at EP 2 instead of TP 2, a hidden size of 16, a NullTokenizer of 31 ids, and
    --num-experts 4 --moe-ffn-hidden-size 16 --moe-layer-freq [0,1] --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
"""

import hashlib
from pathlib import Path

import pytest
import torch

from tests.support.training import train
from tests.trainer.checkpoint.helpers import command, tensors_in

FOLDER = Path(__file__).with_name("format_v1")
FLAGS = (
    "--micro-batch-size 4 --train-iters 23 --lr 1e-2 --mock-data --num-workers 0 --attention-dropout 0 "
    "--hidden-dropout 0 --fp8-opt-level O3 --fp8-recipe delayed --fp8-amax-history-len 4"
)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("", "0c97a14fbf50c4b9bfefecbf66c9117e6f33b029558170604f71b2cdc370e598"),
        ("_experts", "efd7e521154a3a18a044daf14f6e53a33adbbf230f1f209c457dda3c9adf9d80"),
    ],
    ids=["dense", "experts"],
)
def test_its_tensors_read_as_they_were_written(kind, expected):
    assert "BF16, level O3" in command(f"inspect {FOLDER}{kind}")
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors_in(Path(f"{FOLDER}{kind}")).items()):
        digest.update(name.encode() + tensor.view(torch.uint8).numpy().tobytes())
    assert digest.hexdigest() == expected


@pytest.mark.parametrize(
    ("kind", "losses"), [("", [1.35610, 1.29045, 1.30940]), ("_experts", [2.07309, 2.07811, 2.04426])]
)
def test_its_run_goes_on(kind, losses):
    batch = 8 if kind else 4  # EP 2 is also DP 2
    run = train(f"--load {FOLDER}{kind} --use-checkpoint-args --global-batch-size {batch}", base=FLAGS)
    assert run.column("iteration") == [21, 22, 23]
    # Those of the same run when it was not stopped, on two ranks; the bar is that of a change of layout at O3.
    assert run.losses == pytest.approx(losses, rel=0.005)
