"""What a rank's main thread is doing, as another thread can tell without its help."""

import sys
import threading
from dataclasses import dataclass
from types import FrameType

from fp8.comm import Ledger

_OURS = ("megatron.trainer.", "fp8.")


@dataclass(frozen=True)
class Activity:
    """Two samples of a wait are equal only if no transfer has finished in between."""

    text: str
    wait: int | None = None


def sample(ledger: Ledger | None) -> Activity:
    if ledger is not None and (wait := ledger.awaited()):
        awaited = wait.operation or "a kernel, or a transfer"
        return Activity(f"waiting for {awaited} on the {wait.link} link", wait.number)
    collective = None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and not _is_landmark(frame):
        if _module(frame) == "torch.distributed.distributed_c10d":
            collective = frame.f_code.co_name
        frame = frame.f_back
    # A transport calls its group directly, and NCCL's first call waits for all members.
    if frame is not None and _module(frame) == "fp8.comm.transport" and frame.f_code.co_name != "wait":
        collective = collective or "a transfer"
    place = "outside the trainer" if frame is None else f"in {_module(frame)}.{frame.f_code.co_name}"
    if collective is None:
        return Activity(f"busy {place}")
    return Activity(f"waiting for {collective} {place}", 0 if ledger is None else ledger.waits)


def _is_landmark(frame: FrameType) -> bool:
    """A public function of ours: its name tells the user more than a helper's or a lambda's."""
    return _module(frame).startswith(_OURS) and frame.f_code.co_name[0].isalpha()


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
