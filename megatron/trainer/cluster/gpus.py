"""Whether this host's driver and tools can run our work on its GPUs.

`python -m megatron.trainer.cluster.gpus` prints how many GPUs torch can use, or fails as the trainer would.
"""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from fp8.comm.hosts import host_name
from megatron.trainer.cluster.driver import driver_version
from megatron.trainer.support.errors import UserError

# The oldest driver for each major version of CUDA. scripts/setup.sh knows them too.
_OLDEST_DRIVERS = {"12": 525, "13": 580}
_HIDING = ("", "-1", "none", "nodevfiles")
_ON_PURPOSE = "To train on the CPU all the same, set CUDA_VISIBLE_DEVICES to an empty value"


def count_gpus() -> int:
    """Refuses a host whose GPUs torch cannot use: its job would crawl on the CPUs for the whole allocation."""
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (visible is not None and visible.strip().lower() in _HIDING) or (driver := driver_version()) is None:
        return 0
    cuda = torch.version.cuda
    needed = _OLDEST_DRIVERS.get(str(cuda).partition(".")[0], 0)
    if cuda is None:
        cause = "was built without CUDA. Run scripts/setup.sh, or install a CUDA build of torch"
    elif (major := driver.partition(".")[0]).isdecimal() and int(major) < needed:
        cause = (
            f"is built for CUDA {cuda}, which needs driver {needed} or later. Run scripts/setup.sh on this host, "
            "which picks a torch that the driver can run, or update the driver"
        )
    else:
        check = "" if visible is None else f"CUDA_VISIBLE_DEVICES={visible}, "
        cause = f"cannot open them. Check {check}nvidia-smi and the kernel's log, or take another host"
    raise UserError(
        f"{host_name()} has NVIDIA GPUs with driver {driver}, but torch {torch.__version__} {cause}. {_ON_PURPOSE}"
    )


def refuse_cpus_of_many_hosts() -> None:
    """For a rank without a GPU. In a job that spans hosts, the likely cause is a scheduler that has withheld them."""
    spans_hosts = int(os.environ.get("GROUP_WORLD_SIZE", 1)) > 1
    if spans_hosts and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise UserError(
            f"this job spans hosts, and no GPU was found on {host_name()}. Under Slurm, ask srun for them, as with "
            f"--gres=gpu:8. {_ON_PURPOSE}"
        )


def can_compile() -> bool:
    """Whether triton can build the launcher of a `torch.compile`d GPU kernel."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return has_headers and any(map(shutil.which, compilers)) and find_spec("triton") is not None


def refuse_newer_kernels(notices: list[str]) -> None:
    """Kernels carry the CUDA runtime of their nvcc. On an older driver all of them fail their start-up check."""
    if any(re.search("driver version is insufficient|unsupported toolchain", notice) for notice in notices):
        raise UserError(
            f"the FP8 kernels were built by an nvcc that is too new for driver {driver_version()} on {host_name()}. "
            "Run scripts/setup.sh with a CUDA 12 toolkit on PATH, or update the driver. FP8_KERNELS=reference "
            "runs without them, slowly"
        )


if __name__ == "__main__":
    from megatron.trainer.support.exits import run

    run(lambda argv: print(count_gpus()))
