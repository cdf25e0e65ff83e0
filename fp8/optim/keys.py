"""Keys for counter-based randomness."""

import hashlib


def key_of(*parts: int | str) -> int:
    """63 bits that depend on `parts` alone, in any process on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1
