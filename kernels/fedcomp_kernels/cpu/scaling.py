"""Scales a tensor's rows and columns, fused with what comes before or after that.

A tensor is flat, and its rows are as long as ``columns``. The last may be short.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, float64, int32, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen, inlined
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

_LARGEST_CODE = 60
_POWERS = np.ldexp(1.0, np.arange(-_LARGEST_CODE, _LARGEST_CODE + 1))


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
    found = map(_take_outliers, arrays, map(float, limits), map(float, steps))
    return [(Sparse(positions, integers), taken) for positions, integers, taken in found]


def scale_in_place(x: Floats, rows: Floats, columns: Floats, offset: float = 0) -> float:
    """As :func:`scale_lines`, and then add an offset. Return the array's new peak."""
    return _scale_in_place(x, *_factors(len(x), rows, columns), float(offset))


def _factors(size: int, rows: Floats, columns: Floats) -> tuple[Floats, Floats]:
    if len(rows) * len(columns) < size:
        raise ValueError(f"{len(rows)} rows of {len(columns)} do not hold {size} values")
    return frozen(rows, float32), frozen(columns, float32)


def line_codes(
    energies: NDArray[np.float64], median: float, far: float, near: float
) -> tuple[NDArray[np.int32], tuple[tuple[float, ...], ...]]:
    """Return two sets of exponents for the lines' squared scales, and four sums for each.

    The first set scales only lines that are ``far`` octaves from the median, and the second all.
    No line ends more than ``near`` octaves from it, and no exponent is beyond 60. Over the lines
    that have any energy, the sums are of the squared scale s, the energy e over the median, e / s
    and s / e.
    """
    codes = np.empty((2, len(energies)), int32)
    return codes, _line_codes(frozen(energies, float64), float(median), far, near, codes)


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


@compiled
def _scale_in_place(x: Any, rows: Any, columns: Any, offset: float) -> float:
    peak, width = full(int32(0)), len(columns)
    for row in range(-(-len(x) // width)):
        start, factor = row * width, rows[row]
        length = min(width, len(x) - start)
        for i in range(0, length, LANES):
            count = length - i
            values = load(x, start + i, count) * factor * load(columns, i, count) + offset
            store(x, start + i, count, values)
            peak = max(peak, view(abs(values), int32))
    return float(int32(largest(peak)).view(float32))


@compiled
def _line_codes(energies: Any, median: float, far: float, near: float, codes: Any) -> Any:
    few = every = (0.0, 0.0, 0.0, 0.0)
    for i in range(len(energies)):
        codes[0, i] = codes[1, i] = 0
        if energies[i] > 0:
            energy = energies[i] / median
            octaves = np.log2(energy) / 2
            ideal = np.rint(2 * octaves - min(max(octaves, -2 * near), 2 * near))
            codes[1, i] = min(max(ideal, -_LARGEST_CODE), _LARGEST_CODE)
            codes[0, i] = codes[1, i] if abs(octaves) > far else 0
            few, every = (
                _with_line(few, energy, codes[0, i]),
                _with_line(every, energy, codes[1, i]),
            )
    return few, every


@inlined
def _with_line(sums: Any, energy: float, code: Any) -> Any:
    scale, inverse = _POWERS[_LARGEST_CODE + code], _POWERS[_LARGEST_CODE - code]
    return (
        sums[0] + scale,
        sums[1] + energy,
        sums[2] + energy * inverse,
        sums[3] + scale * (1 / energy),
    )
