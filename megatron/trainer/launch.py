"""`torchrun` for the launch scripts: the same arguments, without a traceback after a rank's own message."""

import logging
import os
import signal
import sys


def main() -> None:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    arguments = run.parse_args(sys.argv[1:])
    if arguments.nproc_per_node.isdigit():
        cores = len(os.sched_getaffinity(0))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // int(arguments.nproc_per_node))))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    try:
        run.run(arguments)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            hint = "; Linux does that when the host runs out of memory" * (failure.exitcode == -signal.SIGKILL)
            print(f"error: rank {rank} was ended by {failure.signal_name()}{hint}", file=sys.stderr)
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)


if __name__ == "__main__":
    main()
