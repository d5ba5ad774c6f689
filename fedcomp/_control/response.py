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
        """Add a round's evidence.

        A larger response that contradicts the earlier rounds replaces them. A smaller one would
        earn noise, so it only takes them down to the weight of one round.
        """
        error = self.error / CONTROL.response_memory**0.5
        if abs(latest.mean - self.mean) > CONTROL.significance * math.hypot(error, latest.error):
            error = math.inf if abs(latest.mean) > abs(self.mean) else max(error, latest.error)
        return pooled([self._replace(error=error), latest])

    def beside(self, pool: "Estimate") -> "Estimate":
        """Return the estimate for the whole model, as far as this tensor's own admits it."""
        reach = CONTROL.significance * self.error
        return pool._replace(mean=min(max(pool.mean, self.mean - reach), self.mean + reach))


class Probe(NamedTuple):
    """Samples of one round, as float32.

    They are the error of rounding to nearest, the error that clients were really sent, and the
    model's next move.
    """

    nearest: Array
    error: Array
    move: Array


def pooled(estimates: Iterable[Estimate]) -> Estimate:
    """Return the mean in which each counts by its precision."""
    weighted = [(found.error**-2, found.mean) for found in estimates]
    if not (total := sum(weight for weight, _ in weighted)):
        return Estimate()
    return Estimate(sum(weight * mean for weight, mean in weighted) / total, total**-0.5)


def measure(latest: Probe, earlier: Probe | None) -> Estimate:
    """Return the negated slope of the move on the error.

    A published value may lag behind its drift, which would look like a response. So the error of
    rounding to nearest, which knows nothing of drift, serves as an instrument for the real one.
    What the ``earlier`` round explains is taken out first. That removes the drift, and makes the
    rounds' estimates independent.
    """
    probe, error, move = latest
    if earlier and len(earlier.move) == len(move):
        for known in earlier.nearest, earlier.move:
            probe = _less(probe, _slope(probe, known), known)
        # The earlier move holds the response to the earlier error, so the two go out together.
        persistence = _slope(move, earlier.move)
        move, error = (
            _less(move, persistence, earlier.move),
            _less(error, persistence, earlier.error),
        )
    energy = dot(probe, probe)
    if energy <= _SMALLEST_ERROR * dot(latest.nearest, latest.nearest):
        return Estimate()
    probe = np.divide(probe, math.sqrt(energy), dtype=float).astype(np.float32)
    squares, shown = probe * probe, dot(probe, error)
    if shown <= 0 or _FEWEST_VALUES * dot(squares, squares) > 1:
        return Estimate()
    slope = dot(probe, move)
    residuals = (move - np.float32(slope) * probe) * probe
    spread = math.sqrt(dot(residuals, residuals))
    return Estimate(-slope / shown, max(spread / shown, _SMALLEST_ERROR))


def _slope(x: Array, direction: Array) -> float:
    energy = dot(direction, direction)
    return dot(x, direction) / energy if energy else 0


def _less(x: Array, multiple: float, y: Array) -> Array:
    return np.asarray(x - np.multiply(multiple, y, dtype=float), np.float32)
