"""Everything that needs a GPU, as one JSON report. Started by scripts/gpu_check.sh; it does not need pytest.

Each check is a process of its own with a time limit, so that one failure or hang does not hide the others.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]


def commands(device, folder):
    """The checks, which may share the GPU, and the benchmarks, which each need it alone."""
    python = [sys.executable, "-m"]
    launcher = [
        *python,
        "megatron.trainer.launch",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
    ]
    reference = str(folder / "reference")
    cases = ["-m", "tests.gpu.training", reference]
    checks = {
        "kernels and GEMMs": [*python, "tests.gpu.kernels", device],
        "one rank": [sys.executable, *cases, "alone"],
        "two ranks": [*launcher, "2", *cases, "pair"],
        "four ranks": [*launcher, "4", *cases, "four"],
    }
    small = [] if device == "cuda" else ["--shrink", "32"]
    shape = ["4096", "20480"] if device == "cuda" else ["256", "256", "--no-compile"]
    benchmarks = {
        "linears": [*python, "benchmarks.gpu", "linears", *small],
        "steps": [*python, "benchmarks.gpu", "steps", *small],
        "adamw": [*python, "benchmarks.adamw", "--rounds", "3"],
        "casts": [*python, "benchmarks.casts", "--rounds", "3", "--shape", *shape],
    }
    return checks, {name: [*words, "--device", device] for name, words in benchmarks.items()}


def run(name, command, deadline):
    began = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "passed" if process.wait(max(0, deadline - began)) == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "out of time"
            os.killpg(process.pid, signal.SIGINT)  # on which a launcher ends its ranks
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read().splitlines()[-150:]
    print(f"{status}: {name}", *(output if status != "passed" else ()), sep="\n  ", flush=True)
    return {"status": status, "seconds": round(time.monotonic() - began, 1), "output": output}


def main():
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("runs/gpu_check.json"))
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries the check itself"
    )
    parser.add_argument("--seconds", type=float, default=400, help="after which what still runs is ended")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: torch finds no GPU. To try the check itself on the CPU, give --device cpu.")
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    report = {"device": name, "torch": torch.__version__, "checks": {}}

    def record(title, result):
        report["checks"][title] = result
        report["ok"] = all(check["status"] == "passed" for check in report["checks"].values())
        args.report.parent.mkdir(parents=True, exist_ok=True)
        args.report.write_text(json.dumps(report, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as folder:
        checks, benchmarks = commands(args.device, Path(folder))
        # The CPU's FP32 results, which share no kernel with the GPU's.
        on_cpu = ["env", "CUDA_VISIBLE_DEVICES=", *checks["one rank"][:-1], "reference"]
        record("FP32 on the CPU", run("FP32 on the CPU", on_cpu, deadline))
        halfway = deadline - args.seconds / 2
        with ThreadPoolExecutor(len(checks)) as pool:
            running = {title: pool.submit(run, title, command, halfway) for title, command in checks.items()}
            for title, future in running.items():
                record(title, future.result())
        for title, command in benchmarks.items():
            record(f"benchmark: {title}", run(f"benchmark: {title}", command, deadline))
    print(f"{'all passed' if report['ok'] else 'not all passed'}; the report is {args.report}")
    sys.exit(not report["ok"])


if __name__ == "__main__":
    main()
