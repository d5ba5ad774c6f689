"""Estimates from round to round what noise costs each tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from .statistics import NoiseCost, UpdateStats

_MEMORY = 0.9  # The weight of earlier rounds in the stiffness.
_STANDARD_ERRORS = 4
# The signal is a difference of two noisy figures, so it is taken as at least this share of noise.
_LEAST_SIGNAL = 1 / 50
_SIGNAL_RISE = 0.3


class _Stiffness:
    """A mean of each round's estimates, weighted by how certain they are."""

    def __init__(self) -> None:
        self.known: float | None = None
        self.at_most = 1.0
        self._total = self._weight = self._variance = 0.0

    def add(self, found: Iterable[UpdateStats]) -> None:
        self._total *= _MEMORY
        self._weight *= _MEMORY
        self._variance *= _MEMORY**2
        for stats in found:
            certainty = 1 / max(stats.stiffness_variance, 1e-12)
            self._total += certainty * stats.stiffness
            self._weight += certainty
            self._variance += certainty
        if not self._weight:
            return
        mean, error = self._total / self._weight, math.sqrt(self._variance) / self._weight
        self.at_most = max(mean, 0) + 2 * error
        if mean > _STANDARD_ERRORS * error:
            self.known = min(mean, 1)
        elif self.known:
            # A fine downlink is a weak probe, so the last value stands until it is ruled out.
            self.known = min(self.known, max(mean, 0) + _STANDARD_ERRORS * error)


class NoiseMeter:
    """A tensor whose own stiffness does not stand out from chance is given that of its record."""

    def __init__(self) -> None:
        self._record = _Stiffness()
        self._tensors: dict[str, _Stiffness] = defaultdict(_Stiffness)
        self._signals: dict[str, float] = {}

    def update(self, tensors: Mapping[str, UpdateStats]) -> dict[str, NoiseCost]:
        """Take in a round, and return the cost for each tensor that it showed."""
        if weights := [stats for stats in tensors.values() if stats.is_weight]:
            self._record.add(weights)
        costs = {}
        for name, stats in tensors.items():
            own = self._tensors[name]
            own.add([] if stats.is_replaced else [stats])
            inherited = min(self._record.known or 0, own.at_most)
            stiffness = 1 if stats.is_replaced else own.known or inherited
            is_like_record = stats.is_weight and not own.known
            at_most = min(own.at_most, self._record.at_most if is_like_record else 1)
            costs[name] = NoiseCost(stiffness, self._signal(name, stats), max(at_most, stiffness))
        return costs

    def _signal(self, name: str, stats: UpdateStats) -> float:
        """A running mean, which keeps up when a run converges and the signal falls fast."""
        aggregate, noise = stats.aggregate, stats.noise / stats.replies
        if stats.folds:  # Unfolding copies each sum, with its rounding, to many values.
            rounding = max((stats.energy + stats.noise) / stats.folds - stats.energy, 0)
            aggregate, noise = aggregate / stats.folds, rounding / stats.replies
        signal = max(aggregate - noise, _LEAST_SIGNAL * noise)
        before = self._signals.get(name, signal)
        self._signals[name] = min(before + _SIGNAL_RISE * (signal - before), 2 * signal)
        return self._signals[name]
