"""A seeded permutation of range(total), of which any part can be had without the rest.

It is a Feistel network, repeated on values that land outside the range. It hides nothing.
"""

import numpy as np
from numpy import int64, uint32
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, readable
from fedcomp_kernels.noise import FIRST_MULTIPLIER, SECOND_MULTIPLIER, words

_ROUNDS = 6
_WORD = 0xFFFFFFFF


def shuffled(
    indices: NDArray[int64], total: int, seed: int, *, inverse: bool = False
) -> NDArray[int64]:
    """Return where the permutation, or its inverse, takes each index."""
    if len(indices) and not 0 <= indices.min() <= indices.max() < total:
        raise ValueError(f"indices must be from 0 to {total - 1}")
    half = max(-(-(total - 1).bit_length() // 2), 1)
    keys = words(seed, _ROUNDS)[:: -1 if inverse else 1]
    out = np.empty(len(indices), int64)
    _shuffle(readable(indices, int64), total, half, readable(keys, uint32), out)
    return out


@compiled
def _shuffle(
    indices: NDArray[int64], total: int, half: int, keys: NDArray[uint32], out: NDArray[int64]
) -> None:
    for i in range(len(indices)):
        value = indices[i]
        while True:
            left, right = value >> half, value & ((1 << half) - 1)
            for key in keys:
                mixed = (right ^ int64(key)) * FIRST_MULTIPLIER & _WORD
                mixed = (mixed ^ mixed >> 15) * SECOND_MULTIPLIER & _WORD
                left, right = right, left ^ mixed >> (32 - half)
            value = right << half | left
            if value < total:
                break
        out[i] = value
