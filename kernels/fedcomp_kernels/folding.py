"""Folding in plain NumPy, which defines the answer. ``docs/format.md`` specifies it.

A tensor is cut into slices of ``columns`` values. Each gets a random cyclic shift and random signs,
and is added to one of 64 rows. A Hadamard transform down each column then mixes the rows, so that
every sum is close to normal. Every step works on long runs, and so vectorises.

Unfolding is the transpose. It gives each value back, plus noise with zero mean from the values that
it was added to.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import noise
from .reference import Floats, materialize

ROWS = 64
# One noise word has a column's signs for this many slices.
SIGNS_IN_A_WORD = 32
# Shifts are drawn with this bit of the seed flipped.
SHIFT_SEED = 1 << 63
ORTHONORMAL = np.float32(1 / 8)


def shifts(count: int, columns: int, seed: int) -> NDArray[np.int32]:
    """Return how far along its slice the first column reads, for each slice."""
    words = noise.words(seed ^ SHIFT_SEED, -(-count // columns)).astype(np.uint64)
    return (words * np.uint64(columns) >> np.uint64(32)).astype(np.int32)


def fold(x: Any, columns: int, seed: int) -> Floats:
    """Return ``ROWS * columns`` sums, row by row."""
    places, signs = _layout(len(x), columns, seed)
    slices = np.pad(materialize(x), (0, places.size - len(x)))[places] * signs
    sums = np.zeros((ROWS, columns), np.float32)
    for start in range(0, len(slices), ROWS):
        layer = slices[start : start + ROWS]
        sums[: len(layer)] += layer
    return _hadamard(sums).reshape(-1)


def unfold(sums: Floats, count: int, seed: int) -> Floats:
    rows = _hadamard(sums.reshape(ROWS, -1))
    places, signs = _layout(count, rows.shape[1], seed)
    values = np.empty(places.size, np.float32)
    values[places] = rows[np.arange(len(places)) % ROWS] * signs
    return values[:count]


def _layout(count: int, columns: int, seed: int) -> tuple[NDArray[np.intp], Floats]:
    """Return the position and the sign of the value that each slice gives each column."""
    offsets = shifts(count, columns, seed)
    slices = np.arange(len(offsets))[:, None]
    places = slices * columns + (np.arange(columns) + offsets[:, None].astype(int)) % columns
    words = noise.words(seed, -(-len(offsets) // SIGNS_IN_A_WORD) * columns).reshape(-1, columns)
    words ^= words >> 16
    is_negative = words[slices[:, 0] // SIGNS_IN_A_WORD] >> slices % SIGNS_IN_A_WORD & 1
    return places, np.where(is_negative, np.float32(-1), np.float32(1))


def _hadamard(rows: Floats) -> Floats:
    """Pair rows 1, 2, 4 and so on apart, in that order, since rounding depends on it."""
    for stage in range(ROWS.bit_length() - 1):
        pairs = rows.reshape(ROWS >> stage + 1, 2, -1)
        rows = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
    return rows.reshape(ROWS, -1) * ORTHONORMAL
