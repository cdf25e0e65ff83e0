"""Find and open the native library, which has a plain C interface and no tie to a torch version."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch

_FILE = "libfp8_kernels.so"
_INTERFACE_VERSION = 2  # fp8_interface_version in csrc/binding.cpp
_REBUILD = "install the package again to build it"

Kernel = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p)


class Backend(ctypes.Structure):
    """`fp8::Backend` of csrc/common/api.h."""

    _fields_ = tuple(
        (name, Kernel)
        for name in (
            "cast",
            "raise_amax",
            "decode",
            "decode_sum",
            "accumulate",
            "adamw",
            "add_squares",
            "cast_produced",
            "row_statistics",
        )
    )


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
    library.fp8_backend.argtypes = [ctypes.c_char_p]
    library.fp8_backend.restype = ctypes.POINTER(Backend)
    return library


def find_backend(variant: str) -> Backend | None:
    """None if the variant was not built or this CPU cannot run it."""
    pointer = open_library().fp8_backend(variant.encode())
    return pointer.contents if pointer else None


@functools.cache
def team_launcher() -> int:
    """Address of `GOMP_parallel` in the OpenMP runtime that torch is linked to; 0 if it has none."""
    try:
        # A symbol is looked up in the library's dependencies too.
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0
