"""Keeps a second job out of a `--save` folder.

The lock is the kernel's, so it ends with its holder, however that ends: there is never a stale one to remove.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

import filelock

from megatron.trainer.storage.files import writing
from megatron.trainer.storage.folder import Folder
from megatron.trainer.support.errors import UserError

LOCK = ".lock"
# A job that was just killed may take a moment to let go.
_PATIENCE_SECONDS = 5


@contextlib.contextmanager
def lock_save_folder(save: str, notify: Callable[[str], None]) -> Iterator[None]:
    """For one rank of the job."""
    folder = Folder(save, "--save")
    path = folder.path / LOCK
    with contextlib.ExitStack() as held:
        with writing(folder.flag, folder.path):
            folder.path.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(path, _PATIENCE_SECONDS, fallback_to_soft=False))
            except filelock.Timeout:
                holder = path.read_text(errors="replace")[:200].strip()
                raise UserError(
                    f"{folder} is in use by another job ({holder}); stop it, or give another folder"
                ) from None
            except (OSError, NotImplementedError):  # any other fault shows again in the next lines
                notify(
                    f"warning: the file system of {folder} has no locks, so nothing keeps a second job out"
                )
            job = f"Slurm job {number}, " if (number := os.environ.get("SLURM_JOB_ID")) else ""
            path.write_text(f"{job}process {os.getpid()} on {socket.gethostname()}\n")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
