"""Scales a tensor's rows and columns, fused with what comes before or after that.

A tensor is flat, and its rows are as long as ``columns``. The last may be short.
"""

import math
from typing import Any

import numpy as np
from numpy import float32, float64, int32
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen
from fedcomp_kernels.operands import Difference
from fedcomp_kernels.reference import Floats, materialize
from fedcomp_kernels.vectors import LANES, convert, full, largest, load, store, total, view


def scale_lines(x: Any, rows: Floats, columns: Floats) -> tuple[Floats, Floats, float]:
    """Multiply an operand by each row's factor and then each column's, as it is read.

    Return the new array, in which no zero is -0.0, each row's peak, and the sum of the squares.
    """
    if isinstance(x, Difference) and x.via is None and x.values is not None:
        terms = frozen(x.values, float32), frozen(x.base, x.base.dtype), float32(x.step)
    else:
        values = frozen(materialize(x), float32)
        terms = values, values, float32(0)
    if len(rows) * len(columns) < len(x) or len(terms[0]) != len(x):
        raise ValueError(f"{len(rows)} rows of {len(columns)} do not hold {len(x)} values")
    out, peaks = np.empty(len(x), float32), np.zeros(len(rows), int32)
    energy = _scale_lines(*terms, frozen(rows, float32), frozen(columns, float32), out, peaks)
    return out, peaks.view(float32), energy


def scale_in_place(x: Floats, rows: Floats, columns: Floats) -> float:
    """As :func:`scale_lines`, for an array that may be overwritten. Return its new peak."""
    if len(rows) * len(columns) < len(x):
        raise ValueError(f"{len(rows)} rows of {len(columns)} do not hold {len(x)} values")
    peak = _scale_in_place(x, frozen(rows, float32), frozen(columns, float32))
    return float(np.array(peak, int32).view(float32))


def line_codes(
    energies: NDArray[np.float64], median: float, far: float, near: float
) -> tuple[NDArray[np.int32], NDArray[np.float64]]:
    """Return two sets of exponents for the lines' squared scales, and four sums for each.

    The first set scales only lines that are ``far`` octaves from the median, and the second all.
    No line ends more than ``near`` octaves from it. Over the lines that have any energy, the sums
    are of the squared scale s, the energy e over the median, e / s and s / e.
    """
    codes, sums = np.zeros((2, len(energies)), int32), np.zeros((2, 4))
    _line_codes(frozen(energies, float64), float(median), far, near, codes, sums)
    return codes, sums


@compiled
def _scale_lines(
    x: Any, base: Any, step: Any, rows: Any, columns: Any, out: Any, peaks: Any
) -> float:
    energy, width = full(0.0), len(columns)
    for row in range(-(-len(x) // width)):
        start, factor, peak = row * width, rows[row], full(int32(0))
        length = min(width, len(x) - start)
        for i in range(0, length, LANES):
            at, count = start + i, length - i
            values = load(x, at, count) - convert(load(base, at, count), float32) * step
            values = values * factor * load(columns, i, count) + 0
            store(out, at, count, values)
            peak, wide = max(peak, view(abs(values), int32)), convert(values, float64)
            energy += wide * wide
        peaks[row] = largest(peak)
    return float(total(energy))


@compiled
def _scale_in_place(x: Any, rows: Any, columns: Any) -> Any:
    peak, width = full(int32(0)), len(columns)
    for row in range(-(-len(x) // width)):
        start, factor = row * width, rows[row]
        length = min(width, len(x) - start)
        for i in range(0, length, LANES):
            values = load(x, start + i, length - i) * factor * load(columns, i, length - i) + 0
            store(x, start + i, length - i, values)
            peak = max(peak, view(abs(values), int32))
    return largest(peak)


@compiled
def _line_codes(
    energies: Any, median: float, far: float, near: float, codes: Any, sums: Any
) -> None:
    for i in range(len(energies)):
        if energies[i] > 0:
            energy = energies[i] / median
            octaves = np.log2(energy) / 2
            code = int32(np.rint(2 * octaves - min(max(octaves, -2 * near), 2 * near)))
            for k in range(2):
                codes[k, i] = code if k or abs(octaves) > far else 0
                scale = math.ldexp(1.0, codes[k, i]) if codes[k, i] else 1.0
                for j, term in enumerate((scale, energy, energy / scale, scale / energy)):
                    sums[k, j] += term
