"""The plan's checkpoints against those that the trainer leaves."""

import itertools
import shlex

import pytest

from megatron.trainer.arguments.parsing import parse_run
from megatron.trainer.plan.saving import async_save_bytes, plan_checkpoints
from megatron.trainer.storage.folder import Folder
from tests.support.training import PP2, TINY, TP2, with_trainer

VOCAB = 301


def config_of(flags, world=1):
    return parse_run(shlex.split(f"{TINY} {flags}"), "gpt", world)


def train_and_count_copies(trainer):
    from megatron.trainer.checkpoint.live_state import blocks_to_save

    trainer.run()
    state = trainer.engine.state
    moments = [] if trainer.config.checkpoint.no_save_optim else state.moment_blocks()
    blocks = blocks_to_save(state.blocks(), moments, {}, {})
    return sum(block.data.nbytes for block in blocks)


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (4, f"{PP2} --fp8-opt-level O3 --async-save"),
        (2, f"{TP2} --fp8-opt-level O2 --optimizer muon"),
        pytest.param(4, f"{TP2} --bf16", marks=pytest.mark.slow),
        pytest.param(2, "--fp8-opt-level O2 --no-save-optim", marks=pytest.mark.slow),
        pytest.param(
            2, "--fp8-opt-level O1 --fp8-recipe delayed --ckpt-format torch", marks=pytest.mark.slow
        ),
    ],
)
def test_disk_and_host_memory_are_those_of_a_real_run(tmp_path, world, flags):
    flags += f" --hidden-size 256 --num-layers 2 --seq-length 8 --global-batch-size 4 --save {tmp_path}"
    flags += " --train-iters 4 --save-interval 1 --save-retain-interval 2"
    copies = with_trainer(train_and_count_copies, flags, world)
    config = config_of(flags, world)
    planned = plan_checkpoints(config, VOCAB)
    assert (planned.saved, planned.kept) == (4, len(Folder(tmp_path, "--save").iterations()))
    on_disk = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert planned.kept_bytes <= on_disk <= 1.05 * planned.kept_bytes  # the rest is the index and the headers
    fullest = max(sum(copies[first : first + 2]) for first in range(0, world, 2))
    assert async_save_bytes(config, VOCAB, ranks_per_host=2) == pytest.approx(fullest, rel=0.02)


def test_the_counts_are_what_saving_and_pruning_leave(tmp_path):
    base = config_of("--save anywhere")
    cases = itertools.product((1, 12, 13), (None, 2), (None, 3), (None, 2), (None, 4))
    for number, (steps, interval, exit_interval, keep, retain) in enumerate(cases):
        folder, saved, most = Folder(tmp_path / str(number), "--save"), 0, 0
        for step in range(1, steps + 1):
            if step == steps or any(period and step % period == 0 for period in (interval, exit_interval)):
                folder.directory(step).mkdir(parents=True)
                saved, most = saved + 1, max(most, len(folder.iterations()))
                if keep or retain:
                    folder.prune(keep or 1, retain)
        config = base.with_fields(
            train_iters=steps,
            save_interval=interval,
            exit_interval=exit_interval,
            keep_last_checkpoints=keep,
            save_retain_interval=retain,
        )
        planned = plan_checkpoints(config, VOCAB)
        assert (planned.saved, planned.kept) == (saved, len(folder.iterations()))
        assert planned.peak_bytes == most * planned.bytes_each
