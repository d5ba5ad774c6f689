"""Rounds flat float32 or float64 values to a grid of floats with fewer bits, and back."""

from typing import Any

import numpy as np
from numpy import int64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, readable
from fedcomp_kernels.operands import FloatingGrid


def floating_integers(x: NDArray[Any], grid: FloatingGrid) -> NDArray[np.int64]:
    values, integers = readable(x), np.empty(len(x), int64)
    numbers = grid.shift, grid.floor, grid.knee_count, 2 ** (8 * x.itemsize - 1) - 1
    reals = np.array([grid.knee, grid.step, 2.0**60], x.dtype)
    _integers(values, values.view(f"i{x.itemsize}"), numbers, reals, integers)
    return integers


def floating_values(
    integers: NDArray[Any], grid: FloatingGrid, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Values stop at the largest that is finite."""
    values, kind = np.empty(len(integers), dtype), f"i{dtype.itemsize}"
    reals = np.array([grid.knee, grid.step, np.finfo(dtype).max], dtype)
    numbers = grid.shift, grid.floor, grid.knee_count, int(reals.view(kind)[2])
    _values(readable(integers, int64), numbers, reals, values, values.view(kind))
    return values


@compiled
def _integers(x: Any, patterns: Any, numbers: Any, reals: Any, integers: Any) -> None:
    shift, floor, knee_count, mask = numbers
    knee, step, farthest = reals[0], reals[1], reals[2]
    for i in range(len(x)):
        pattern = patterns[i] & mask
        # Ties go to the even one. A mean of fine replies has many, which would all round upwards.
        count = pattern + (1 << shift - 1) - 1 + (pattern >> shift & 1) >> shift
        beyond = (abs(x[i]) - knee) / step
        if knee < np.inf and not beyond <= 0:
            count = knee_count + int64(np.rint(beyond if beyond < farthest else farthest))
        count = max(count - floor, 1)
        integers[i] = -count if x[i] < 0 else count * (pattern > 0)


@compiled
def _values(integers: Any, numbers: Any, reals: Any, values: Any, patterns: Any) -> None:
    """The last two arrays share their memory."""
    shift, floor, knee_count, largest_pattern = numbers
    knee, step, largest = reals[0], reals[1], reals[2]
    for i in range(len(integers)):
        count = min(max(abs(integers[i]), 0), 2**61) + floor
        patterns[i] = min(count, largest_pattern >> shift) << shift if integers[i] else 0
    for i in range(len(integers)):
        beyond = min(max(abs(integers[i]), 0), 2**61) + floor - knee_count
        value = values[i]
        if beyond > 0 and integers[i]:
            value = min(knee + values.dtype.type(beyond) * step, largest)
        values[i] = -value if integers[i] < 0 else value
