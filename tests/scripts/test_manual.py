"""The manual's commands, page by page, as a reader would type them. Only sizes and machines are replaced."""

import re
from dataclasses import dataclass, field

import pytest

from benchmarks import namespaces
from tests.support.shell import ROOT, commands_in, shell, write_corpus

TOKENIZER = "--tokenizer-type SentencePieceTokenizer --tokenizer-model t.model"
DATA = f"""megatron-fp8 train-tokenizer --input corpus.jsonl --vocab-size 600 --output t.model
megatron-fp8 preprocess --input corpus.jsonl --output-prefix corpus --append-eod {TOKENIZER}"""
SMALL = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32"
# In place of a public model that is too large to run here.
OWN_MODEL = f"""{DATA}
python pretrain_gpt.py {SMALL} --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope \
    --mock-data --train-iters 1 --lr 0 {TOKENIZER} --save own {{}}
megatron-fp8 export --load-dir own --save-dir hf"""
# These are the test runs themselves, which no test can start again. The last two have tests of their own.
RUNNERS = (".ci/run", "scripts/test_versions.sh", "scripts/cuda_compile_check.sh", "scripts/gpu_check.sh")
ON_SIMULATED_GPUS = "env -u CUDA_VISIBLE_DEVICES scripts/simulate_gpu.sh"
STAND_INS = {
    "docker": 'if [[ $1 == build ]]; then test -f "$3"; else "${@:8}"; fi',  # the command, but on this host
    "sbatch": 'while [[ $1 == --* ]]; do shift; done; DRY_RUN=1 bash "$@"',
}


@dataclass
class Page:
    """`changes` must each be found in the commands, and `shows` in their output."""

    shows: tuple
    changes: dict = field(default_factory=dict)
    before: str = ""
    needs_root: bool = False


