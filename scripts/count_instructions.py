"""Counts the machine instructions of the casts for whole tiles in a cubin, and fails if one has too many.

All of a kernel's code is counted, with its rare branches, and divided by the 32 values that a thread casts. A limit is
about what an H100 can issue in the time that its memory takes to move the kernel's bytes.
"""

import re
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

_INSTRUCTION_BYTES, _VALUES = 16, 32
# name: (a pattern for its mangled names, the most instructions a value). The numbers are those of `Production`.
_KERNELS = {
    "GELU with transpose": (r"cast_wholeI.*ProductionE3ELb0", 40),
    "its gradient": (r"cast_wholeI.*ProductionE3ELb1", 59),
    "norm": (r"cast_wholeI.*ProductionE2ELb0", 30),
    "FP8 transpose": (r"transpose_whole", 20),
}


def _sections(elf: bytes) -> Iterator[tuple[str, int]]:
    """The name and the size of each section of a 64-bit ELF file."""
    (table,), (entry, count, names) = (
        struct.unpack_from("<Q", elf, 0x28),
        struct.unpack_from("<3H", elf, 0x3A),
    )
    headers = [struct.unpack_from("<I20x2Q", elf, table + index * entry) for index in range(count)]
    for name, _, size in headers:
        start = headers[names][1] + name
        yield elf[start : elf.index(0, start)].decode(), size


def main(cubin: Path) -> bool:
    code = {name: size for name, size in _sections(cubin.read_bytes()) if name.startswith(".text.")}
    fine = True
    for title, (pattern, limit) in _KERNELS.items():
        count = (
            max(size for name, size in code.items() if re.search(pattern, name))
            / _INSTRUCTION_BYTES
            / _VALUES
        )
        print(f"{title}: {count:.1f} instructions a value, of at most {limit}")
        fine &= count <= limit
    return fine


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
