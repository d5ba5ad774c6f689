"""Chooses the scales of a sketch's lines, and applies them to what is decoded.

``fedcomp._compressors.parts.whitening`` has the terms and the rule. Arrays have an item for each
row, and then for each column.
"""

import math
from typing import Any

import numpy as np
from numpy import float32, float64, int32, int64, uint64
from numpy.typing import NDArray

from fedcomp_kernels import parallel
from fedcomp_kernels.jit import brief, compiled, inlined, readable, summing, writable
from fedcomp_kernels.operands import LineCodes, WhiteningRule
from fedcomp_kernels.reference import Floats
from fedcomp_kernels.vectors import LANES, full, largest, load, store, view

_LARGEST_CODE = 60
_ENOUGH_LINES = 128  # For a median. It only says which lines need no code.
_CODES = np.arange(-_LARGEST_CODE, _LARGEST_CODE + 1)
_SCALES = np.ldexp(np.where(_CODES & 1, math.sqrt(2), 1).astype(float32), _CODES >> 1)


def line_codes(
    energies: NDArray[np.float64], rows: int, size: int, noise: float, rule: WhiteningRule
) -> LineCodes:
    """``energies`` has the sums of the squares in the lines of a tensor of ``size`` values."""
    found = _line_codes(readable(energies, float64), rows, size, float(noise), tuple(rule))
    return LineCodes._make(found)


def line_scales(listed: tuple[NDArray[Any], ...], count: int) -> Floats:
    """Return each line's scale, given the lines with codes, those codes, and the still lines."""
    where, codes, still = listed
    if len(where) != len(codes):
        raise ValueError(f"{len(where)} lines came with {len(codes)} codes")
    lists = readable(where, int32), readable(codes, int64), readable(still, int32)
    if not _line_scales(*lists, scales := np.empty(count, float32)):
        raise ValueError(f"a scale's code is beyond {_LARGEST_CODE}, or its line does not exist")
    return scales


def restore_lines(
    x: Floats, rows: int, width: int, listed: tuple[NDArray[Any], ...], offset: float
) -> float:
    """Scale a flat tensor in place by its :func:`line_scales`, and add an offset.

    Return its new peak.
    """
    if rows * width < len(x):
        raise ValueError(f"{rows} rows of {width} do not hold {len(x)} values")
    scales = line_scales(listed, rows + width)

    def restore(at: slice) -> float:
        return _restore_lines(writable(x[at]), at.start, rows, width, scales, float(offset))

    return max(parallel.in_pieces(restore, len(x), width), key=lambda x: (math.isnan(x), x))


@inlined
def _bits_for(noise: float, rates: Any) -> float:
    """Interpolate in a table that has bits for evenly spaced logarithms of the noise."""
    first, spacing, bits = rates[0], rates[1], rates[2:]
    place = (math.log(noise) - first) / spacing
    i = int(min(max(place, 0), len(bits) - 2)) if place > 0 else 0
    return max(bits[i] + (place - i) * (bits[i + 1] - bits[i]), 0.0)


@inlined
def _power_of_two(exponent: Any) -> float:
    return float(int64(int64(exponent) + 1023 << 52).view(float64))


@summing
def _sums(energies: Any, median: float, codes: Any) -> Any:
    """Over the lines that move: of the squared scale s, the energy e, e / s and s / e."""
    scales = total = over = under = 0.0
    for i in range(len(energies)):
        energy, scale = energies[i] / median, _power_of_two(codes[i]) * (energies[i] > 0)
        scales, total = scales + scale, total + energy
        over += energy * _power_of_two(-codes[i])
        under += scale / (energy if energies[i] > 0 else 1.0)
    return scales, total, over, under


@inlined
def _octaves(energy: float) -> float:
    """Return those of the energy's root, as the middle of their quarter. An exponent has that."""
    square = min(max(energy, 2.0**-200), 2.0**200) ** 2
    return float((float64(square).view(int64) >> 52) - 1022.5) / 4


