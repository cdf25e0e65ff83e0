"""The simulator's libraries, which ../native builds."""

import ctypes
import functools
import os
import traceback
from pathlib import Path

FOLDER = Path(os.environ["SIMULATED_GPU_BUILD"])

# Global, so that every library that is loaded later binds to the simulator. cuBLASLt's facade comes first, since
# the simulator calls the real library behind it.
for name in ("libcublasLt.so.13", "libcudart.so.13", "libcudnn.so.9", "libcuda.so.1"):
    ctypes.CDLL(FOLDER / name, os.RTLD_GLOBAL)
simulator = ctypes.CDLL(FOLDER / "libsimulator.so")
simulator.simulated_access.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool]


@functools.cache
def operators():
    """It needs torch's libraries, so torch must have been imported."""
    library = ctypes.CDLL(FOLDER / "liboperators.so")
    library.simulated_seed.restype = ctypes.c_uint64
    return library


def callback(*argument_types):
    """Makes a function callable from C. An exception cannot pass through C, so it becomes a fault."""

    def decorate(function):
        def guarded(*arguments):
            try:
                function(*arguments)
            except Exception:
                simulator.simulated_fault(traceback.format_exc().encode())

        return ctypes.CFUNCTYPE(None, *argument_types)(guarded)

    return decorate
