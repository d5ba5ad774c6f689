"""Adds up replies as they arrive, so that a weighted mean need not decode them again."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import FLOAT32, Array

# Between these weights, float32 neither overflows nor loses a small update.
_WEIGHT_RANGE = 2.0**-20, 2.0**36


@dataclass
class _Sum:
    weights: dict["Summand", float] = field(default_factory=dict)
    total: Array | None = None  # None while no reply has changed the tensor.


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

    def add(self, name: str, update: Array | None, reply: "Summand") -> None:
        found = self._sums.setdefault(name, _Sum())
        found.weights[reply] = reply.weight
        if update is not None:
            found.total = np.zeros(update.size, FLOAT32) if found.total is None else found.total
            backend.cpu().add_weighted(found.total, update.reshape(-1), reply.weight)

    def take(self, name: str, weights: Mapping["Summand", float | None]) -> Array | None:
        """Give up a tensor's float32 mean, if it is of exactly these replies with these weights."""
        found, exact = self._sums.pop(name, None), self._exact[name]
        if not found or found.weights != weights or not (weight := sum(found.weights.values())):
            return None
        if found.total is None:
            return np.asarray(tensors.cast(exact, FLOAT32))
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.divide(found.total, np.float32(weight), out=found.total).reshape(exact.shape)
            mean += tensors.widen(exact)
        return mean if math.isfinite(tensors.peak(mean)) else None


@dataclass(frozen=True, eq=False)
class Summand:
    """One reply's part in a running mean."""

    mean: RunningMean
    weight: float