@inlined
def _median(x: Any) -> float:
    """Return the middle one of the values, which are reordered. The partition has no branches."""
    low, high, turn = 0, len(x), 0
    while True:
        turn += 1  # Pivots are spread by the golden ratio, so that no order of values is slow.
        pivot, below = x[low + int(turn * 0.618034 % 1 * (high - low))], low
        for i in range(low, high):
            value = x[i]
            x[i], x[below] = x[below], value
            below += value < pivot
        if below > len(x) // 2:
            high = below
            continue
        low = below
        for i in range(below, high):
            value = x[i]
            x[i], x[low] = x[low], value
            low += value == pivot
        if low > len(x) // 2:
            return float(pivot)


@compiled
def _choose_axis(energies: Any, codes: Any, size: int, noise: float, rule: Any) -> Any:
    """Fill in an axis's codes. Return the mean of its squared scales, and the share that moves."""
    far, near, bits_of_a_code, drowned, rates = rule
    moving, count = np.empty(len(energies)), 0
    for energy in energies:
        moving[count] = energy
        count += energy > 0
    if not count:
        return 1.0, 1.0
    median = _median(moving[: count : count // _ENOUGH_LINES | 1])
    every_code = np.empty(len(energies), int32)
    for i in range(len(energies)):
        octaves = _octaves(energies[i] / median)
        ideal = np.rint(2 * octaves - min(max(octaves, -2 * near), 2 * near))
        code = int32(min(max(ideal, -_LARGEST_CODE), _LARGEST_CODE)) * (energies[i] > 0)
        every_code[i], codes[i] = code, code * (abs(octaves) > far)
    few, every = _sums(energies, median, codes), _sums(energies, median, every_code)
    saved = _bits_for(noise * count * few[1] / few[0] / few[2], rates)
    saved -= _bits_for(noise * count * every[1] / every[0] / every[2], rates)
    if size * saved > bits_of_a_code * count or few[2] * few[3] > drowned * count**2:
        for i in range(len(codes)):
            codes[i] = every_code[i]
        few = every
    return few[0] / len(energies), count / len(energies)


@brief
def _line_codes(energies: Any, rows: int, size: int, noise: float, rule: Any) -> Any:
    codes, factors = np.zeros(len(energies), int32), np.empty(len(energies), float32)
    gain, moving = _choose_axis(energies[:rows], codes[:rows], size, noise, rule)
    across = _choose_axis(energies[rows:], codes[rows:], size, noise, rule)
    where, still = np.empty(len(codes), int32), np.empty(len(codes), int32)
    coded, stills = 0, 0
    for i in range(len(codes)):
        code = codes[i]
        factors[i] = _SCALES[uint64(_LARGEST_CODE - code)]
        where[uint64(coded)], still[uint64(stills)], codes[uint64(coded)] = i, i, code
        coded, stills = coded + (code != 0), stills + (energies[i] == 0)
    listed = where[:coded], codes[:coded], still[:stills]
    return *listed, factors, gain * across[0], moving * across[1]


@brief
def _line_scales(where: Any, codes: Any, still: Any, scales: Any) -> bool:
    for i in range(len(scales)):
        scales[i] = 1
    for i in range(len(where)):
        if not (0 <= where[i] < len(scales) and -_LARGEST_CODE <= codes[i] <= _LARGEST_CODE):
            return False
        scales[where[i]] = _SCALES[_LARGEST_CODE + codes[i]]
    for line in still:
        if not 0 <= line < len(scales):
            return False
        scales[line] = 0
    return True


@compiled
def _restore_lines(x: Any, first: int, rows: int, width: int, scales: Any, offset: float) -> float:
    """``x`` is the tensor from the value ``first`` on."""
    peak = full(int32(0))
    for row in range(-(-len(x) // width)):
        start, factor = row * width, scales[first // width + row]
        length = min(width, len(x) - start)
        for i in range(0, length, LANES):
            count = length - i
            values = load(x, start + i, count) * factor * load(scales, rows + i, count) + offset
            store(x, start + i, count, values)
            peak = max(peak, view(abs(values), int32))
    return float(int32(largest(peak)).view(float32))
