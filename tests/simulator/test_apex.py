r"""The trainer with the real NVIDIA Apex. No package index has it, so APEX_BUILD must name a folder that does.

With CUDA 13's nvcc (set CUDA_HOME if torch does not find it), and Dockerfile.cu121's commit of Apex in $APEX:

    scripts/simulate_gpu.sh true
    cp scripts/apex_norms_setup.py "$APEX/setup.py"
    CPATH=$(echo "$PWD"/.venv-simulator/lib/python3*/site-packages/nvidia/cu13/include) TORCH_CUDA_ARCH_LIST=9.0 \
        .venv-simulator/bin/python -m pip install --no-build-isolation --no-deps --target build/apex "$APEX"
    APEX_BUILD=build/apex scripts/test.sh -m simulator tests/simulator/test_apex.py
"""

import functools
import os

import pytest
import torch

from tests.gpu.cases import O2, O3, TE
from tests.simulator.running import on_gpus
from tests.support.experts import UNEVEN, fix_routing
from tests.support.numerics import assert_same_direction, snr_db
from tests.support.training import SP, TP2

BUILD = os.environ.get("APEX_BUILD")
pytestmark = pytest.mark.skipif(not BUILD, reason="APEX_BUILD does not name a build of NVIDIA Apex")

LAYER_NORM, RMS_NORM = {"forward_affine", "backward_affine"}, {"rms_forward_affine", "rms_backward_affine"}


def note_calls():
    """A set that gets the name of each of the extension's functions that is called from now on."""
    import fused_layer_norm_cuda as extension

    called = set()

    def noted(name, function, *arguments):
        called.add(name)
        return function(*arguments)

    for name in LAYER_NORM | RMS_NORM:
        setattr(extension, name, functools.partial(noted, name, getattr(extension, name)))
    return called


def train_cases(cases):
    """For each: the functions of Apex that it called, its first gradients, and its losses."""
    from tests.gpu import training

    fix_routing(UNEVEN)
    training.join_ranks()
    called, results = note_calls(), []
    for model, flags in cases:
        called.clear()
        gradients, losses = training.train(model, flags)
        results.append((set(called), gradients, losses))
    return results


def runs_and_references(references, cases, ranks):
    """`cases` has the functions that each must call. Yields its gradients, and those of FP32 on a CPU."""
    folder = references(*(model for model, _ in cases))
    runs = on_gpus(train_cases, list(cases), ranks=ranks, PYTHONPATH=os.path.abspath(BUILD))
    for (model, flags), (called, gradients, losses) in zip(cases, runs, strict=True):
        exact_gradients, exact_losses = torch.load(folder / model)
        assert called == cases[model, flags]
        assert losses == pytest.approx(exact_losses, rel=0.01)
        yield gradients, exact_gradients


def test_in_fp32_its_norms_give_the_gradients_of_pytorchs_on_a_cpu(references):
    cases = {
        ("gpt", f"{TP2} {SP} --apply-layernorm-1p"): LAYER_NORM,
        ("bert", TP2): LAYER_NORM,
        ("qwen3", f"{TP2} {SP} --recompute-granularity full"): RMS_NORM,
    }
    for gradients, exact in runs_and_references(references, cases, ranks=2):
        assert gradients.keys() == exact.keys()
        for name, gradient in exact.items():
            assert snr_db(gradients[name], gradient) > 60, name


def test_it_computes_the_norms_that_fp8_and_bf16_layers_leave_to_it(references):
    cases = {
        ("qwen3", O3): RMS_NORM,
        ("experts", "--bf16"): RMS_NORM,
        ("gpt", f"{O2} --no-fused-casts --recompute-granularity auto"): LAYER_NORM,
        ("gpt", f"{O3} --cuda-graph-impl local"): LAYER_NORM,
        ("bert", f"{TE} {O2}"): LAYER_NORM,
    }
    for gradients, exact in runs_and_references(references, cases, ranks=1):
        assert_same_direction(gradients, exact)
