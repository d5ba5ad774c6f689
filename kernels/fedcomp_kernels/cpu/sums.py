"""Sums over a whole tensor and over its lines, each in one pass through memory.

A tensor is flat, and is taken as rows of ``width`` values, of which the last may be short.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64, int32, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen, inlined, larger_magnitude, plus, summing
from fedcomp_kernels.operands import Difference
from fedcomp_kernels.reference import Floats, materialize

_Sums = NDArray[np.float64]
_PIECE = 2048  # A longer row goes in pieces, whose sums float32 can hold well.
_MAGNITUDE = int32(0x7FFFFFFF)


class ReplySums(NamedTuple):
    """``totals`` has the reply's extremes, the sum and the square of its distances from its first
    value, and the five counts of a profile. The lines have the update's masses, then its energies.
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
    totals, rows, columns = np.zeros(9), np.zeros((2, -(-len(x) // width))), np.zeros((2, width))
    keys = _reply_sums(x, *terms, float32(1 / reply_unit), float32(1 / unit), totals, rows, columns)
    totals[0], totals[1], peak = _from_keys(keys)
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


def _from_keys(keys: tuple[int, ...]) -> list[float]:
    patterns = np.array([key ^ (key >> 31 & 0x7FFFFFFF) for key in keys], int32)
    return list(patterns.view(float32).tolist())


@inlined
def _sort_key(value: Any) -> Any:
    """Floats sort like their patterns, once those of negative ones are flipped."""
    pattern = float32(value).view(int32)
    return int32(pattern ^ (int32(pattern >> int32(31)) & _MAGNITUDE))


@inlined
def _count_both(counts: Any, first: Any, second: Any) -> Any:
    """A piece is short enough for two counts to share a word."""
    return int32(counts + int32(first) + int32(int32(second) << int32(16)))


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
) -> tuple[int, int, int]:
    """The update is ``share * x - base * step``."""
    width, origin = columns.shape[1], x[0]
    low, high, peak = _MAGNITUDE, int32(-(2**31)), int32(0)
    masses, energies = np.zeros(width, float32), np.zeros(width, float32)
    for row in range(rows.shape[1]):
        first = uint64(row * width)
        length = min(width, len(x) - row * width)
        for start in range(0, length, _PIECE):
            total = square = mass = energy = float32(0)
            still = zeros = grown = int32(0)
            for i in range(min(_PIECE, length - start)):
                column = uint64(start + i)
                value = x[first + column]
                update = share * value - float32(base[first + column]) * step
                centred, magnitude = (value - origin) * reply_scale, abs(update) * scale
                total, square = plus(total, centred), plus(square, centred * centred)
                mass, energy = plus(mass, magnitude), plus(energy, magnitude * magnitude)
                masses[column] += magnitude
                energies[column] += magnitude * magnitude
                key, sent = _sort_key(value), abs(value - update)
                low, high, peak = min(low, key), max(high, key), larger_magnitude(peak, update)
                still = _count_both(still, update == 0, sent == 0)
                zeros = _count_both(zeros, value == 0, (value == 0) & (update == 0))
                grown = int32(grown + int32((abs(value) > sent) & (sent != 0)))
            totals[2] += total
            totals[3] += square
            for k, count in enumerate((still & 0xFFFF, still >> 16, zeros & 0xFFFF, zeros >> 16)):
                totals[4 + k] += count
            totals[8] += grown
            rows[0, row] += mass
            rows[1, row] += energy
        if row % 256 == 255 or row + 1 == rows.shape[1]:  # Before float32 loses the small ones.
            for i in range(width):
                columns[0, i] += masses[i]
                columns[1, i] += energies[i]
                masses[i] = energies[i] = 0
    return int(low), int(high), int(peak)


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
