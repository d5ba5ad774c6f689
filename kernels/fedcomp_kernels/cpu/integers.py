"""Loops over the integers of a lattice, which are mostly narrow, and change in few places."""

from typing import Any

import numpy as np
from numpy import float32, int32, int64, uint64
from numpy.typing import NDArray

from fedcomp_kernels import parallel
from fedcomp_kernels.jit import brief, compiled, inlined, readable, writable
from fedcomp_kernels.reference import Floats
from fedcomp_kernels.vectors import LANES, convert, floor, load, store, where

from .loops import BLOCK, append_beyond

_LARGEST = float32(2**30)
_LARGEST_FLOAT = float(np.finfo(float32).max)


def multiples(integers: NDArray[Any], step: float) -> Floats:
    """Return the float32 products of flat integers and a step."""
    values = np.empty(len(integers), float32)
    _multiples(readable(integers), float32(step), values)
    return values


def add_at(target: NDArray[Any], positions: NDArray[Any], values: NDArray[Any]) -> bool:
    """Add integers at distinct positions, in place. Return False if any sum has wrapped around."""
    if len(values) != len(positions) or (len(positions) and positions[-1] >= len(target)):
        raise ValueError(f"the positions do not fit {len(values)} values, or {len(target)} places")
    return _add_at(writable(target), readable(positions, int32), readable(values))


def add_multiples_at(
    target: NDArray[Any], positions: NDArray[Any], integers: NDArray[Any], step: float
) -> None:
    """Add the float32 products of integers and a step to floats at distinct positions, in place."""
    if len(integers) != len(positions) or (len(positions) and positions[-1] >= len(target)):
        raise ValueError(
            f"the positions do not fit {len(integers)} values, or {len(target)} places"
        )
    levels = readable(integers)
    _add_multiples_at(writable(target), readable(positions, int32), levels, float32(step))


def cells(x: Floats, step: float, has_zeros: bool) -> NDArray[np.int32]:
    """Return ``floor(x / step)``. With ``has_zeros``, add 1 wherever ``x`` is positive."""
    x, integers = readable(x, float32), np.empty(len(x), int32)
    parallel.in_pieces(lambda at: _cells(x[at], float32(step), has_zeros, integers[at]), len(x))
    return integers


def cell_ends(
    low: float, high: float, step: float, has_zeros: bool
) -> tuple[tuple[int, int], tuple[float, float]]:
    """Return the cells of a range's two ends, and their centres, kept within the range."""
    cells, centres = _cell_ends(float(low), float(high), float(step), has_zeros)
    return cells, centres


def cell_moves(
    x: Floats, held: NDArray[Any], step: float, has_zeros: bool, lag: float, ends: Any
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the positions and sizes of the changes that take the integers ``held`` to ``x``.

    A value stays in its cell until it is ``lag`` steps past the edge, or changes its sign, or
    reaches one of the two cells in ``ends``.
    """
    if len(x) != len(held):
        raise ValueError(f"{len(x)} values cannot be compared with {len(held)} integers")
    x, held = readable(x, float32), readable(held)
    limits = float32(1 / 2 + lag), int32(ends[0]), int32(ends[1])

    def find(at: slice) -> NDArray[np.int32]:
        # Pages that are never written take no memory.
        lists = np.empty((2, len(part := x[at]) + 64), int32)
        count = _cell_moves(part, held[at], at.start, float32(step), has_zeros, limits, lists)
        return lists[:, :count]

    found = parallel.in_pieces(find, len(x))
    both = np.concatenate(found, axis=1) if len(found) > 1 else found[0]
    return both[0], both[1]


@compiled
def _multiples(integers: Any, step: Any, values: Any) -> None:
    for i in range(len(integers)):
        values[i] = float32(integers[i]) * step


@compiled
def _add_at(target: Any, positions: Any, values: Any) -> bool:
    fits = True
    for i in range(len(positions)):
        at = uint64(positions[i])
        total = target[at] + int64(values[i])
        target[at] = total
        fits &= target[at] == total
    return fits


@compiled
def _add_multiples_at(target: Any, positions: Any, integers: Any, step: Any) -> None:
    for i in range(len(positions)):
        target[uint64(positions[i])] += float32(integers[i]) * step


@inlined
def _cell(value: Any, step: Any, has_zeros: Any) -> Any:
    steps = value / step
    steps = min(steps, _LARGEST) if steps > -_LARGEST else -_LARGEST  # NaN goes to the end too.
    cell = int32(np.floor(steps))
    # The quotient of a tiny negative value may be -0.
    return min(cell, int32(-1)) if value < 0 else int32(cell + (has_zeros & (value > 0)))


@inlined
def _centre(integer: Any, has_zeros: Any) -> Any:
    """In steps."""
    return float32(integer) - float32(has_zeros & (integer > 0)) + float32(0.5)


@compiled
def _cells(x: Any, step: Any, has_zeros: bool, integers: Any) -> None:
    for i in range(len(x)):
        integers[i] = _cell(x[i], step, has_zeros)


@inlined
def _cell_end(end: float, low: float, high: float, step: Any, has_zeros: bool) -> Any:
    cell = _cell(float32(min(max(end, -_LARGEST_FLOAT), _LARGEST_FLOAT)), step, has_zeros)
    centre = float32(0) if has_zeros and cell == 0 else _centre(cell, has_zeros) * step
    return cell, min(max(np.float64(centre), low), high)


@brief
def _cell_ends(low: float, high: float, step: float, has_zeros: bool) -> Any:
    first, bottom = _cell_end(low, low, high, float32(step), has_zeros)
    last, top = _cell_end(high, low, high, float32(step), has_zeros)
    return (first, last), (bottom, top)


@compiled
def _cell_moves(
    x: Any, held: Any, first: int, step: Any, has_zeros: bool, limits: Any, lists: Any
) -> int:
    block, count, positions, changes = np.empty(BLOCK, int32), uint64(0), lists[0], lists[1]
    reach, bottom, top = limits
    for start in range(0, len(x), BLOCK):
        length = min(BLOCK, len(x) - start)
        for i in range(0, length, LANES):
            values = load(x, start + i, length - i)
            old = convert(load(held, start + i, length - i), int32)
            steps = values / step
            new = convert(floor(min(max(steps, -_LARGEST), _LARGEST)), int32)
            centre = convert(old, float32) + 0.5
            new = where(values < 0, min(new, -1), new)
            may_stay = (new ^ old) >= 0
            if has_zeros:
                new, centre = where(values > 0, new + 1, new), where(old > 0, centre - 1, centre)
                may_stay = may_stay & (new != 0) & (old != 0)
            may_stay = may_stay & (abs(steps - centre) < reach) & (new > bottom) & (new < top)
            store(block, i, LANES, where(may_stay, old, new) - old)
        count = append_beyond(0, block, length, first + start, positions, changes, count)
    return int(count)
