"""Find and open the native library, which has a plain C interface and no tie to a torch version."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

_FILE = "libfp8_kernels.so"
_INTERFACE_VERSION = 14  # fp8_interface_version in csrc/binding.cpp
_REBUILD = "install the package again to build it"

# Takes the packed arguments and the packed context, and returns None or an error message.
NativeFunction = Callable[[bytes, bytes], bytes | None]


def _installed_path() -> Path:
    # An editable install keeps the Python files in the checkout and the library in site-packages.
    folders = [Path(__file__).parent, *(Path(entry, "fp8", "kernels") for entry in sys.path)]
    for folder in folders:
        if (folder / _FILE).is_file():
            return folder / _FILE
    raise OSError(f"{_FILE} was not found; {_REBUILD}")


@functools.cache
def open_library() -> ctypes.CDLL:
    """The installed library, or the one that FP8_KERNELS_LIBRARY names. Raises OSError with the reason."""
    path = os.environ.get("FP8_KERNELS_LIBRARY") or str(_installed_path())
    library = ctypes.CDLL(path)
    if not hasattr(library, "fp8_interface_version") or library.fp8_interface_version() != _INTERFACE_VERSION:
        raise OSError(f"{path} is from another version; {_REBUILD}")
    library.fp8_variant_runs.argtypes = [ctypes.c_char_p]
    library.fp8_variant_runs.restype = ctypes.c_bool
    return library


def variant_runs(variant: str) -> bool:
    """False if the variant was not built or this CPU cannot run it."""
    return open_library().fp8_variant_runs(variant.encode())


def find_function(variant: str, kernel: str) -> NativeFunction:
    """What `FP8_KERNEL(kernel)` defined in one variant; see csrc/common/backend.h."""
    return _declared(open_library(), f"fp8_{variant}_{kernel}")


@functools.cache
def _declared(library: ctypes.CDLL, name: str) -> NativeFunction:
    function = getattr(library, name)
    function.argtypes = [ctypes.c_char_p, ctypes.c_char_p]
    function.restype = ctypes.c_char_p
    return function


@functools.cache
def team_launcher() -> int:
    """Address of `GOMP_parallel` in the OpenMP runtime that torch is linked to; 0 if it has none."""
    try:
        # A symbol is looked up in the library's dependencies too.
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0
