"""Prints, for each run in argv[1], one step's `wire_bytes` and what the kernel counted on the loopback device.

It is started in a network namespace of its own where the system allows, so that no other program is counted.
"""

import fcntl
import json
import socket
import struct
import sys

import torch.distributed as dist

from tests.support.ranks import loopback_bytes
from tests.support.training import with_trainer


def count_a_step(trainer):
    counts = []
    write = trainer.console.step

    def after_step(*args):
        dist.barrier()
        counts.append(loopback_bytes())
        dist.barrier()
        write(*args)

    trainer.console.step, trainer.console.say = after_step, lambda text: None
    trainer.run()
    return {**trainer.console.last_row["wire_bytes"], "kernel": counts[-1] - counts[-2]}


def bring_loopback_up():
    set_flags, up = 0x8914, 0x1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


if __name__ == "__main__":
    if sys.argv[2] == "isolated":
        bring_loopback_up()
    runs = json.loads(sys.argv[1])
    print(
        json.dumps(
            {name: with_trainer(count_a_step, flags, world)[0] for name, (world, flags) in runs.items()}
        )
    )
