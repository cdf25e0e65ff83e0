"""Faults that only a GPU would punish, planted in the product one at a time. The GPU check catches each."""

import os

import pytest
import torch

from tests.gpu.cases import O1, O3, OVERLAP
from tests.simulator.running import Failed, on_gpus
from tests.support.training import SP, TP2


def wrong_transpose():
    from fp8.kernels import cublaslt

    cublaslt._TRANSPOSE_A += 1  # which transposes B instead


def swapped_scales():
    from fp8.kernels import cublaslt

    cublaslt._A_SCALE, cublaslt._B_SCALE = cublaslt._B_SCALE, cublaslt._A_SCALE


def dropped_wait():
    from fp8.comm.transport import Transport

    wait = Transport.wait

    def unless_gathering(transport, works, operation, *rest):
        if operation != "all_gather":
            wait(transport, works, operation, *rest)

    Transport.wait = unless_gathering


def buffer_reused_in_flight():
    from fp8.comm.transport import Transport

    reduce_scatter = Transport.reduce_scatter

    def then_overwrite(transport, x, operation):
        steps = reduce_scatter(transport, x, operation)
        yield next(steps)
        x.zero_()
        return (yield from steps)

    Transport.reduce_scatter = then_overwrite


def read_of_fresh_memory():
    from fp8.matmuls import FP8Matmuls

    add_weight_grad = FP8Matmuls.add_weight_grad

    def through_a_temporary(matmuls, total, overwrite, *operands):
        # Right, if that holds zeros.
        add_weight_grad(matmuls, part := torch.empty_like(total), False, *operands)
        (total.copy_ if overwrite else total.add_)(part)

    FP8Matmuls.add_weight_grad = through_a_temporary


def scale_on_the_cpu():
    from fp8.matmuls import FP8Matmuls

    add_weight_grad = FP8Matmuls.add_weight_grad

    def with_a_cpu_scale(matmuls, total, overwrite, dy_t, x_t):
        x_t.scale = x_t.scale.cpu()
        add_weight_grad(matmuls, total, overwrite, dy_t, x_t)

    FP8Matmuls.add_weight_grad = with_a_cpu_scale


def collectives_out_of_order():
    from megatron.trainer.state.weight_gather import WeightGather

    create = WeightGather.__init__

    def with_reversed_buckets(gather, held):
        create(gather, held)
        if os.environ["RANK"] == "1":
            gather._gathers.reverse()

    WeightGather.__init__ = with_reversed_buckets


def compare_with(plant, references, flags):
    from tests.gpu import training

    training.join_ranks()
    if plant is not None:
        globals()[plant]()
    training.compare(references, "gpt", flags)
    torch.distributed.destroy_process_group()
    return "passed"


ROWWISE, TENSOR_PARALLEL = f"{O1} --fp8-recipe rowwise", f"{O3} {TP2} {SP} --fp8-comm tp-gather"
BUCKETS = f"{O3} {OVERLAP} --ddp-bucket-size 100000"
# The fault, the ranks and flags that meet it, and how it shows.
PLANTED = [
    (wrong_transpose, 1, O3, "failed its check.*(status 7|cuBLASLt)"),
    (swapped_scales, 1, ROWWISE, "failed its check.*dB from exact"),
    (dropped_wait, 2, TENSOR_PARALLEL, "a race: .* memory that NCCL's all-gather .* writes"),
    (
        buffer_reused_in_flight,
        2,
        TENSOR_PARALLEL,
        "a race: .* writes memory that NCCL's reduce-scatter .* reads",
    ),
    (read_of_fresh_memory, 1, O3, "has a cosine of nan"),
    (scale_on_the_cpu, 1, O3, "is not in the GPU's memory|on cuda.*cpu|cpu.*cuda"),
    (collectives_out_of_order, 2, BUCKETS, "transfers are out of order"),
]


@pytest.mark.parametrize(
    ("plant", "ranks", "flags", "symptom"), PLANTED, ids=[row[0].__name__ for row in PLANTED]
)
def test_a_planted_fault_is_caught(references, plant, ranks, flags, symptom):
    with pytest.raises(Failed, match=symptom):
        on_gpus(compare_with, plant.__name__, references("gpt"), flags, ranks=ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), sorted({row[1:3] for row in PLANTED}))
def test_the_same_runs_pass_without_a_fault(references, ranks, flags):
    assert on_gpus(compare_with, None, references("gpt"), flags, ranks=ranks) == "passed"
