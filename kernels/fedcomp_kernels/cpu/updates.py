"""Adds an update to a flat tensor, in one pass."""

from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from fedcomp_kernels import parallel
from fedcomp_kernels.jit import compiled, readable, writable
from fedcomp_kernels.reference import Floats


def add_within(x: NDArray[Any], update: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    """Return the sum, in the wider type. Each entry that changes is kept within a range."""
    if len(x) != len(update):
        raise ValueError(f"{len(update)} values cannot be added to {len(x)}")
    kind = np.result_type(x, update).type
    values = np.empty(len(x), kind)
    _add_within(readable(x, kind), readable(update, kind), kind(low), kind(high), values)
    return values


def add_weighted(total: Floats, update: Floats, weight: float) -> None:
    """Add a multiple of an update to ``total``, in place."""
    if len(total) != len(update):
        raise ValueError(f"{len(update)} values cannot be added to {len(total)}")
    total, update = writable(total), readable(update, float32)
    parallel.in_pieces(lambda at: _add_weighted(total[at], update[at], float(weight)), len(total))


def add_mean(total: Floats, weight: float, x: Floats, low: float, high: float) -> bool:
    """As :func:`add_within`, for the update ``total / weight``, and with the result in its place.

    Return whether that update was finite.
    """
    if len(total) != len(x):
        raise ValueError(f"{len(total)} values cannot be added to {len(x)}")
    total, x = writable(total), readable(x, float32)

    def add(at: slice) -> bool:
        return _add_mean(total[at], float(weight), x[at], float(low), float(high))

    return all(parallel.in_pieces(add, len(x)))


@compiled
def _add_mean(total: Any, weight: float, x: Any, low: float, high: float) -> bool:
    is_finite, bottom, top = True, float32(low), float32(high)
    for i in range(len(x)):
        update = total[i] / float32(weight)
        is_finite &= abs(update) < np.inf
        total[i] = min(max(x[i] + update, bottom), top) if update else x[i]
    return is_finite


@compiled
def _add_within(x: Any, update: Any, low: Any, high: Any, values: Any) -> None:
    for i in range(len(x)):
        values[i] = min(max(x[i] + update[i], low), high) if update[i] else x[i]


@compiled
def _add_weighted(total: Any, update: Any, weight: float) -> None:
    for i in range(len(total)):
        total[i] += float32(weight) * update[i]
