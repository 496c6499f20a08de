"""Joins the CRC-32s of pieces that different ranks wrote into the one that a zip record needs."""

from collections.abc import Iterable
from functools import lru_cache

# Polynomials over GF(2) are stored reflected, as in zlib: the top bit is the constant term.
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31
_X_TO_THE_8 = _ONE >> 8


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ _POLYNOMIAL if b & 1 else b >> 1
    return product


@lru_cache(maxsize=4096)
def _shift(size: int) -> int:
    """The factor by which `size` further bytes move a checksum."""
    if size == 0:
        return _ONE
    half = _shift(size // 2)
    squared = _multiply(half, half)
    return _multiply(_X_TO_THE_8, squared) if size % 2 else squared


def combined_crc(pieces: Iterable[tuple[int, int]]) -> int:
    """The CRC-32 of consecutive pieces, given the (size, CRC-32) of each."""
    total = 0
    for size, crc in pieces:
        total = _multiply(total, _shift(size)) ^ crc
    return total
