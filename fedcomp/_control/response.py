"""Measures the response s: the share of a tensor's rounding error that its next move undoes.

A rounding error is random, so regressing the move on it shows the effect of the error and of
nothing else. For gradient steps, s is the loss's mean curvature in the optimiser's own units. It is
near 1 if clients solve, and near -1 if they sum what they are sent.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedcomp._arrays.tensors import Array, dot
from fedcomp._tuning import CONTROL

# A slope that rests on fewer values than this has no standard error worth the name.
_FEWEST_VALUES = 32
# The precision of float32 sums, below which no standard error is believed.
_SMALLEST_ERROR = 1e-6


class Estimate(NamedTuple):
    """A response and its standard error. The default stands for no evidence."""

    mean: float = 0
    error: float = math.inf

    @property
    def at_most(self) -> float:
        """An upper confidence bound on its magnitude. No response is taken to be above 1."""
        return min(abs(self.mean) + self.error, 1)

    @property
    def at_least(self) -> float:
        return max(abs(self.mean) - CONTROL.significance * self.error, 0)

    def followed_by(self, latest: "Estimate") -> "Estimate":
        """Add a round's evidence. If that contradicts the earlier rounds, start again from it."""
        chance = CONTROL.significance * math.hypot(self.error, latest.error)
        if abs(latest.mean - self.mean) > chance:
            return latest
        return pooled([self._replace(error=self.error / CONTROL.response_memory**0.5), latest])

    def beside(self, pool: "Estimate") -> "Estimate":
        """Return the estimate for the whole model, as far as this tensor's own admits it."""
        reach = CONTROL.significance * self.error
        return pool._replace(mean=min(max(pool.mean, self.mean - reach), self.mean + reach))


class Probe(NamedTuple):
    """Samples of one round, as float32: the error of rounding to nearest, and the next move."""

    error: Array
    move: Array


def pooled(estimates: Iterable[Estimate]) -> Estimate:
    """Return the mean in which each counts by its precision."""
    weighted = [(found.error**-2, found.mean) for found in estimates]
    if not (total := sum(weight for weight, _ in weighted)):
        return Estimate()
    return Estimate(sum(weight * mean for weight, mean in weighted) / total, total**-0.5)


def measure(latest: Probe, published_error: Array, earlier: Probe | None) -> Estimate:
    """Return the negated slope of the move on the error that clients were really sent.

    A published value may lag behind its drift, which would look like a response. So the error of
    rounding to nearest, which knows nothing of drift, serves as an instrument for the real one.
    What the ``earlier`` round explains is taken out of both sides first. That removes the drift,
    and makes the rounds' estimates independent.
    """
    probe, move = latest
    if earlier and len(earlier.move) == len(move):
        probe, move = _without(probe, earlier.error), _without(move, earlier.move)
    energy = dot(probe, probe)
    if energy <= _SMALLEST_ERROR * dot(latest.error, latest.error):
        return Estimate()
    probe = np.divide(probe, math.sqrt(energy), dtype=float).astype(np.float32)
    squares, shown = probe * probe, dot(probe, published_error)
    if shown <= 0 or _FEWEST_VALUES * dot(squares, squares) > 1:
        return Estimate()
    slope = dot(probe, move)
    residuals = (move - np.float32(slope) * probe) * probe
    error = math.sqrt(dot(residuals, residuals)) / shown
    return Estimate(-slope / shown, max(error, _SMALLEST_ERROR))


def _without(x: Array, direction: Array) -> Array:
    energy = dot(direction, direction)
    share = dot(x, direction) / energy if energy else 0
    return np.asarray(x - np.multiply(share, direction, dtype=float), np.float32)
