"""Scales a tensor's rows and columns as it is read, and takes out its outliers. See ``sketching``.

A tensor is flat, and its rows are as long as ``columns``. The last may be short.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, float64, int32, uint64

from fedcomp_kernels.jit import compiled, readable, writable
from fedcomp_kernels.operands import Scaled, Sparse
from fedcomp_kernels.reference import Floats
from fedcomp_kernels.vectors import (
    LANES,
    convert,
    full,
    largest,
    load,
    mask_bits,
    store,
    total,
    view,
)

from .reading import read, terms


def scale_lines(
    operands: Sequence[Any], rows: Sequence[Floats], columns: Sequence[Floats]
) -> list[Scaled]:
    found = []
    for x, down, across in zip(operands, rows, columns, strict=True):
        out, factors = np.empty(len(x), float32), _factors(len(x), down, across)
        found.append(Scaled(out, *_scale_lines(*terms(x), *factors, out)))
    return found


def take_outliers(
    arrays: Sequence[Floats], limits: Sequence[float], steps: Sequence[float]
) -> list[tuple[Sparse, float]]:
    found = map(_take_outliers, map(writable, arrays), map(float, limits), map(float, steps))
    return [(Sparse(positions, integers), taken) for positions, integers, taken in found]


def _factors(size: int, rows: Floats, columns: Floats) -> tuple[Floats, Floats]:
    if len(rows) * len(columns) < size:
        raise ValueError(f"{len(rows)} rows of {len(columns)} do not hold {size} values")
    return readable(rows, float32), readable(columns, float32)


@compiled
def _scale_lines(
    x: Any, base: Any, rule: Any, rows: Any, columns: Any, out: Any
) -> tuple[float, float]:
    peak, energy, width = full(int32(0)), full(0.0), len(columns)
    for row in range(-(-len(x) // width)):
        start, factor = row * width, rows[row]
        length = min(width, len(x) - start)
        for i in range(0, length, LANES):
            at, count = start + i, length - i
            values = read(x, base, rule, at, count)[1] * factor * load(columns, i, count) + 0
            store(out, at, count, values)
            peak, wide = max(peak, view(abs(values), int32)), convert(values, float64)
            energy += wide * wide
    return float(int32(largest(peak)).view(float32)), float(total(energy))


@compiled
def _take_outliers(x: Any, limit: float, step: float) -> tuple[Any, Any, float]:
    # Pages that are never written take no memory.
    positions, integers, count, taken = np.empty(len(x), int32), np.empty(len(x), int32), 0, 0.0
    for start in range(0, len(x), LANES):
        found = mask_bits(abs(load(x, start, len(x) - start)) > limit)
        while found:
            at, found = start + int32(trailing_zeros(found)), found & found - uint64(1)
            value, level = x[at], np.rint(x[at] / float32(step))
            x[at] = value - level * float32(step)
            positions[count], integers[count] = at, level
            count, taken = count + 1, taken + float64(value) ** 2 - float64(x[at]) ** 2
    return positions[:count].copy(), integers[:count].copy(), taken
