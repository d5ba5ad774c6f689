"""Measures the response s: the share of a tensor's rounding error that its next move undoes.

A rounding error is random, so regressing the move on it shows the effect of the error and of
nothing else. For gradient steps, s is the loss's mean curvature in the optimiser's own units. It is
near 1 if clients solve, and near -1 if they sum what they are sent.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fedcomp._arrays import backend
from fedcomp._arrays.tensors import Array, energy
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

    @property
    def is_telling(self) -> bool:
        """Whether the error is large enough, beside the move, for its effect to matter."""
        return energy(self.error) >= CONTROL.telling_error * energy(self.move)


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
    is_alike = earlier and len(earlier.move) == len(latest.move)
    kept, kurtosis, shown, slope, spread = backend.cpu().regress(
        latest, earlier if is_alike else None
    )
    if kept <= _SMALLEST_ERROR or shown <= 0 or _FEWEST_VALUES * kurtosis > 1:
        return Estimate()
    return Estimate(-slope / shown, max(spread / shown, _SMALLEST_ERROR))
