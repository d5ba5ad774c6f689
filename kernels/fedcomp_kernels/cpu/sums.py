"""Sums over a whole tensor and over its lines, each in one pass through memory.

A tensor is flat, and is taken as rows of ``width`` values, of which the last may be short.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import float32, float64, int32, int64

from fedcomp_kernels import parallel
from fedcomp_kernels.jit import compiled, inlined, readable
from fedcomp_kernels.operands import ReplyProfile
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

_PIECE = 2048  # A longer row goes in pieces, whose sums float32 can hold well.
# A first guess, which suits any peak up to 2^40 times as large.
_USUAL_UNIT = 2.0**-20


def reply_sums(operands: Sequence[Any], widths: Sequence[int]) -> list[ReplyProfile]:
    found = []
    for x, width in zip(operands, widths, strict=True):
        lines = np.empty((2, -(-len(x) // width) + width))
        found.append(ReplyProfile._make([len(x), *_reply_sums(*terms(x), width, lines), *lines]))
    return found


def change_sums(x: Floats, before: Floats) -> tuple[float, float]:
    """Return the sums of the magnitudes and of the squares of a difference."""
    if len(x) != len(before):
        raise ValueError(f"tensors of {len(x)} and {len(before)} values have no difference")
    x, before = readable(x, float32), readable(before, float32)
    found = parallel.in_pieces(lambda at: _change_sums(x[at], before[at]), len(x))
    mass, energy = map(sum, zip(*found, strict=True))
    return mass, energy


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
    """Return the numbers of a ReplyProfile that follow its size, and the update's peak."""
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


@compiled
def _change_sums(x: Any, before: Any) -> tuple[float, float]:
    mass = energy = full(0.0)
    for i in range(0, len(x), LANES):
        change = convert(load(x, i, len(x) - i) - load(before, i, len(x) - i), float64)
        mass, energy = mass + abs(change), energy + change * change
    return total(mass), total(energy)
