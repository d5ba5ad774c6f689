"""The arithmetic of ``fedcomp._control.response``, on samples of a tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen, inlined, plus
from fedcomp_kernels.reference import Floats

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
    old: NDArray[Any], sent: NDArray[Any], new: NDArray[Any], steps: Any, unit: float
) -> Floats:
    """Return three rows, over ``unit``: the error of rounding ``old`` to the nearest centre of a
    cell, the error of what was ``sent`` for it, and its move to ``new``.

    ``steps`` is the cells' width, for all values or for each. If it is 0, the errors are the same.
    """
    each = frozen(np.atleast_1d(steps), float64)
    if not len(old) == len(sent) == len(new) or len(each) not in (1, len(old)):
        raise ValueError(f"samples of {len(old)}, {len(sent)} and {len(new)} values do not match")
    kind, rows = np.result_type(old, sent, new).type, np.empty((3, len(old)), float32)
    _errors_and_move(frozen(old, kind), frozen(sent, kind), frozen(new, kind), each, unit, rows)
    return rows


def regress(latest: Sequence[Floats], earlier: Sequence[Floats] | None) -> Regression:
    """Each round has an instrument, an error and a move. What ``earlier`` explains goes first."""
    rows = [frozen(x, float32) for x in (*latest, *(earlier or latest))]
    if len(set(map(len, rows))) > 1:
        raise ValueError("the samples differ in length")
    return Regression(*_regress(tuple(rows), bool(earlier)))


@inlined
def _narrowed(value: Any) -> Any:
    return float32(min(max(value, -_LARGEST), _LARGEST))


@compiled
def _errors_and_move(old: Any, sent: Any, new: Any, steps: Any, unit: float, rows: Any) -> None:
    nearest, error, move, scale = rows[0], rows[1], rows[2], 1 / unit
    for i in range(len(old)):
        nearest[i] = error[i] = _narrowed((float64(sent[i]) - old[i]) * scale)
        move[i] = _narrowed((float64(new[i]) - old[i]) * scale)
    for i in range(len(old) if len(steps) and steps[0] else 0):
        step = steps[0] if len(steps) == 1 else steps[i]
        centre = (np.floor(old[i] / step) + 0.5) * step
        nearest[i] = _narrowed((centre - old[i]) * scale) if old[i] else 0


@inlined
def _dot(a: Any, b: Any) -> float:
    total = 0.0
    for i in range(len(a)):
        total = plus(total, float64(a[i]) * b[i])
    return total


@inlined
def _slope(x: Any, direction: Any) -> float:
    energy = _dot(direction, direction)
    return _dot(x, direction) / energy if energy else 0.0


@inlined
def _subtract(x: Any, multiple: float, y: Any) -> None:
    for i in range(len(x)):
        x[i] -= multiple * y[i]


@compiled
def _regress(rows: Any, has_earlier: bool) -> tuple[float, float, float, float, float]:
    instrument, error, move = rows[0].copy(), rows[1].copy(), rows[2].copy()
    earlier_instrument, earlier_error, earlier_move = rows[3], rows[4], rows[5]
    whole = _dot(instrument, instrument)
    if has_earlier:
        for known in earlier_instrument, earlier_move:
            _subtract(instrument, _slope(instrument, known), known)
        # The earlier move holds the response to the earlier error, so the two go out together.
        persistence = _slope(move, earlier_move)
        _subtract(move, persistence, earlier_move)
        _subtract(error, persistence, earlier_error)
    energy = _dot(instrument, instrument)
    if energy == 0:
        return 0.0, 0.0, 0.0, 0.0, 0.0
    scale, kurtosis, variance = 1 / math.sqrt(energy), 0.0, 0.0
    slope = scale * _dot(instrument, move)
    for i in range(len(move)):
        value = scale * instrument[i]
        kurtosis = plus(kurtosis, value**4)
        variance = plus(variance, ((move[i] - slope * value) * value) ** 2)
    return energy / whole, kurtosis, scale * _dot(instrument, error), slope, math.sqrt(variance)
