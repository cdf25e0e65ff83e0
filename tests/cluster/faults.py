"""Faults for `Jobs.fork(prepare=...)`. Each changes the forked rank before it trains."""

import os
import signal
import threading
import time
from pathlib import Path


def before(owner, name, action, call=1):
    """Runs `action` ahead of that call of `owner.name`, or of every call if it is None."""
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        if call in (None, len(calls)):
            action()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    threading.Event().wait()


def crash():
    raise ZeroDivisionError("a bug on one rank")


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def on_rank_one(place, action, rank):
    from fp8.mcore import Links
    from megatron.trainer.checkpoint import distributed_format
    from megatron.trainer.engine import Engine

    places = {
        "groups": (Links, "create", 1),
        "model": (Engine, "refresh", 1),
        "step": (Engine, "train_step", 2),
        "save": (distributed_format, "write_data_file", 1),
    }
    if rank == 1:
        owner, name, call = places[place]
        before(owner, name, action, call)
        # Python's own exit would wait for this, as it would for a background save.
        if action is crash:
            threading.Thread(target=hang).start()


def slow_saves(seconds, rank=None):
    """Waits with each rank's data written and the checkpoint not yet published."""
    from megatron.trainer.checkpoint import distributed_format

    before(distributed_format, "write_index", lambda: time.sleep(seconds), call=None)


def is_saving(folder):
    return any(
        name.endswith(".distcp")
        for path in _unfinished(folder)
        for _, _, names in os.walk(path)
        for name in names
    )


def _unfinished(folder):
    checkpoints = Path(folder, "checkpoints")
    return (
        [path for path in checkpoints.iterdir() if path.name.startswith(".unfinished")]
        if checkpoints.exists()
        else []
    )


if __name__ == "__main__":  # pretrain_gpt.py, with saves that take SAVE_SECONDS
    from megatron.trainer.cli import run
    from megatron.trainer.entry import pretrain_gpt

    slow_saves(float(os.environ["SAVE_SECONDS"]))
    run(pretrain_gpt)
