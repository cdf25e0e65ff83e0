"""What makes a run on CPU ranks start and step sooner changes none of its results."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state

from megatron.trainer.engine import heap
from megatron.trainer.support.imports import compiling_at_first_call
from tests.support.training import TINY, TP2, with_trainer


def test_a_run_does_not_import_torchs_compiler():
    program = (
        "import sys; from megatron.trainer.entry import pretrain_gpt; pretrain_gpt(sys.argv[1:]); "
        "print('torch._inductor.compile_fx' in sys.modules)"
    )
    flags = f"{TINY} --fp8-opt-level O2 --train-iters 2".split()
    done = subprocess.run(
        [sys.executable, "-c", program, *flags], capture_output=True, text=True, timeout=200
    )
    assert done.stdout.splitlines()[-1] == "False", done.stderr


def test_a_function_is_compiled_at_its_first_call():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile_now = torch.compile
    with compiling_at_first_call():
        double = torch.compile(lambda x: 2 * x, backend=backend)
    assert torch.compile is compile_now and not graphs
    assert [double(torch.ones(1)).item() for _ in range(2)] == [2, 2] and len(graphs) == 1


def test_a_compiled_function_that_calls_another_is_one_graph():
    """As Megatron Core's `bias_swiglu` calls its `swiglu`."""
    with compiling_at_first_call():
        inner = torch.compile(lambda x: 2 * x, backend="eager")
        outer = torch.compile(lambda x: inner(x + 1) + 3, backend="eager", fullgraph=True)
    assert outer(torch.ones(1)).item() == 7


def groups_of(trainer):
    lone = parallel_state.get_data_parallel_group(), parallel_state.get_pipeline_model_parallel_group()
    return lone[0] is lone[1], lone[0].size(), parallel_state.get_tensor_model_parallel_group().size()


def test_a_ranks_groups_of_one_are_the_same_group():
    assert with_trainer(groups_of, TP2, 2) == [(True, 1, 2)] * 2


def weights_drawn_again(trainer):
    from megatron.trainer.engine.initialization import initialize

    state, found = trainer.engine.state, []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        initialize(state, trainer.config.model, trainer.engine.vocab_size, seed=7)
        found.append(torch.cat([block.master.flatten() for block in state.blocks()]))
    return found


def test_threads_change_no_initial_weight():
    for alone, shared in with_trainer(weights_drawn_again, f"{TP2} --ffn-hidden-size 9000", 2):
        assert torch.equal(alone, shared) and alone.std() > 0


@pytest.mark.parametrize(
    ("resident", "trims"), [([100, 104, 108, 101], 0), ([100, 105, 110, 102, 110, 120], 2)]
)
def test_the_heap_is_trimmed_when_its_holes_have_added_up(resident, trims):
    with mock.patch.object(heap, "_LIBC") as libc, mock.patch.object(heap, "psutil") as psutil:
        managed = heap.heap_for_steps(torch.device("cpu"))
        libc.reset_mock()
        for size in resident:
            psutil.Process().memory_info().rss = size
            managed.end_turn()
    assert libc.malloc_trim.call_count == trims
