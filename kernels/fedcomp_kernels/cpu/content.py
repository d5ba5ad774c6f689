"""The sums that ``fedcomp._content.weights`` judges a flat float32 or float64 tensor by.

The tensor is taken as rows of ``width`` values, of which the last may be short.
"""

import math
from typing import Any

import numpy as np
from numpy import float64, int32, int64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, inlined, readable
from fedcomp_kernels.operands import Axis, ContentSums, Sample
from fedcomp_kernels.vectors import (
    LANES,
    convert,
    first_lanes,
    full,
    largest,
    load,
    smallest,
    store,
    total,
    where,
)

from .reading import strided

# One count has a line's non-zeros in its low half, and its positive values in its high half.
_POSITIVE = 2**32


def content_sums(
    x: NDArray[np.floating[Any]], width: int, enough: int, stride: int, factors: tuple[float, float]
) -> ContentSums:
    """A line is long if it has ``enough`` non-zeros. The sample has every ``stride``-th value."""
    *totals, rows, columns, sample = _content_sums(readable(x), width, enough, stride, factors)
    return ContentSums._make([*totals, Axis._make(rows), Axis._make(columns), Sample._make(sample)])


@inlined
def _axis(masses: Any, counts: Any, enough: int) -> Any:
    """Turn the masses into the sizes, and return the rest of an Axis."""
    least, squares, used, long, one_signed = math.inf, 0.0, 0, 0, 0
    for i in range(len(masses)):
        non_zeros, positives = counts[i] % _POSITIVE, counts[i] // _POSITIVE
        masses[i] /= max(non_zeros, 1)
        if masses[i] > 0:
            least, squares, used = min(least, masses[i]), squares + masses[i] ** 2, used + 1
        long += non_zeros >= enough
        one_signed += non_zeros >= enough and (positives == 0 or positives == non_zeros)
    return least, math.sqrt(squares / max(used, 1)), long, one_signed


@compiled
def _content_sums(x: Any, width: int, enough: int, stride: int, factors: Any) -> Any:
    height, first = -(-len(x) // width), full(x[0])
    row_masses, row_counts = np.empty(height), np.empty(height, int64)
    masses, counts = np.zeros(width + LANES), np.zeros(width + LANES, int64)
    low, high, sums, squares, non_zeros = first, first, full(0.0), full(0.0), 0
    for row in range(height):
        mass, count, length = full(0.0), full(0), min(width, len(x) - row * width)
        for i in range(0, length, LANES):
            values = load(x, row * width + i, length - i)
            own = values if length - i >= LANES else where(first_lanes(length - i), values, first)
            low, high, wide = min(low, own), max(high, own), convert(values, float64)
            found = where(values > 0, full(_POSITIVE + 1), where(values != 0, full(1), 0))
            sums, squares = sums + wide, squares + wide * wide
            mass, count = mass + abs(wide), count + found
            store(masses, i, LANES, load(masses, i, LANES) + abs(wide))
            store(counts, i, LANES, load(counts, i, LANES) + found)
        row_masses[row], row_counts[row] = total(mass), total(count)
        non_zeros += row_counts[row] % _POSITIVE
    rows = row_masses, *_axis(row_masses, row_counts, enough)
    columns = masses[:width], *_axis(masses[:width], counts, enough)
    ends = float(smallest(low)), float(largest(high))
    sample = _sample(strided(x, stride), factors)
    return *ends, total(sums), total(squares), non_zeros, rows, columns, sample


@inlined
def _sample(x: Any, factors: Any) -> Any:
    mass = squares = full(0.0)
    counts = first = second = full(int32(0))
    for i in range(0, len(x), LANES):
        sizes = abs(convert(load(x, i, len(x) - i), float64))
        mass, squares = mass + sizes, squares + sizes * sizes
        counts = where(sizes > 0, counts + 1, counts)
    count = int(total(counts))
    typical = math.sqrt(total(squares) / max(count, 1))
    for i in range(0, len(x), LANES):
        sizes = abs(convert(load(x, i, len(x) - i), float64))
        first = where(sizes > factors[0] * typical, first + 1, first)
        second = where(sizes > factors[1] * typical, second + 1, second)
    return count, total(mass) / max(count, 1), (count - total(first), count - total(second))
