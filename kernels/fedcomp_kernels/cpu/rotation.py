"""A seeded random rotation of a vector of any length, in fixed-order float32 arithmetic.

Each of three rounds flips random signs and applies a Hadamard transform to the first 2^k values,
does the same to the last 2^k unless the length is 2^k, then moves the odd positions to the back.
One round leaves sparse vectors far from normal. Overlapping blocks need no padding, and the
shuffle shares energy between blocks that barely overlap.
"""

from typing import Any

import numpy as np

from fedcomp_kernels import noise
from fedcomp_kernels.jit import compiled
from fedcomp_kernels.reference import Floats

_ROUNDS = 3


def rotate(x: Floats, seed: int) -> Floats:
    for blocks, signs in _rounds(len(x), seed):
        x = x.copy()
        for block, flips in zip(blocks, signs, strict=True):
            x[block] *= flips
            hadamard(x[block])
        x = np.concatenate([x[::2], x[1::2]])
    return x


def unrotate(y: Floats, seed: int) -> Floats:
    for blocks, signs in _rounds(len(y), seed, backwards=True):
        shuffled, y = y, np.empty_like(y)
        y[::2], y[1::2] = np.split(shuffled, [(len(y) + 1) // 2])
        for block, flips in zip(blocks[::-1], signs[::-1], strict=True):
            hadamard(y[block])
            y[block] *= flips
    return y


def _rounds(size: int, seed: int, backwards: bool = False) -> Any:
    """Yield each round's blocks, and their signs divided by the transform's norm."""
    length = 1 << size.bit_length() >> 1
    blocks = [slice(length)] if length == size else [slice(length), slice(size - length, size)]
    unit = np.float32(1) / np.sqrt(np.float32(max(length, 1)))
    for index in range(_ROUNDS)[:: -1 if backwards else 1]:
        words = [noise.words(seed + 2 * index + i, length) for i in range(len(blocks))]
        yield blocks, [(unit.view(np.uint32) | w & 0x80000000).view(np.float32) for w in words]


@compiled
def hadamard(x: Any) -> None:
    """Transform 2^k values in place, without normalising, pairing the nearest first."""
    half = 1
    if len(x) >= 4:
        half = 4
        for i in range(0, len(x), 4):
            a, b, c, d = x[i] + x[i + 1], x[i] - x[i + 1], x[i + 2] + x[i + 3], x[i + 2] - x[i + 3]
            x[i], x[i + 1], x[i + 2], x[i + 3] = a + c, b + d, a - c, b - d
    while half < len(x):
        for start in range(0, len(x), 2 * half):
            left, right = x[start : start + half], x[start + half : start + 2 * half]
            for i in range(half):
                left[i], right[i] = left[i] + right[i], left[i] - right[i]
        half *= 2
