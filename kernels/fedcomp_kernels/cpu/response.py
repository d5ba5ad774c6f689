"""The arithmetic of ``fedcomp._control.response``, on samples of a tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64
from numpy.typing import NDArray

from fedcomp_kernels.jit import brief, compiled, inlined, readable
from fedcomp_kernels.reference import Floats
from fedcomp_kernels.vectors import LANES, convert, floor, full, load, store, total, where

from .reading import strided

_LARGEST = float(np.finfo(float32).max)


class Regression(NamedTuple):
    """Sums over an instrument that has been scaled to unit length.

    Attributes
    ----------
    kept
        The share of its energy that the earlier round did not explain.
    kurtosis
        The sum of its fourth powers: about 1 over the number of values that carry it.
    error, move
        Its dot products with those.
    spread
        The standard error of the last.
    """

    kept: float
    kurtosis: float
    error: float
    move: float
    spread: float


def errors_and_move(
    old: NDArray[Any], new: NDArray[Any], stride: int, sent: NDArray[Any], steps: Any, unit: float
) -> Floats:
    """Return three rows, over ``unit``: the error of rounding ``old`` to the nearest centre of a
    cell, the error of what was ``sent`` for it, and its move to ``new``.

    They are for every ``stride``-th value, which is all that ``sent`` has. ``steps`` is the cells'
    width, for all of those or for each. If it is 0, the errors are the same.
    """
    each, count = readable(np.array(steps, ndmin=1, copy=None), float64), -(-len(old) // stride)
    if len(old) != len(new) or len(sent) != count or len(each) not in (1, count):
        raise ValueError(f"{len(old)} and {len(new)} values do not match a sample of {len(sent)}")
    kind: Any = float64 if 8 in (old.itemsize, new.itemsize, sent.itemsize) else float32
    if not old.dtype == new.dtype == kind:  # Convert only the sample.
        old, new, stride = old[::stride], new[::stride], 1
    both, rows = (readable(old, kind), readable(new, kind)), np.empty((3, count), float32)
    _errors_and_move(both, stride, readable(sent, kind), each, unit, rows)
    return rows


def regress(latest: Sequence[Floats], earlier: Sequence[Floats] | None) -> Regression:
    """Each round has an instrument, an error and a move. What ``earlier`` explains goes first."""
    rows = [readable(x, float32) for x in (*latest, *(earlier or latest))]
    if len(set(map(len, rows))) > 1:
        raise ValueError("the samples differ in length")
    return Regression(*_regress(tuple(rows), bool(earlier)))


def relative_error(x: NDArray[Any], estimate: NDArray[Any]) -> float:
    """Return the norm of an estimate's error over that of the values, or 0 if they have none."""
    if len(x) != len(estimate):
        raise ValueError(f"{len(x)} values cannot be compared with {len(estimate)}")
    kind = np.result_type(x, estimate).type
    return _relative_error(readable(x, kind), readable(estimate, kind))


@inlined
def _wide(x: Any, at: Any) -> Any:
    return convert(load(x, at, len(x) - at), float64)


@inlined
def _store_narrowed(row: Any, at: Any, values: Any) -> None:
    store(row, at, len(row) - at, min(max(convert(values, float32), -_LARGEST), _LARGEST))


@compiled
def _relative_error(x: Any, estimate: Any) -> float:
    squares = errors = full(0.0)
    for i in range(0, len(x), LANES):
        values = _wide(x, i)
        error = _wide(estimate, i) - values
        squares, errors = squares + values * values, errors + error * error
    return math.sqrt(total(errors) / total(squares)) if 0 < total(squares) < math.inf else 0.0


@compiled
def _errors_and_move(both: Any, stride: int, sent: Any, steps: Any, unit: float, rows: Any) -> None:
    old, new = strided(both[0], stride), strided(both[1], stride)
    nearest, errors, moves, scale = rows[0], rows[1], rows[2], 1 / unit
    inverse = 1 / steps[0]
    for i in range(0, len(old), LANES):
        start = _wide(old, i)
        error = (_wide(sent, i) - start) * scale
        _store_narrowed(errors, i, error)
        _store_narrowed(moves, i, (_wide(new, i) - start) * scale)
        if steps[0]:
            step = full(steps[0]) if len(steps) == 1 else _wide(steps, i)
            cells = floor(start * inverse if len(steps) == 1 else start / step)
            error = where(start != 0, ((cells + 0.5) * step - start) * scale, 0)
        _store_narrowed(nearest, i, error)


@inlined
def _share(part: Any, whole: Any) -> float:
    return part / whole if whole else 0.0


@inlined
def _explained(instrument: Any, move: Any, earlier_instrument: Any, earlier_move: Any) -> Any:
    """Return the instrument's slope on the earlier one, the slope of what that leaves on the
    earlier move, and the move's slope on the earlier move.
    """
    with_first = with_second = firsts = seconds = both = moves = full(0.0)
    for i in range(0, len(move), LANES):
        x, first, second = (
            _wide(instrument, i),
            _wide(earlier_instrument, i),
            _wide(earlier_move, i),
        )
        with_first, with_second = with_first + x * first, with_second + x * second
        firsts, seconds = firsts + first * first, seconds + second * second
        both, moves = both + first * second, moves + _wide(move, i) * second
    slope, energy = _share(total(with_first), total(firsts)), total(seconds)
    left = total(with_second) - slope * total(both)
    return slope, _share(left, energy), _share(total(moves), energy)


@brief
def _regress(rows: Any, has_earlier: bool) -> tuple[float, float, float, float, float]:
    instrument, errors, moves, earlier_instrument, earlier_error, earlier_move = rows
    first, second, persistence = 0.0, 0.0, 0.0
    if has_earlier:
        first, second, persistence = _explained(instrument, moves, earlier_instrument, earlier_move)
    whole = squares = fourths = with_error = with_move = crossed = products = full(0.0)
    for i in range(0, len(moves), LANES):
        given, before = _wide(instrument, i), _wide(earlier_move, i)
        x = given - _wide(earlier_instrument, i) * first - before * second
        # The earlier move holds the response to the earlier error, so the two go out together.
        move = _wide(moves, i) - before * persistence
        error = _wide(errors, i) - _wide(earlier_error, i) * persistence
        square, product = x * x, x * move
        whole, squares, fourths = whole + given * given, squares + square, fourths + square * square
        with_error, with_move = with_error + x * error, with_move + product
        crossed, products = crossed + square * product, products + product * product
    energy = total(squares)
    if energy == 0:
        return 0.0, 0.0, 0.0, 0.0, 0.0
    # The residual of the move is what this slope leaves of it.
    scale, slope = 1 / math.sqrt(energy), total(with_move) / energy
    variance = total(products) - 2 * slope * total(crossed) + slope**2 * total(fourths)
    return (
        energy / total(whole),
        total(fourths) / energy**2,
        scale * total(with_error),
        scale * total(with_move),
        scale * math.sqrt(max(variance, 0.0)),
    )
