"""Adds an update to a flat tensor, keeping each entry that it changes within a range."""

from typing import Any

import numpy as np
from numpy import float32
from numpy.typing import NDArray

from fedcomp_kernels.jit import compiled, frozen
from fedcomp_kernels.reference import Floats


def add_within(x: NDArray[Any], update: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    """Return the sum, in the wider of their types. Where the update is zero, it is ``x``."""
    if len(x) != len(update):
        raise ValueError(f"{len(update)} values cannot be added to {len(x)}")
    kind = np.result_type(x, update).type
    values = np.empty(len(x), kind)
    _add_within(frozen(x, kind), frozen(update, kind), kind(low), kind(high), values)
    return values


def add_weighted(
    total: Floats, x: Floats, update: Floats, low: float, high: float, weight: float
) -> None:
    """Add to ``total`` a multiple of what :func:`add_within` would add to ``x``."""
    if not len(total) == len(x) == len(update):
        raise ValueError(f"{len(update)} values cannot be added to {len(total)}")
    terms = frozen(x, float32), frozen(update, float32), float32(low), float32(high)
    _add_weighted(total, *terms, float32(weight))


@compiled
def _add_within(x: Any, update: Any, low: Any, high: Any, values: Any) -> None:
    for i in range(len(x)):
        values[i] = min(max(x[i] + update[i], low), high) if update[i] else x[i]


@compiled
def _add_weighted(total: Any, x: Any, update: Any, low: Any, high: Any, weight: Any) -> None:
    for i in range(len(x)):
        change = min(max(update[i], low - x[i]), high - x[i]) if update[i] else float32(0)
        total[i] += weight * change
