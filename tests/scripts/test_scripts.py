"""The commands that a user types, at small sizes."""

import os
import re
import statistics
import subprocess

import pytest

from tests.support.shell import ROOT, column, commands_in, shell, write_corpus
from tests.support.training import train
from tests.trainer.checkpoint.helpers import command

SMALL = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --lr 3e-3"


@pytest.mark.parametrize(
    ("script", "layout"),
    [
        ("gpt345m", {"TP": "1"}),
        pytest.param("gpt345m", {}, marks=pytest.mark.slow),
        pytest.param("bert345m", {"TP": "1"}, marks=pytest.mark.slow),
        pytest.param("moe", {}, marks=pytest.mark.slow),
    ],
)
def test_a_one_host_script_learns_from_its_own_sample_text(tmp_path, script, layout):
    folder = tmp_path / "a folder; with $signs"
    folder.mkdir()
    done = shell(f"bash scripts/{script}_fp8.sh {SMALL}", folder, **layout)
    assert done.returncode == 0, done.stderr
    assert "note: no GPU was found" in done.stderr and "warning" not in done.stderr.lower()
    run = column(folder / "metrics.jsonl")
    assert len(run) == 20 and statistics.mean(run[-5:]) < run[0] - 1


def test_the_readmes_commands_from_raw_text_to_training(tmp_path):
    blocks = commands_in("README.md")
    commands = next(block for block in blocks if "train-tokenizer" in block).split("\n", 1)[1].strip()
    write_corpus(tmp_path / "corpus.jsonl")
    commands = commands.replace("32000", "1000")
    done = shell(f"{commands} {SMALL} --split 9,1 --train-iters 3", tmp_path, TP="1", PP="1")
    assert done.returncode == 0, done.stderr
    assert len(column(tmp_path / "metrics.jsonl")) == 3
    assert (tmp_path / "runs/mine/iter_0000003").is_dir()


@pytest.mark.slow
def test_getting_started_from_raw_text_to_an_exported_model(tmp_path):
    write_corpus(tmp_path / "corpus.txt")
    commands = "".join(commands_in("docs/getting-started.md"))
    commands = commands.replace("--train-iters 200", "--train-iters 40").replace(
        "interval 100", "interval 20"
    )
    done = shell(commands, tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr
    bf16, fp8 = (column(tmp_path / f"runs/{name}/metrics.jsonl") for name in ("bf16", "fp8"))
    assert fp8 == pytest.approx(bf16, rel=0.01) and len(fp8) == 40 and fp8[-1] < fp8[0] - 1
    assert "Runs compared" in (tmp_path / "runs/comparison.html").read_text()
    for label in ("model", "batch", "layout", "links", "state"):  # the others depend on the text or the CPU
        shown = re.search(rf"^{label}  .*", (ROOT / "docs/getting-started.md").read_text(), re.MULTILINE)
        assert shown[0] in done.stdout
    assert re.search(r"^It was.", done.stdout, re.MULTILINE | re.DOTALL)


def test_berts_documented_preprocessing_trains_the_first_time(tmp_path):
    write_corpus(tmp_path / "corpus.jsonl")
    words = sorted(set(re.findall(r"\w+|\S", (tmp_path / "corpus.jsonl").read_text().lower())))
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    tokenizer = f"--tokenizer-type BertWordPieceLowerCase --vocab-file {tmp_path}/vocab.txt"
    command(
        f"preprocess --input {tmp_path}/corpus.jsonl --output-prefix {tmp_path}/c --split-sentences {tokenizer}"
    )
    base = f"{SMALL} --seq-length 64 --micro-batch-size 16 --train-iters 30 --fp8-opt-level O2"
    run = train(f"{tokenizer} --data-path {tmp_path}/c_text_sentence", family="bert", base=base)
    assert statistics.mean(run.losses[-5:]) < run.losses[0] - 1


def test_a_layout_that_cannot_work_is_one_line_from_all_ranks(tmp_path):
    mock = "--mock-data --tokenizer-type NullTokenizer --vocab-size 99"
    done = shell(f"bash scripts/gpt345m_fp8.sh {mock} --num-layers 3", tmp_path)
    assert done.returncode != 0
    assert re.fullmatch(
        r"note: no GPU.*\nerror: --num-layers 3 is not divisible by --pipeline.*\n", done.stderr
    )


def test_setup_says_what_is_missing_before_it_changes_anything(tmp_path):
    for name in ("scripts/setup.sh", "pyproject.toml", "constraints.txt", "csrc/CMakeLists.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text((ROOT / name).read_text())
    environment = {**os.environ, "CXX": "no-such-compiler", "SETUP_PYTHON": "no-such-python"}
    environment.pop("PYTHON", None)
    done = subprocess.run(
        ["bash", tmp_path / "scripts/setup.sh"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and "apt install g++" in done.stderr and "Python 3.10" in done.stderr
    assert not (tmp_path / ".venv").exists()


HABITS = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 --mock-data "
    "--tokenizer-type NullTokenizer --vocab-size 99 --bf16 --distributed-backend nccl --data-impl mmap "
    "--log-interval 1 --eval-interval 1000 --eval-iters 1 --split 949,50,1 --lr-decay-style cosine --clip-grad 1.0"
)


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        (
            "--micro-batch-size 8 --global-batch-size 64 --lr 0.00015 --min-lr 1.0e-5 --train-iters 500000 "
            "--lr-decay-iters 320000 --lr-warmup-fraction .01 --weight-decay 1e-2 --fp8-hybrid "
            "--transformer-impl local --use-mcore-models",
            [0, 1.5e-4 / 3200],
        ),
        (
            "--micro-batch-size 1 --global-batch-size 8 --lr 2.0e-4 --min-lr 2.0e-5 --train-samples 146484375 "
            "--lr-decay-samples 131835938 --lr-warmup-samples 4096000 --weight-decay 0.1 --adam-beta1 0.9 "
            "--adam-beta2 0.95 --init-method-std 0.0099 --attention-dropout 0.0 --hidden-dropout 0.0 --msamp "
            "--sequence-parallel --use-flash-attn --no-gradient-accumulation-fusion --no-query-key-layer-scaling",
            [0, 2e-4 * 8 / 4096000],
        ),
    ],
)
def test_the_reference_configurations_run_as_megatron_users_write_them(flags, rates):
    assert train(f"{flags} --exit-interval 2 --no-save", base=HABITS).column("lr") == pytest.approx(rates)
