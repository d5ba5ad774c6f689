"""Reads operands in compiled loops, so that an update is never written out in order to be read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, int32, uint64
from numpy.typing import NDArray

from fedcomp_kernels import reference
from fedcomp_kernels.jit import compiled, inlined, readable
from fedcomp_kernels.operands import Centres, Difference
from fedcomp_kernels.reference import Floats
from fedcomp_kernels.vectors import LANES, convert, first_lanes, full, load, mask_bits, store, where

# What a base is.
_NOTHING, _FLOATS, _CELLS, _CELLS_AND_ZEROS = 0.0, 1.0, 2.0, 3.0
_NO_ENDS = (-math.inf, math.inf) * 2
_NO_BASE = readable(np.empty(0), float32), (_NOTHING, 0.0, *_NO_ENDS)


def materialize(x: Any, part: Any = slice(None)) -> Floats:
    """As the reference's, with the centres of cells from a compiled loop."""
    if isinstance(x, Difference):
        return reference.subtract(x, part, materialize(x.base, part))
    if not isinstance(x, Centres):
        return np.asarray(x[part], float32)
    if not isinstance(part, slice) or (x.scales and part != slice(None)):
        return reference.materialize(x, part)
    integers, stride = readable(x.integers[part.start : part.stop]), part.step or 1
    rows, columns = (readable(y, float32) for y in x.scales) if x.scales else _NO_BASE[:1] * 2
    values = np.empty(-(-len(integers) // stride), float32)
    _centres(integers, stride, _rule(x), rows, columns, values)
    return values


def terms(x: Any) -> tuple[Floats, NDArray[Any], tuple[float, ...]]:
    """Return an operand as the values, the base and the rule that :func:`read` takes."""
    if not isinstance(x, Difference):
        return readable(materialize(x), float32), *_NO_BASE
    values, base = readable(x.values, float32), x.base
    if len(base) != len(values):
        raise ValueError(f"{len(base)} values cannot be subtracted from {len(values)}")
    if isinstance(base, Centres) and not base.scales and x.via is None and x.sign > 0:
        return values, readable(base.integers), _rule(base)
    floats = readable(reference.rounded_to(materialize(base), x.via), float32)
    return values, floats, (_FLOATS, float(x.sign), *_NO_ENDS)


def find_zeros(operands: Sequence[Any]) -> list[NDArray[np.int32]]:
    return [_find_zeros(*terms(x)) for x in operands]


def _rule(x: Centres) -> tuple[float, ...]:
    return _CELLS_AND_ZEROS if x.has_zeros else _CELLS, float(x.step), *map(float, x.ends)


@inlined
def _unbounded(cells: Any, rule: Any) -> Any:
    if rule[0] == _CELLS:
        return (cells + 0.5) * rule[1]
    return where(cells != 0, (where(cells > 0, cells - 1, cells) + 0.5) * rule[1], 0)


@inlined
def _bounded(centres: Any, rule: Any) -> Any:
    centres = where(centres <= rule[2], full(float32(rule[4])), centres)
    return where(centres >= rule[3], full(float32(rule[5])), centres)


@inlined
def read(x: Any, base: Any, rule: Any, at: Any, count: Any) -> Any:
    """Return a vector of an operand's values, and one of the operand. Lanes past the end are 0."""
    values = load(x, at, count)
    if rule[0] == _NOTHING:
        return values, values
    held = convert(load(base, at, count), float32)
    if rule[0] == _FLOATS:
        return values, values - held * rule[1]
    update = values - _bounded(_unbounded(held, rule), rule)
    return values, update if count >= LANES else where(first_lanes(count), update, 0)


@compiled
def strided(x: Any, stride: int) -> Any:
    """Return every ``stride``-th item, contiguous. NumPy would let go of the GIL just for that."""
    if stride == 1:
        return x
    found = np.empty(-(-len(x) // stride), x.dtype)
    for i in range(len(found)):
        found[i] = x[uint64(i * stride)]
    return found


@compiled
def _centres(held: Any, stride: int, rule: Any, rows: Any, columns: Any, values: Any) -> None:
    integers = strided(held, stride)
    width = len(columns) or max(len(integers), 1)
    for row in range(-(-len(integers) // width)):
        start = row * width
        length = min(width, len(integers) - start)
        for i in range(0, length, LANES):
            centres = _unbounded(convert(load(integers, start + i, length - i), float32), rule)
            if len(columns):
                centres = centres * rows[row] * load(columns, i, length - i)
            store(values, start + i, length - i, _bounded(centres, rule))


@compiled
def _find_zeros(x: Any, base: Any, rule: Any) -> Any:
    positions, count = np.empty(len(x), int32), 0  # Pages that are never written take no memory.
    for i in range(0, len(x), LANES):
        left = len(x) - i
        found = mask_bits((read(x, base, rule, i, left)[1] == 0) & first_lanes(min(left, LANES)))
        while found:
            positions[count] = i + int32(trailing_zeros(found))
            count, found = count + 1, found & found - uint64(1)
    return positions[:count].copy()
