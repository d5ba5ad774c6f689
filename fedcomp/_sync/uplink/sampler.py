"""Gathers a round's statistics from a sample of each reply."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import FLOAT32, Array
from fedcomp._rate.statistics import UpdateStats
from fedcomp._rate.steps import stride_for
from fedcomp._sync import tensor_roles
from fedcomp._sync.lattice import EXACT, LatticeTensor, Version


@dataclass
class _Tally:
    """A tensor's mean magnitude, and for a sample: its rounding error and the sum of updates."""

    magnitude: float
    error: Array
    total: Array
    mass: float = 0
    replies: int = 0

    def stats(self) -> UpdateStats:
        error = self.error.astype(float)
        undone = self.total / self.replies * -error
        return UpdateStats(
            values=len(error),
            weight=self.magnitude * len(error),
            update=self.mass / self.replies,
            aggregate=float(np.abs(self.total).sum(dtype=float)),
            error=float(error @ error),
            undone=float(undone.sum()),
            undone_square=float(undone @ undone),
        )


class UpdateSampler:
    """Keeps a tally for each tensor of each model that is answered in a round."""

    def __init__(self) -> None:
        # By the identity of a version, which is kept so that no other can take that identity.
        self._models: dict[int, tuple[Version, int, dict[str, _Tally]]] = {}

    def add(self, name: str, reply: Array, exact: Mapping[str, Array], version: Version) -> None:
        """Take in one tensor of a reply, which was decoded onto ``exact``."""
        if id(version) not in self._models:
            self._models[id(version)] = version, stride_for(exact.values()), {}
        _, stride, tallies = self._models[id(version)]

        def beyond_exact(x: Array) -> Array:
            found, base = (side.reshape(-1)[::stride] for side in (x, exact[name]))
            return np.asarray(tensors.cast(tensors.widen(found) - tensors.widen(base), FLOAT32))

        if name not in tallies:
            x = exact[name]
            if tensor_roles.is_variance_like(name, x) or not tensors.can_round(x):
                return
            error = beyond_exact(version[name].values())
            tallies[name] = _Tally(tensor_roles.mean_magnitude(x), error, 0 * error)
        tally = tallies[name]
        if tensors.can_round(update := beyond_exact(reply)):
            tally.total += update
            tally.mass += float(np.abs(update).sum(dtype=float))
            tally.replies += 1

    def drain(self) -> dict[str, UpdateStats]:
        """Return the statistics so far, summed over the models, and start afresh."""
        found: dict[str, list[UpdateStats]] = defaultdict(list)
        for *_, tallies in self._models.values():
            for name, tally in tallies.items():
                if tally.replies:
                    found[name].append(tally.stats())
        self._models.clear()
        return {name: UpdateStats(*np.sum(each, axis=0).tolist()) for name, each in found.items()}


def stats_between(
    before: Mapping[str, Array], after: Mapping[str, Array]
) -> dict[str, UpdateStats]:
    """Return what a server would measure of a round that was trained from an exact model."""
    floats = {name: x for name, x in before.items() if tensors.is_float(x.dtype) and x.size}
    version = {name: LatticeTensor.nearest(x, EXACT) for name, x in floats.items()}
    sampler = UpdateSampler()
    for name, x in floats.items():
        if tensors.can_round(after[name]) and not tensors.identical(x, after[name]):
            sampler.add(name, after[name], floats, version)
    return sampler.drain()
