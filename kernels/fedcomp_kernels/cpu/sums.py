"""Sums over a whole tensor and over its lines, each in one pass through memory.

A tensor is flat, and is taken as rows of ``width`` values, of which the last may be short. A row
is read once, and then stays in the cache while short loops that vectorise go over it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64, int32
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen, inlined, summing
from fedcomp_kernels.operands import Difference
from fedcomp_kernels.reference import Floats, materialize

_Sums = NDArray[np.float64]
_PIECE = 2048  # A longer row goes in pieces, which fit the first-level cache.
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
def _extreme_keys(patterns: Any, low: Any, high: Any) -> Any:
    """Floats sort like their patterns, once those of negative ones are flipped."""
    for i in range(len(patterns)):
        key = int32(patterns[i] ^ (int32(patterns[i] >> int32(31)) & _MAGNITUDE))
        low, high = min(low, key), max(high, key)
    return low, high


@inlined
def largest_magnitude(patterns: Any, best: Any) -> Any:
    """Take the int32 patterns of floats, and return the largest without its sign."""
    for i in range(len(patterns)):
        best = max(best, int32(patterns[i] & _MAGNITUDE))
    return best


@summing
def _moments(x: Any) -> Any:
    total, square = float32(0), float32(0)
    for i in range(len(x)):
        total, square = total + x[i], square + x[i] * x[i]
    return total, square


@summing
def wide_sums(x: Any) -> Any:
    """Return the sums of magnitudes and of squares, in float64, where no square overflows."""
    mass, energy = 0.0, 0.0
    for i in range(len(x)):
        mass, energy = mass + abs(float64(x[i])), energy + float64(x[i]) * float64(x[i])
    return mass, energy


@inlined
def _count(x: Any, update: Any, totals: Any) -> None:
    """A piece is short enough for two counts to share a word."""
    first, second, grown = int32(0), int32(0), int32(0)
    for i in range(len(x)):
        sent, is_still, is_zero = abs(x[i] - update[i]), update[i] == 0, x[i] == 0
        first = int32(first + int32(is_still) + int32(int32(sent == 0) << int32(16)))
        second = int32(second + int32(is_zero) + int32(int32(is_zero & is_still) << int32(16)))
        grown = int32(grown + int32((abs(x[i]) > sent) & (sent != 0)))
    for k, count in enumerate((first & 0xFFFF, first >> 16, second & 0xFFFF, second >> 16)):
        totals[4 + k] += count
    totals[8] += grown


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
    width, origin, patterns = columns.shape[1], x[0], x.view(int32)
    low, high, peak = _MAGNITUDE, int32(-(2**31)), int32(0)
    buffer, other = np.empty(_PIECE, float32), np.empty(_PIECE, float32)
    buffer_patterns, recent = buffer.view(int32), np.zeros((2, width), float32)
    for row in range(rows.shape[1]):
        end = min((row + 1) * width, len(x))
        for start in range(row * width, end, _PIECE):
            stop = min(start + _PIECE, end)
            values, sent = x[start:stop], base[start:stop]
            update, scaled = buffer[: stop - start], other[: stop - start]
            for i in range(len(values)):
                update[i] = share * values[i] - float32(sent[i]) * step
                scaled[i] = (values[i] - origin) * reply_scale
            total, square = _moments(scaled)
            totals[2] += total
            totals[3] += square
            low, high = _extreme_keys(patterns[start:stop], low, high)
            peak = largest_magnitude(buffer_patterns[: stop - start], peak)
            _count(values, update, totals)
            masses, energies = recent[0, start - row * width :], recent[1, start - row * width :]
            for i in range(len(values)):
                scaled[i] = magnitude = abs(update[i]) * scale
                masses[i] += magnitude
                energies[i] += magnitude * magnitude
            mass, energy = _moments(scaled)
            rows[0, row] += mass
            rows[1, row] += energy
        if row % 256 == 255 or end == len(x):  # Before float32 loses the small ones.
            columns += recent
            recent[:] = 0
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
    mass, energy, change = 0.0, 0.0, np.empty(_PIECE, float32)
    for start in range(0, len(x), _PIECE):
        new, old = x[start : start + _PIECE], before[start : start + _PIECE]
        for i in range(len(new)):
            change[i] = new[i] - old[i]
        found = wide_sums(change[: len(new)])
        mass, energy = mass + found[0], energy + found[1]
    return mass, energy
