"""Which checkpoint a run starts from, and which ones a save keeps."""

import os

import pytest
import torch.distributed as dist

from megatron.trainer.checkpoint.source import find_source
from megatron.trainer.config.checkpoint import CheckpointConfig
from megatron.trainer.storage.folder import TRACKER, Folder
from megatron.trainer.support.errors import UserError
from tests.support.ranks import run_ranks
from tests.support.training import TINY, train
from tests.trainer.checkpoint.helpers import copy_of, files_in, names_in, opened


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("--keep-last-checkpoints 2 --save-retain-interval 3 --async-save", [3, 6, 7, 8]),
        ("--save-retain-interval 5", [5, 8]),
    ],
)
def test_only_the_newest_and_the_milestones_are_kept(tmp_path, flags, kept):
    train(f"--num-layers 1 --train-iters 8 --save {tmp_path} --save-interval 1 {flags}")
    assert names_in(tmp_path) == [*(f"iter_{step:07d}" for step in kept), TRACKER]


def test_going_back_past_a_spike_keeps_the_later_checkpoints_out_of_the_way(saved, tmp_path):
    whole = saved()
    folder = copy_of(whole.folder, tmp_path)
    job = f"--load {folder} --save {folder} --iterations-to-skip 6 --keep-last-checkpoints 1"
    train(f"{job} --ckpt-step 5 --skip-train --eval-iters 1")
    assert files_in(folder) == files_in(whole.folder)
    back = train(f"{job} --ckpt-step 5 --exit-interval 7")
    assert back.column("iteration") == [7] and "moved the checkpoints after iteration 5" in back.output
    assert train(job).column("iteration") == [8, 9, 10]
    assert names_in(folder) == ["iter_0000010", TRACKER, "superseded_1"]
    assert files_in(opened(folder / "superseded_1").directory) == files_in(whole.folder / "iter_0000010")


@pytest.mark.parametrize(
    "flags", ["", "--load {own} --finetune", "--load {other}", "--pretrained-checkpoint {other}"]
)
def test_a_run_never_saves_among_checkpoints_that_it_did_not_resume_from(saved, tmp_path, flags):
    folder = copy_of(saved().folder, tmp_path)
    with pytest.raises(UserError, match="already holds checkpoints, up to iteration 10"):
        train(f"--save {folder} " + flags.format(own=folder, other=saved().folder))
    assert files_in(folder) == files_in(saved().folder)


def test_an_empty_load_folder_starts_from_scratch_only_if_it_is_the_save_folder(tmp_path):
    new, notices = str(tmp_path / "new"), []
    assert not find_source(CheckpointConfig(load=new, save=f"{new}/."), notices.append).candidates
    assert "starting from scratch" in notices[0]
    for more in ({}, {"save": "other"}, {"save": new, "finetune": True}, {"save": new, "ckpt_step": 5}):
        with pytest.raises(UserError, match="does not exist"):
            find_source(CheckpointConfig(load=new, **more), print)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match="megatron-fp8 import"):
        find_source(CheckpointConfig(load=str(tmp_path), save=str(tmp_path)), print)


@pytest.mark.parametrize(
    ("tracker", "expected", "notice"),
    [
        (b"30\n", [30, 20, 10], None),
        (b"20", [20, 10], "although 30 is there too"),
        (b"40", [40, 30, 20, 10], None),
        (b"\xff0", [30, 20, 10], "is damaged"),
        (b"", [30, 20, 10], "is damaged"),
        (None, [30, 20, 10], "is missing"),
    ],
)
def test_the_tracker_decides_unless_it_cannot_be_read(tmp_path, tracker, expected, notice):
    folder, notices = Folder(tmp_path, "--load"), []
    for step in (10, 20, 30):
        folder.directory(step).mkdir()
    if tracker is not None:
        (tmp_path / TRACKER).write_bytes(tracker)
    assert folder.candidates(None, notices.append) == [folder.directory(step) for step in expected]
    assert [notice in text for text in notices] == [True] * (notice is not None)


def test_a_save_folder_that_cannot_be_written_fails_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write to --save"):
        train(f"--save {tmp_path}/file/run --train-iters 1000000")


def _train_in_a_folder_of_its_own(root):
    from megatron.trainer.entry import pretrain

    (root / str(dist.get_rank())).mkdir()
    os.chdir(root / str(dist.get_rank()))
    pretrain(f"{TINY} --save run".split(), "gpt")


def test_a_save_folder_that_the_hosts_do_not_share_fails_before_training(tmp_path):
    with pytest.raises(UserError, match="rank 0 cannot see what rank 1 writes"):
        run_ranks(2, _train_in_a_folder_of_its_own, tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"finetune": True}, "--finetune needs a checkpoint"),
        ({"save_interval": 4, "save_retain_interval": 10}, "12 would work"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(values, message):
    with pytest.raises(UserError, match=message):
        CheckpointConfig(**values)
