"""Rounding noise: a hash of a seed and an element's index, the same on every back end."""

import numpy as np
from numpy.typing import NDArray

STRIDE = 0x61C88647
FIRST_MULTIPLIER = 0x21F0AAAD
SECOND_MULTIPLIER = 0x735A2D97
SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_MASK = 2**64 - 1


def keys(seed: int) -> tuple[int, int]:
    """Spread a 64-bit seed over two 32-bit keys with SplitMix64, so near seeds are unrelated."""
    z = (seed + SPLITMIX[0]) & _MASK
    z = ((z ^ (z >> 30)) * SPLITMIX[1]) & _MASK
    z = ((z ^ (z >> 27)) * SPLITMIX[2]) & _MASK
    z ^= z >> 31
    return z & 0xFFFFFFFF, z >> 32


def words(seed: int, count: int, start: int = 0) -> NDArray[np.uint32]:
    """Hash ``count`` indices from ``start``. Every step can be undone, so no two words are equal.

    Without the stride, elements a power of two apart are correlated. Without the second key,
    two seeds give the same stream, shifted.
    """
    first, second = keys(seed)
    word = np.arange(start, start + count, dtype=np.uint32) * np.uint32(STRIDE) + np.uint32(first)
    word ^= word >> 16
    word *= np.uint32(FIRST_MULTIPLIER)
    word ^= (word >> 15) ^ np.uint32(second)
    word *= np.uint32(SECOND_MULTIPLIER)
    return word


def uniform(seed: int, count: int, start: int = 0) -> NDArray[np.float32]:
    """Return ``count`` values in [0, 1), from the top 24 bits of each word."""
    return (words(seed, count, start) >> 8).astype(np.float32) * np.float32(2**-24)