def sample_output(name):
    return re.search(r"```text\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)[1]


PAGES = {
    "docs/architecture.md": Page(("0 broken",), {"lint-imports": f"cd {ROOT} && lint-imports --no-cache"}),
    "docs/checkpoints.md": Page(("trained steps 21 to 30", "TP2 x PP4")),
    "docs/conversations.md": Page(("[[Teal.<|im_end|>]]",)),
    "docs/convergence.md": Page(
        ("95% interval", "O2 without outlier channels", "tokens;"),
        {
            '"python -m benchmarks.ablation war_and_peace.txt"': "ablation",
            "divergence war_and_peace.txt": "divergence war_and_peace.txt --hf-model hf --seq-length 32",
            "bf16 tensorwise no-outliers lora-bf16 lora": "lora --conversations 4 --held-out 4 --seeds 1",
        },
        OWN_MODEL.format("--max-position-embeddings 1024")
        + '\nablation() { python -m benchmarks.ablation war_and_peace.txt "$@" --seeds 2 --steps 2 --num-layers 2; }',
    ),
    "docs/data.md": Page(
        ("corpus_text_document",),
        {"32000": "1000"},
        "mkdir corpus && gzip < corpus.jsonl > corpus/a.jsonl.gz",
    ),
    "docs/doctor.md": Page(("mxfp8", "--fp8-comm")),
    "docs/environments.md": Page(
        ("setup: done", "trained steps 1 to 20"),
        {
            "scripts/setup.sh   ": "# which the test of a fresh clone runs ",
            "--into python": "--into other/bin/python",
            "gpt345m_fp8.sh": f"gpt345m_fp8.sh {SMALL}",
        },
        f"""cp {ROOT}/Dockerfile.cu121 .
        python -m venv other
        python -c 'import site; print(*site.getsitepackages())' > "$(echo other/lib/*/site-packages)/torch.pth"
        export SKBUILD_CMAKE_DEFINE=FP8_CUDA=OFF""",
    ),
    "docs/experts.md": Page(
        ("trained steps 1 to 20", "experts over EP2", "trained steps 1 to 2 "),
        {
            "moe_fp8.sh": f"moe_fp8.sh {SMALL}",
            "Qwen/Qwen3-30B-A3B": "hf",
            "node 8": "node 2",
            "size 8": "size 2",
            "4096": "32",
            "iters 1000": "iters 2",
        },
        OWN_MODEL.format("--num-experts 4 --qk-layernorm"),
    ),
    "docs/extending.md": Page(
        ("| z ", "best_loss", "| kl ", "| margin "),
        {
            "HuggingFaceTB/SmolLM2-135M-Instruct": "hf",
            "HuggingFaceTB/SmolLM2-360M-Instruct": "hf",
            "--seq-length 512": "--seq-length 32",
            "iters 100": "iters 2",
        },
        OWN_MODEL.format(""),
    ),
    "docs/flags.md": Page(("--fp8-opt-level",)),
    "docs/hugging-face.md": Page(
        ("trained steps 1 to 2 ", "gpt2-more"), {"size 8 --train-iters 100": "size 1 --train-iters 2"}
    ),
    "docs/kernels.md": Page(("tests collected",)),
    "docs/library.md": Page(("loss",)),
    "docs/long-context.md": Page(
        ("CP2", "trained steps 1 to 4", "trained steps 1 to 2 "),
        {
            "meta-llama/Meta-Llama-3-8B": "hf",
            "books_text": "corpus_text",
            "128k.sh": "128k.sh --seq-length 256 --global-batch-size 2 --train-iters 2 --memory-budget-gb 9",
        },
        OWN_MODEL.format("--num-attention-heads 8"),
    ),
    "docs/memory.md": Page(("70.6B parameters", "auto recomputes")),
    "docs/migrating.md": Page(("--use-flash-attn", "trained steps 1 to 10")),
    "docs/models.md": Page(
        ("trained steps 1 to 20", "mtp_loss"),
        {"deepseek_fp8.sh": f"deepseek_fp8.sh {SMALL} --moe-layer-freq 1"},
    ),
    "docs/monitoring.md": Page(
        ("trained steps 1 to 20", "gap", "--fp8-opt-level", "rank-0.json.gz"),
        {"--use-pytorch-profiler": "--use-pytorch-profiler && ls torch_profile"},
    ),
    "docs/muon.md": Page(("int8 momentum", "trained steps 1 to 20")),
    "docs/multi-node.md": Page(
        ("TP1 x PP3", "TP2 x PP4 x DP4"),
        {
            "/data/tokenizer.model": "t.model",
            "/data/": "",
            "/shared/": "shared/",
            "gpt13b_fp8.sh": "gpt13b_fp8.sh --no-save",  # whose checkpoints would not fit
            "NODE_RANK=0 MASTER_ADDR=node0": "DRY_RUN=1 NODE_RANK=0 MASTER_ADDR=127.0.0.1",
        },
        DATA,
    ),
    "docs/performance.md": Page(
        ("launches", "bare GEMMs"),
        {
            "links --rounds 2": "links --rounds 1 --links tp",
            "scripts/simulate_gpu.sh": ON_SIMULATED_GPUS,
            "rank time": "rank time --rounds 1 --threads 2 --vocabulary 256",
        },
        needs_root=True,
    ),
    "docs/planning.md": Page((sample_output("docs/planning.md"),)),
    "docs/precision.md": Page((" dB",)),
    "docs/simulator.md": Page(
        ("H100 (simulated)", "trained steps 1 to 5"), {"scripts/simulate_gpu.sh": ON_SIMULATED_GPUS}
    ),
    "docs/testing.md": Page(("deselected",)),
    "docs/training.md": Page(
        ("trained steps 1 to 2 ", "PP2", "trained steps 3 to 4 ", "trained steps 1 to 20"),
        {
            "32000": "1000",
            "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 2048": SMALL,
            "16 --global-batch-size 256 --train-iters 20000": "2 --global-batch-size 16 --train-iters 4",
            "--split 99,1": "--split 9,1",
            "node 8": "node 2",
            "node 4": "node 2",
            "--exit-duration-in-mins 230": "--exit-interval 2",
        },
    ),
    "docs/troubleshooting.md": Page(("activations (estimate)", "layouts that fit")),
}
# test_scripts.py and test_install.py have the first two, and tests/trainer/training the next.
ELSEWHERE = ("README.md", "docs/getting-started.md", "docs/fine-tuning.md", "docs/long-runs.md")


def commands_of(name):
    lines = "".join(commands_in(name)).splitlines(keepends=True)
    commands = "".join(line for line in lines if not any(runner in line for runner in RUNNERS))
    for old, new in PAGES[name].changes.items() if name in PAGES else ():
        assert old in commands, f"{name} no longer has {old!r}"
        commands = commands.replace(old, new)
    return commands


def test_no_page_with_a_command_is_left_out():
    names = [str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))]
    assert {name for name in names if commands_of(name)} == {*PAGES, *ELSEWHERE}


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("name", PAGES)
def test_a_pages_commands_run_in_order(tmp_path, name):
    page = PAGES[name]
    if page.needs_root and (reason := namespaces.why_unavailable()):
        pytest.skip(reason)
    for entry in ("pretrain_gpt.py", "pretrain_bert.py", "examples", "benchmarks"):
        (tmp_path / entry).symlink_to(ROOT / entry)
    write_corpus(tmp_path / "corpus.jsonl")
    write_corpus(tmp_path / "war_and_peace.txt")
    (tmp_path / "bin").mkdir()
    for program, body in STAND_INS.items():
        (tmp_path / "bin" / program).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / program).chmod(0o755)
    commands = f"PATH=$PWD/bin:$PATH\n{{\n:\n{page.before}\n}} >/dev/null\n{commands_of(name)}"
    done = shell(commands, tmp_path, timeout=2300, PYTHONPATH=str(ROOT), PYTEST_ADDOPTS="--collect-only")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    output = done.stdout + done.stderr
    assert [text for text in page.shows if text not in output] == [], output[-6000:]
