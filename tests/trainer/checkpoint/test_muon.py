"""Muon's state through kills, reshapes and other levels."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from megatron.trainer.support.errors import UserError
from tests.support.experts import EP2, EXPERTS
from tests.support.muon import MUON
from tests.support.training import PP2, SP, TP2, train, with_trainer
from tests.trainer.checkpoint.helpers import (
    LLAMA,
    SHORT,
    assert_same_bits,
    command,
    reshape,
    tensors_in,
)

# TP cuts the rows of a weight's scales in the middle.
RUN = f"{MUON} {SHORT} {LLAMA} {EXPERTS} --moe-layer-freq 2 --num-layers 2 --hidden-size 192"
O3 = f"{RUN} --fp8-opt-level O3 --hidden-dropout 0.1"
LAYOUT = f"{TP2} {SP} {EP2}"
CODES, EXPONENTS, WIDE = (f"optimizer.state.momentum_{word}." for word in ("codes", "exponents", "buffer"))


def _die_in_step_five(trainer):
    update = trainer.engine.optimizer._muon._apply

    def apply_then_die(updates, lr, key):
        update(updates, lr, key)
        if updates and trainer.progress.iteration == 4 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.engine.optimizer._muon._apply = apply_then_die
    trainer.run()


def test_a_kill_in_an_update_and_a_resume_change_no_bit(saved, tmp_path):
    whole = saved(f"{O3} {LAYOUT}", 4)
    with pytest.raises(AssertionError, match=r"status -9|LinkError"):
        with_trainer(_die_in_step_five, f"{O3} {LAYOUT} --save {tmp_path}", 4)
    assert train(f"--load {tmp_path} --save {tmp_path}", 4, base="").losses == whole.run.losses[3:]
    assert_same_bits(tensors_in(tmp_path), tensors_in(whole.folder))


@pytest.mark.parametrize("kind", ["torch_dist", "torch"])
def test_a_reshape_and_back_changes_no_bit(saved, tmp_path, kind):
    folder = saved(f"{O3} {LAYOUT}", 4).folder
    other = reshape(folder, tmp_path / "other", tp=2, pp=2, flags=f"--ckpt-format {kind}")
    expected = tensors_in(folder)
    assert_same_bits(tensors_in(reshape(other, tmp_path / "back")), expected)
    assert all(x.any() for name, x in expected.items() if name.startswith((CODES, EXPONENTS)))


def _save_again(trainer):
    trainer.checkpoints.save(trainer.engine.state, trainer.progress)


def loaded_and_saved(source, target, flags, ranks):
    with_trainer(_save_again, f"--load {source} --save {target} {flags}", ranks, base="")
    return tensors_in(target)


def test_another_layout_holds_the_same_bits(saved, tmp_path):
    folder = saved(f"{O3} {LAYOUT}", 4).folder
    assert_same_bits(loaded_and_saved(folder, tmp_path, PP2, 2), tensors_in(folder))


def test_another_level_holds_the_same_momentum(saved, tmp_path):
    folder = saved(f"{O3} {LAYOUT}", 4).folder
    compact = tensors_in(folder)
    wide = loaded_and_saved(folder, tmp_path / "wide", "--fp8-opt-level O1", 1)
    again = loaded_and_saved(tmp_path / "wide", tmp_path / "again", "--fp8-opt-level O2", 1)
    names = [name.removeprefix(CODES) for name in compact if name.startswith(CODES)]
    assert len(names) == 4 + 3 + 2 * 4
    for name in names:
        for tensors in (compact, again):
            codes = tensors[CODES + name]
            scales = (2.0 ** (tensors[EXPONENTS + name].float() - 127)).repeat_interleave(128, 1)
            assert torch.equal(wide[WIDE + name], codes * scales[:, : codes.shape[1]])


def test_inspect_and_export_know_it(saved, tmp_path):
    folder = saved(f"{O3} {LAYOUT}", 4).folder
    assert "muon_momentum (int8)" in command(f"inspect {folder}")
    dense = saved(f"{MUON} {SHORT} --num-layers 1 --fp8-opt-level O2").folder
    command(f"export --load-dir {dense} --save-dir {tmp_path}/hf")
    assert (tmp_path / "hf/model.safetensors").exists()


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ("", MUON, "has AdamW's state .* update with Muon"),
        (MUON, "--optimizer adam", "has Muon's state .* update with AdamW"),
        (f"{MUON} {EXPERTS}", "--moe-router-skip-muon", r"has Muon's state for \S*router"),
    ],
)
def test_the_other_optimizers_checkpoint_is_refused_unless_it_starts_afresh(saved, first, then, message):
    resume = f"--load {saved(f'{SHORT} --num-layers 1 {first}').folder} --ckpt-step 3 {then}"
    with pytest.raises(UserError, match=f"{message}.*--no-load-optim"):
        train(resume, base="")
    run = train(f"{resume} --no-load-optim", base="")
    assert len(run.losses) == 3 and "the optimizer starts afresh" in run.output
