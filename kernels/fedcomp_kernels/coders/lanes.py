"""Unsigned integers side by side in 64-bit words, so that adding words adds every lane."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def word_count(count: int, width: int) -> int:
    return -(-count // (64 // width))


def pack(values: NDArray[Any], width: int) -> NDArray[np.uint64]:
    """The first value of a word is its most significant. Spare lanes and top bits are zero."""
    if len(values) and not 0 <= values.min() <= int(values.max()) < 2**width:
        raise ValueError(
            f"lanes of {width} bits cannot hold values from {values.min()} to {values.max()}"
        )
    lanes = np.zeros((word_count(len(values), width), 64 // width), np.uint64)
    lanes.reshape(-1)[: len(values)] = values
    words: NDArray[np.uint64] = np.bitwise_or.reduce(lanes << _shifts(width), axis=1)
    return words


def unpack(words: NDArray[np.uint64], width: int, count: int) -> NDArray[np.int64]:
    lanes = words[:, None] >> _shifts(width) & np.uint64(2**width - 1)
    return lanes.reshape(-1)[:count].astype(np.int64)


def _shifts(width: int) -> NDArray[np.uint64]:
    return np.arange(64 // width, dtype=np.uint64)[::-1] * np.uint64(width)
