"""Run the kernel tests again on the CUDA sources, built for the host under AddressSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SUITES = (
    "test_against_reference.py",
    "test_cast.py",
    "test_adamw.py",
    "test_expert_kernels.py",
    "test_fused.py",
    "test_guess.py",
    "test_layer_kernels.py",
    "test_messages.py",
    "test_muon.py",
    "test_mxfp8.py",
    "test_replay.py",
    "test_saved.py",
    "test_shards.py",
)


def run(*command, env=None):
    result = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout.strip()


def test_cuda_kernels_pass_the_kernel_tests_in_the_emulator(tmp_path):
    cmake = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)
    if not cmake or not shutil.which("g++"):
        pytest.skip("the emulator is built with cmake and g++")
    run(cmake, "-S", HERE / "emulator", "-B", tmp_path, "-DCMAKE_CXX_COMPILER=g++")
    run(cmake, "--build", tmp_path, "--parallel", "2")
    # Preloaded, the sanitizer puts guard zones around torch's allocations too.
    runtimes = [run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    env = {
        **os.environ,
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "OMP_NUM_THREADS": "1",
        "FP8_KERNELS_LIBRARY": str(tmp_path / "libfp8_kernels.so"),
        "FP8_TEST_EMULATOR": "1",
    }
    # With -s a sanitizer's report is not lost when it ends the process.
    options = ("-qsx", "-p", "no:cacheprovider")
    summary = run(sys.executable, "-m", "pytest", *options, *(HERE / name for name in SUITES), env=env)
    assert " passed" in summary.splitlines()[-1]
