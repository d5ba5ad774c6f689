"""Evenly spaced samples of tensors, and a median over tensors."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from .tensors import Array, Shape


@functools.lru_cache(maxsize=4096)
def stride_for(shape: Shape, count: int = 2**15) -> int:
    """Return the stride of a sample of about ``count`` values that visits every column.

    One that divides a row would see, say, one corner of each 3x3 kernel, which may not train.
    """
    row, least = max(math.prod(shape[1:]), 1), math.prod(shape) // count | 1
    return next(n for n in itertools.count(least, 2) if math.gcd(n, row) == 1)


def sample(x: Array, stride: int | None = None) -> Array:
    """Return every ``stride``-th of a float tensor's values, as float64."""
    return x.reshape(-1)[:: stride or stride_for(x.shape)].astype(float)


def weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    order = np.argsort(values)
    totals = np.cumsum(np.array(weights)[order])
    return float(values[order[np.searchsorted(totals, totals[-1] / 2)]])
