"""Sums over a whole tensor and over its lines, each in one pass through memory.

A tensor is flat, and is taken as rows of ``width`` values, of which the last may be short.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import float32, float64, int32, int64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen, inlined, plus, summing
from fedcomp_kernels.operands import ReplySums
from fedcomp_kernels.reference import Floats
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
    view,
    where,
)

from .reading import read, terms

_Sums = NDArray[np.float64]
_PIECE = 2048  # A longer row goes in pieces, whose sums float32 can hold well.
# A first guess, which suits any peak up to 2^40 times as large.
_USUAL_UNIT = 2.0**-20


def reply_sums(operands: Sequence[Any], widths: Sequence[int]) -> list[ReplySums]:
    found = []
    for x, width in zip(operands, widths, strict=True):
        lines = np.empty((2, -(-len(x) // width) + width))
        found.append(ReplySums(*_reply_sums(*terms(x), width, lines), lines))
    return found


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


@inlined
def _counted(counts: Any, mask: Any) -> Any:
    return where(mask, counts + 1, counts)


@inlined
def _unit(peak: float, guess: float) -> float:
    """Values are divided by a power of two near their peak, so that float32 holds their squares."""
    if peak == 0 or not peak < math.inf or guess / 2 <= peak <= guess * 2**40:
        return guess
    return math.ldexp(1.0, min(max(math.frexp(peak)[1], -100), 100))


@compiled
def _reply_sums(x: Any, base: Any, rule: Any, width: int, lines: Any) -> Any:
    room, units = np.empty((2, width + LANES), float32), (_USUAL_UNIT, _USUAL_UNIT)
    while True:
        found, update_peak = _sum_in_units(x, base, rule, units, width, room, lines)
        fitting = _unit(found[0], units[0]), _unit(update_peak, units[1])
        if fitting == units:
            return found
        units = fitting


@inlined
def _sum_in_units(
    x: Any, base: Any, rule: Any, units: Any, width: int, room: Any, lines: Any
) -> Any:
    """Return the numbers of a ReplySums, and the update's peak."""
    height, masses, energies, unit = lines.shape[1] - width, room[0], room[1], units[1]
    origin, nothing = x[0], full(float32(0))  # Sums about a value nearby lose less to an offset.
    reply_scale, scale = float32(1 / units[0]), float32(1 / unit)
    low, high, update_peak, peak = full(origin), full(origin), nothing, full(int32(0))
    distances = squares = full(0.0)
    still = zeros = kept_zeros = full(int32(0))
    all_mass, all_energy, padding = 0.0, 0.0, 0
    for i in range(width + LANES):
        masses[i] = energies[i] = 0
    for row in range(height):
        first, row_mass, row_energy = row * width, 0.0, 0.0
        length = min(width, len(x) - first)
        for start in range(0, length, _PIECE):
            distance = square = mass = energy = nothing
            for i in range(start, min(start + _PIECE, length), LANES):
                count = length - i
                values, update = read(x, base, rule, first + i, count)
                size = abs(update)
                if mask_bits(min(size, abs(values)) == 0):  # In most updates this is rare.
                    still, zeros = _counted(still, size == 0), _counted(zeros, values == 0)
                    kept_zeros = _counted(kept_zeros, (values == 0) & (size == 0))
                peak = max(peak, view(abs(values), int32))  # As bit patterns, NaN is the largest.
                if count < LANES:
                    values = where(first_lanes(count), values, origin)
                low, high, update_peak = min(low, values), max(high, values), max(update_peak, size)
                centred, size = (values - origin) * reply_scale, size * scale
                distance, square = distance + centred, square + centred * centred
                mass, energy = mass + size, energy + size * size
                store(masses, i, LANES, load(masses, i, LANES) + size)
                store(energies, i, LANES, load(energies, i, LANES) + size * size)
            distances += convert(distance, float64)
            squares += convert(square, float64)
            row_mass, row_energy = (
                row_mass + total(mass) * unit,
                row_energy + total(energy) * unit**2,
            )
        lines[0, row], lines[1, row] = row_mass, row_energy
        all_mass, all_energy = all_mass + row_mass, all_energy + row_energy
        padding += -length % LANES  # The lanes past the end were counted as zeros.
        if row % 256 == 255 or row + 1 == height:  # Before float32 loses the small ones.
            for i in range(width):
                at = height + i
                lines[0, at] = (lines[0, at] if row > 255 else 0) + masses[i] * unit
                lines[1, at] = (lines[1, at] if row > 255 else 0) + energies[i] * unit**2
                masses[i] = energies[i] = 0
    found = (
        float64(int32(largest(peak)).view(float32)),
        float64(smallest(low)),
        float64(largest(high)),
        max(total(squares) - total(distances) ** 2 / len(x), 0.0) * units[0] ** 2,
        total(convert(still, int64)) - padding,
        total(convert(zeros, int64)) - padding,
        total(convert(kept_zeros, int64)) - padding,
        all_mass,
        all_energy,
    )
    return found, float64(largest(update_peak))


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
