"""Loops over the integers of a lattice, which are mostly narrow, and change in few places."""

from typing import Any

import numpy as np
from numpy import float32, int32, int64, uint64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen
from fedcomp_kernels.reference import Floats

from .loops import BLOCK, append_beyond

_LARGEST = float32(2**30)


def multiples(integers: NDArray[Any], step: float) -> Floats:
    """Return the float32 products of flat integers and a step."""
    values = np.empty(len(integers), float32)
    _multiples(frozen(integers, integers.dtype.type), float32(step), values)
    return values


def add_at(target: NDArray[Any], positions: NDArray[Any], values: NDArray[Any]) -> bool:
    """Add integers at distinct positions, in place. Return False if any sum has wrapped around."""
    if len(values) != len(positions) or (len(positions) and positions[-1] >= len(target)):
        raise ValueError(f"the positions do not fit {len(values)} values, or {len(target)} places")
    return _add_at(target, frozen(positions, int32), frozen(values, values.dtype.type))


def add_multiples_at(
    target: NDArray[Any], positions: NDArray[Any], integers: NDArray[Any], step: float
) -> None:
    """Add the float32 products of integers and a step to floats at distinct positions, in place."""
    if len(integers) != len(positions) or (len(positions) and positions[-1] >= len(target)):
        raise ValueError(
            f"the positions do not fit {len(integers)} values, or {len(target)} places"
        )
    levels = frozen(integers, integers.dtype.type)
    _add_multiples_at(target, frozen(positions, int32), levels, float32(step))


def moves(
    x: Floats, held: NDArray[Any], step: float, band: float
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the positions and sizes of the changes that round ``x / step`` to nearest.

    A value stays as it is ``held`` until it is ``band`` steps past the halfway point.
    """
    if len(x) != len(held):
        raise ValueError(f"{len(x)} values cannot be compared with {len(held)} integers")
    # Pages that are never written take no memory.
    positions, changes = np.empty(len(x) + 64, int32), np.empty(len(x) + 64, int32)
    options = float32(step), float32(1 / 2 + band)
    count = _moves(frozen(x, float32), frozen(held, held.dtype.type), *options, positions, changes)
    return positions[:count], changes[:count]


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


@compiled
def _moves(x: Any, held: Any, step: Any, reach: Any, positions: Any, changes: Any) -> int:
    block, count = np.empty(BLOCK, int32), uint64(0)
    for start in range(0, len(x), BLOCK):
        values, old = x[start : start + BLOCK], held[start : start + BLOCK]
        for i in range(len(values)):
            steps = min(max(values[i] / step, -_LARGEST), _LARGEST)
            stays = reach > float32(0.5) and abs(steps - float32(old[i])) <= reach
            block[i] = int32(0) if stays else int32(int32(np.rint(steps)) - int32(old[i]))
        count = append_beyond(0, block, len(values), start, positions, changes, count)
    return int(count)
