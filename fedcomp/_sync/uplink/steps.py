"""Shares one step among a reply's weights, so that no tensor, row or column is drowned."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.profile import LineSums, ReplyProfile, update_sums
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._rate import steps

# A tensor whose update is under this share of the reply's typical one gets a step of its own.
_SMALL_TENSOR = 1 / 2
# So does a line under the first share. It is scaled up to the second.
_SMALL_LINE, _RAISED_LINE = 1 / 16, 1 / 4
# No step is more than this multiple of the one that the rate gives to even updates.
_SLACK = 2
# With more than this share of its lines scaled, a tensor counts as uneven.
_MANY_LINES = 1 / 8
# About this many of the entries that carry a tensor's energy must round to something but zero.
_FEWEST_SENT = 8


@dataclass
class Update:
    """One tensor for the compressor. ``sums`` are of its rows and columns, once it is even."""

    values: Tensor
    sums: tuple[LineSums, LineSums]
    changed: int
    noise_limit: float = math.inf
    scales: LineScales = field(init=False)

    def __post_init__(self) -> None:
        self.scales = LineScales.none(self.shape)

    @classmethod
    def of(cls, values: Tensor, profile: ReplyProfile, noise_limit: float = math.inf) -> "Update":
        changed = profile.size - profile.unchanged
        return cls(values, (profile.rows, profile.columns), changed, noise_limit)

    @property
    def shape(self) -> Shape:
        return tuple(self.values.shape)

    @property
    def mass(self) -> float:
        return float(self.sums[0].mass.sum())

    @property
    def energy(self) -> float:
        return float(self.sums[0].energy.sum())

    def limit_rare_steps(self) -> None:
        """If a few lines hold the energy, keep its noise from being a handful of huge steps."""
        carriers = math.prod(
            1 / np.square(sums.energy / self.energy).sum() if len(sums.energy) else length
            for sums, length in zip(self.sums, lines.matrix_shape(self.shape), strict=True)
        )
        self.noise_limit = min(self.noise_limit, carriers / _FEWEST_SENT)

    def make_even(self) -> None:
        """Scale every line towards the median one, for a tensor whose values are uneven."""
        for _ in range(2):
            octaves = [_octaves(sums.sizes, None) for sums in self.sums]
            axis = int(np.argmax([abs(found).max(initial=0) for found in octaves]))
            if not (
                exponents := np.where(abs(octaves[axis]) >= 1.5, np.rint(octaves[axis]), 0)
            ).any():
                return
            self._scale(axis, exponents)
            self.sums = update_sums(self.values)

    def raise_small_lines(self, typical: float) -> None:
        """A large row hides a small column, so the axis with more small lines goes first."""
        exponents = [_small(sums.sizes, typical) for sums in self.sums]
        shares = [np.count_nonzero(found) / max(len(found), 1) for found in exponents]
        first = int(np.argmax(shares))
        if shares[first]:
            self._scale(first, exponents[first])
            if shares[first] > _MANY_LINES:
                exponents[1 - first] = _small(update_sums(self.values)[1 - first].sizes, typical)
            if exponents[1 - first].any():
                self._scale(1 - first, exponents[1 - first])

    def raise_many_small_lines(self) -> None:
        """A dense coder scales a few small lines by itself, but the server must hear of many."""
        typical = self.mass / math.prod(self.shape)
        found = (_small(sums.sizes, typical) for sums in self.sums)
        if any(np.count_nonzero(exponents) > _MANY_LINES * len(exponents) for exponents in found):
            self.raise_small_lines(typical)
            self.sums = update_sums(self.values)

    def noise_at(self, step: float) -> float:
        """Estimate the noise of this step, over the update's energy."""
        density = self.changed / math.prod(self.shape)
        found = []
        for sums, length in zip(self.sums, lines.matrix_shape(self.shape)[::-1], strict=True):
            if len(sums.mass):
                count = max(length * density * len(sums.mass) / np.count_nonzero(sums.mass), 1)
                found.append(count * steps.laplace_noise(step, sums.mass / count).sum())
        # Pooling unlike entries overstates the noise, so the smaller figure is the better one.
        return float(min(found) / self.energy)

    def _scale(self, axis: int, exponents: Array) -> None:
        before, self.scales = self.scales, self.scales.plus(axis, exponents)
        more = LineScales(
            self.shape, self.scales.rows - before.rows, self.scales.columns - before.columns
        )
        self.values = more.divide(tensors.widen(self.values))


def is_uneven(scales: LineScales) -> bool:
    return any(np.count_nonzero(e) > _MANY_LINES * len(e) for e in (scales.rows, scales.columns))


def share_step(
    updates: Mapping[str, Update], bits: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Scale small lines. Return each tensor's multiple of the shared step, and its largest step."""
    moving = {name: update for name, update in updates.items() if update.energy}
    count = sum(math.prod(update.shape) for update in moving.values())
    typical = sum(update.mass for update in moving.values()) / max(count, 1)
    coarsest = _SLACK * steps.laplace_step(bits) * typical
    multiples, limits = {}, {}
    for name, update in moving.items():
        share = update.energy / update.mass / typical
        if share < _SMALL_TENSOR:
            multiples[name] = share
        limits[name] = coarsest * multiples.get(name, 1)
        if math.isfinite(update.noise_limit):
            variance = update.noise_limit * update.energy / update.changed
            limits[name] = min(
                limits[name], steps.step_for_noise(variance, update.mass / update.changed)
            )
        update.raise_small_lines(typical * multiples.get(name, 1))
    return multiples, limits


def _octaves(sizes: Array, typical: float | None) -> Array:
    """Return how far each line is from a size, or from the median one. Still lines are at 0."""
    if not sizes.any():
        return np.zeros_like(sizes)
    return np.log2(np.where(sizes > 0, sizes / (typical or np.median(sizes[sizes > 0])), 1))


def _small(sizes: Array, typical: float) -> Array:
    octaves = _octaves(sizes, typical)
    return np.where(octaves < math.log2(_SMALL_LINE), np.rint(octaves - math.log2(_RAISED_LINE)), 0)
