import pytest

from tests.support.shell import ROOT, column, shell, write_corpus

ONE_STAGE = "--ranks 2 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
ABLATION = (
    f"python -m benchmarks.ablation corpus.txt --out out --seeds 1 --steps 4 --variants bf16 O3 {ONE_STAGE} "
    "--eval-iters 1"
)


@pytest.mark.slow
def test_an_interrupted_ablation_goes_on_and_keeps_its_settings(tmp_path):
    def ablation(flags):
        return shell(f"{ABLATION} {flags}", tmp_path, PYTHONPATH=str(ROOT))

    write_corpus(tmp_path / "corpus.txt")
    # With this flag each run stops after its third step, so each command gets one run further.
    *interrupted, last = (ablation("--exit-interval 3") for _ in range(3))
    assert [done.stderr.splitlines()[-1].split()[1:4] for done in interrupted] == [
        [f"{name}.seed1", "stopped", "early;"] for name in ("bf16", "O3")
    ]
    assert last.returncode == 0, last.stderr
    bf16, o3 = (column(tmp_path / f"out/{name}.seed1.jsonl") for name in ("bf16", "O3"))
    assert len(o3) == 4 and o3 != bf16 and o3 == pytest.approx(bf16, rel=0.01)
    assert (tmp_path / "out/ablation.html").exists() and not list(tmp_path.glob("out/*.checkpoints"))
    assert "choose another folder" in ablation("--lr 1").stderr
