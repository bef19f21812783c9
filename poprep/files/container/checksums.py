"""Joining the CRC-32s of a file's pieces, so that threads and ranks can each take some of them.

A CRC is a polynomial over GF(2), whose x^0 is the top bit. crc(a + b) is crc(a) * x^(bits in b) + crc(b), modulo the
generator. zlib has this as `crc32_combine`, which the supported Pythons do not expose.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

_GENERATOR = 0xEDB88320
_ONE = 1 << 31
_X_TO_THE_8 = _ONE >> 8


def joined_crc32(pieces: Iterable[tuple[int, int]]) -> int:
    """Return `zlib.crc32` of consecutive pieces, given each one's checksum and size in bytes."""
    total = 0
    for crc32, size in pieces:
        total = (total and _product(total, _shift(size))) ^ crc32
    return total


@lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """x to the power of the number of bits in `size` bytes."""
    if size == 0:
        return _ONE
    square = _product(half := _shift(size // 2), half)
    return _product(square, _X_TO_THE_8) if size % 2 else square


def _product(a: int, b: int) -> int:
    total = 0
    for power in range(32):
        if a & (_ONE >> power):
            total ^= b
        b = (b >> 1) ^ (_GENERATOR if b & 1 else 0)  # Times x.
    return total
