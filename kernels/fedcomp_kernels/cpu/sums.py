"""Sums over a whole tensor and over its lines, each in one pass through memory.

A tensor is flat, and is taken as rows of ``width`` values, of which the last may be short.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64, int32, int64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen, inlined, plus, summing
from fedcomp_kernels.operands import Difference
from fedcomp_kernels.reference import Floats, materialize
from fedcomp_kernels.vectors import (
    LANES,
    convert,
    first_lanes,
    full,
    largest,
    load,
    mask_bits,
    smallest,
    store,
    total,
    where,
)

_Sums = NDArray[np.float64]
_PIECE = 2048  # A longer row goes in pieces, whose sums float32 can hold well.


class ReplySums(NamedTuple):
    """``totals`` has the reply's extremes, the sum and the square of its distances from its first
    value, and the three counts of a profile. The lines have the update's masses, then its energies.
    """

    totals: _Sums
    rows: _Sums
    columns: _Sums
    peak: float  # The update's.


def reply_sums(reply: Any, update: Any, width: int, reply_unit: float, unit: float) -> ReplySums:
    """Sum a finite reply and its update, each divided by its unit. Both are operands."""
    x = frozen(materialize(reply), float32)
    if isinstance(update, Difference) and update.via is None and _is_view(update.values, x):
        terms = float32(1), frozen(update.base, update.base.dtype), float32(update.step)
    else:
        terms = float32(0), frozen(materialize(update), float32), float32(-1)
    if len(terms[1]) != len(x):
        raise ValueError(f"a reply of {len(x)} values has an update of {len(terms[1])}")
    totals, rows, columns = np.zeros(7), np.zeros((2, -(-len(x) // width))), np.zeros((2, width))
    peak = _reply_sums(x, *terms, float32(1 / reply_unit), float32(1 / unit), totals, rows, columns)
    return ReplySums(totals, rows, columns, peak)


def line_sums(x: NDArray[np.floating[Any]], width: int) -> tuple[_Sums, _Sums]:
    """Return, by row and by column, the counts of non-zeros, the sums of magnitudes, values and
    squares, and the counts of positive values. ``x`` is float32 or float64.
    """
    rows, columns = np.zeros((5, -(-len(x) // width))), np.zeros((5, width))
    _line_sums(frozen(x, x.dtype.type), rows, columns)
    return rows, columns


def change_sums(x: Floats, before: Floats) -> tuple[float, float]:
    """Return the sums of the magnitudes and of the squares of a difference."""
    if len(x) != len(before):
        raise ValueError(f"tensors of {len(x)} and {len(before)} values have no difference")
    return _change_sums(frozen(x, float32), frozen(before, float32))


def _is_view(values: Any, x: Floats) -> bool:
    return values is not None and values.ctypes.data == x.ctypes.data


@inlined
def _counted(counts: Any, mask: Any) -> Any:
    return where(mask, counts + 1, counts)


@compiled
def _reply_sums(
    x: Any,
    share: Any,
    base: Any,
    step: Any,
    reply_scale: Any,
    scale: Any,
    totals: Any,
    rows: Any,
    columns: Any,
) -> float:
    """The update is ``share * x - base * step``. Return its peak."""
    width, origin, nothing = columns.shape[1], x[0], full(float32(0))
    low, high, peak = full(origin), full(origin), nothing
    distances = squares = full(0.0)
    still = zeros = kept_zeros = full(int32(0))
    masses, energies = np.zeros(width + LANES, float32), np.zeros(width + LANES, float32)
    for row in range(rows.shape[1]):
        first = row * width
        length = min(width, len(x) - first)
        for start in range(0, length, _PIECE):
            distance = square = mass = energy = nothing
            for i in range(start, min(start + _PIECE, length), LANES):
                count = length - i
                values = load(x, first + i, count)
                update = values * share - convert(load(base, first + i, count), float32) * step
                size = abs(update)
                if mask_bits(min(size, abs(values)) == 0):  # In most updates this is rare.
                    still, zeros = _counted(still, size == 0), _counted(zeros, values == 0)
                    kept_zeros = _counted(kept_zeros, (values == 0) & (size == 0))
                if count < LANES:
                    values = where(first_lanes(count), values, origin)
                low, high, peak = min(low, values), max(high, values), max(peak, size)
                centred, size = (values - origin) * reply_scale, size * scale
                distance, square = distance + centred, square + centred * centred
                mass, energy = mass + size, energy + size * size
                store(masses, i, LANES, load(masses, i, LANES) + size)
                store(energies, i, LANES, load(energies, i, LANES) + size * size)
            distances += convert(distance, float64)
            squares += convert(square, float64)
            rows[0, row] += total(mass)
            rows[1, row] += total(energy)
        for k in range(4, 7):  # The lanes past the end were counted as zeros.
            totals[k] -= -length % LANES
        if row % 256 == 255 or row + 1 == rows.shape[1]:  # Before float32 loses the small ones.
            for i in range(width):
                columns[0, i] += masses[i]
                columns[1, i] += energies[i]
                masses[i] = energies[i] = 0
    totals[0], totals[1] = smallest(low), largest(high)
    totals[2], totals[3] = total(distances), total(squares)
    for k, counts in enumerate((still, zeros, kept_zeros)):
        totals[4 + k] += total(convert(counts, int64))
    return float(largest(peak))


@summing
def _row_sums(x: Any, rows: Any, row: Any) -> None:
    non_zeros, mass, total, square, positives = int32(0), 0.0, 0.0, 0.0, int32(0)
    for i in range(len(x)):
        value = float64(x[i])
        non_zeros, positives = int32(non_zeros + (x[i] != 0)), int32(positives + (x[i] > 0))
        mass, total, square = mass + abs(value), total + value, square + value * value
    for k, found in enumerate((float64(non_zeros), mass, total, square, float64(positives))):
        rows[k, row] = found


@compiled
def _line_sums(x: Any, rows: Any, columns: Any) -> None:
    width = columns.shape[1]
    non_zeros, positives = np.zeros(width, int32), np.zeros(width, int32)
    masses, totals, squares = columns[1], columns[2], columns[3]
    for row in range(rows.shape[1]):
        values = x[row * width : (row + 1) * width]
        _row_sums(values, rows, row)
        for i in range(len(values)):
            non_zeros[i] = int32(non_zeros[i] + (values[i] != 0))
            positives[i] = int32(positives[i] + (values[i] > 0))
        for i in range(len(values)):
            value = float64(values[i])
            masses[i] += abs(value)
            totals[i] += value
            squares[i] += value * value
    for i in range(width):
        columns[0, i], columns[4, i] = non_zeros[i], positives[i]


@compiled
def _change_sums(x: Any, before: Any) -> tuple[float, float]:
    mass, energy = 0.0, 0.0
    for i in range(len(x)):
        change = float64(x[i] - before[i])
        mass, energy = plus(mass, abs(change)), plus(energy, change * change)
    return mass, energy
