"""Measures from replies how large updates are, and how much rounding disturbs training."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from .. import _tensors as tensors
from .._tensors import FLOAT32, Array
from . import traits
from .lattice import EXACT, Held, Version
from .rates import ordinary, stride_for

_MEMORY = 0.9  # The weight of earlier rounds.
_STANDARD_ERRORS = 3


@dataclass
class _Tally:
    """A tensor's mean magnitude, and for a sample: its rounding error and the sum of updates."""

    magnitude: float
    error: Array
    total: Array
    mass: float = 0
    replies: int = 0


class Gauge:
    """Reads a sample of each update. Its figures describe the rounds that have been closed.

    Attributes
    ----------
    update, weight
        The mean magnitude of a client's update, and the typical one of the weights that move.
        Stochastic rounding keeps the first, however coarse it is. Zero until a reply is heard.
    stiffness
        The share of the published model's rounding error that a round of training undoes. The
        error is random, so this is the loss's mean curvature, in the optimiser's own units. It
        is a lower bound, and zero until it stands out from chance.
    """

    def __init__(self) -> None:
        self.update = self.weight = self.stiffness = 0.0
        self.rounds = 0
        self._tallies: dict[str, _Tally] = {}
        self._version: Version | None = None
        self._stride = 1
        self._pull = self._variance = self._weight_of_rounds = 0.0

    def hear(self, name: str, reply: Array, exact: Mapping[str, Array], version: Version) -> None:
        """Take in one tensor of a reply, which was decoded onto ``exact``."""
        if version is not self._version:
            self.close_round()
            self._version, self._stride = version, stride_for(exact.values())

        def beyond_exact(x: Array) -> Array:
            found, base = (side.reshape(-1)[:: self._stride] for side in (x, exact[name]))
            return np.asarray(tensors.cast(tensors.widen(found) - tensors.widen(base), FLOAT32))

        if name not in self._tallies:
            if traits.is_variance_like(name, exact[name]) or not tensors.can_round(exact[name]):
                return
            error = beyond_exact(version[name].values())
            self._tallies[name] = _Tally(traits.mean_magnitude(exact[name]), error, 0 * error)
        tally = self._tallies[name]
        if tensors.can_round(update := beyond_exact(reply)):
            tally.total += update
            tally.mass += float(np.abs(update).sum(dtype=float))
            tally.replies += 1

    def hear_model(self, before: Mapping[str, Array], after: Mapping[str, Array]) -> None:
        """Take in a round that was trained outside a run, from an exact model."""
        rounded = {name: x for name, x in before.items() if tensors.is_float(x.dtype) and x.size}
        version = {name: Held.nearest(x, EXACT) for name, x in rounded.items()}
        for name, x in rounded.items():
            if tensors.can_round(after[name]) and not tensors.identical(x, after[name]):
                self.hear(name, after[name], rounded, version)
        self.close_round()
        self._version = None

    def close_round(self) -> None:
        tallies, self._tallies = [t for t in self._tallies.values() if t.replies], {}
        if not any(tally.mass for tally in tallies):
            return
        self.rounds += 1
        tallies = list(itertools.compress(tallies, ordinary([tally.total for tally in tallies])))
        sizes = np.array([len(tally.error) for tally in tallies])
        self.update = sum(tally.mass / tally.replies for tally in tallies) / sizes.sum()
        # A geometric mean, so that a large embedding does not speak for small weights.
        magnitudes = [max(tally.magnitude, self.update) for tally in tallies]
        self.weight = math.exp(np.average(np.log(magnitudes), weights=sizes))
        errors = np.concatenate([tally.error for tally in tallies], dtype=float)
        if energy := float(errors @ errors):
            pulls = np.concatenate([t.total / t.replies for t in tallies]) * errors / -energy
            self._pull = _MEMORY * self._pull + float(pulls.sum())
            self._variance = _MEMORY**2 * self._variance + float(pulls @ pulls)
            self._weight_of_rounds = _MEMORY * self._weight_of_rounds + 1
            evidence = self._pull - _STANDARD_ERRORS * math.sqrt(self._variance)
            self.stiffness = max(evidence / self._weight_of_rounds, 0)
