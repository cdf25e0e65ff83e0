"""Keeps a second job out of a `--save` folder.

The lock is the kernel's, so it ends with its holder, however that ends: there is never a stale one to remove.
"""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from megatron.trainer.checkpoint.files import writing
from megatron.trainer.checkpoint.folder import Folder
from megatron.trainer.errors import UserError

LOCK = ".lock"
# A job that was just killed may take a moment to let go.
_PATIENCE_SECONDS = 5
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock_save_folder(save: str, notify: Callable[[str], None]) -> Iterator[None]:
    """For one rank of the job."""
    folder = Folder(save, "--save")
    path = folder.path / LOCK
    with writing(folder.flag, folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
        file = _acquire(path, folder, notify)
    with file:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


def _acquire(path: Path, folder: Folder, notify: Callable[[str], None]) -> IO[bytes]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with file:
                file.seek(0)
                holder = file.read(200).decode(errors="replace").strip()
            if time.monotonic() > deadline:
                raise UserError(
                    f"{folder} is in use by another job ({holder}); stop that one, or give another folder"
                ) from None
            time.sleep(0.2)
            continue
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                file.close()
                raise
            notify(f"warning: the file system of {folder} has no locks, so nothing keeps a second job out")
        # The last holder may have removed the file between our opening and locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                job = f"Slurm job {number}, " if (number := os.environ.get("SLURM_JOB_ID")) else ""
                file.truncate(0)
                file.write(f"{job}process {os.getpid()} on {socket.gethostname()}\n".encode())
                return file
        file.close()
