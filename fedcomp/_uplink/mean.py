"""Adds up replies as they arrive, so that a weighted mean need not decode them again.

Nobody sees the single replies, so only the mean is kept within their range. Clipping each reply
would cut off one side of its noise, and so pull the largest weights in.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedcomp._arrays import backend
from fedcomp._arrays.tensors import Array
from fedcomp_kernels import parallel

from .fields import Change

# Between these weights, float32 neither overflows nor loses a small update.
_WEIGHT_RANGE = 2.0**-20, 2.0**36


@dataclass
class _Sum:
    weights: dict["Summand", float] = field(default_factory=dict)
    total: Array | None = None  # None while no reply has changed the tensor.
    low: float = math.inf
    high: float = -math.inf
    has_unchanged: bool = False


class RunningMean:
    """The weighted updates to one model, summed by tensor. Threads may work on different ones."""

    def __init__(self, exact: Mapping[str, Array]) -> None:
        self._exact = exact
        self._sums: dict[str, _Sum] = {}

    def summand(self, weight: float | None) -> "Summand | None":
        """Return what stands for one more reply, unless its weight is missing or extreme."""
        if weight is None or (weight and not _WEIGHT_RANGE[0] <= weight <= _WEIGHT_RANGE[1]):
            return None
        return Summand(self, weight)

    def add(self, name: str, change: Change | None, reply: "Summand") -> None:
        """Add to a float32 tensor's sum. A ``change`` of None leaves it as it was."""
        found = self._sums.get(name) or self._sums.setdefault(name, _Sum())
        found.weights[reply] = reply.weight
        if change:
            low, high = change.within or (-math.inf, math.inf)
            if found.total is None:
                found.total = _zeros(len(change.update))
            change.add_to(found.total, reply.weight)
            if reply.weight:
                found.low, found.high = min(found.low, low), max(found.high, high)
        elif reply.weight:
            found.has_unchanged = True

    def take(self, name: str, weights: Mapping["Summand", float | None]) -> Array | None:
        """Give up a tensor's mean, if it is of exactly these replies with these weights."""
        found, exact = self._sums.pop(name, None), self._exact[name]
        if not found or found.weights != weights or not (weight := sum(found.weights.values())):
            return None
        if found.total is None:
            return exact
        if found.has_unchanged:
            found.low, found.high = min(found.low, exact.min()), max(found.high, exact.max())
        arguments = found.total, weight, exact.reshape(-1), found.low, found.high
        return found.total.reshape(exact.shape) if backend.cpu().add_mean(*arguments) else None


def _zeros(size: int) -> Array:
    """The pages of ``np.zeros`` would each fault twice: when they are read, and when written."""
    total = np.empty(size, np.float32)
    parallel.in_pieces(lambda at: total[at].fill(0), size)
    return total


@dataclass(frozen=True, eq=False)
class Summand:
    """One reply's part in a running mean."""

    mean: RunningMean
    weight: float
