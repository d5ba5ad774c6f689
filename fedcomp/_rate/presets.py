"""The presets: limits on noise, and the controller that keeps within them."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .controller import DownlinkTarget, RateController, RatePlan, TensorLimits, uplink_at
from .statistics import DownloadStats, NoiseCost, RoundStats, UpdateStats
from .steps import bits_for_noise, nominal_noise, ordinary

# The weights' share of noise may grow in line with the rounds at first, and later as their log.
_EARLY_ROUNDS = 100
_MOST_BITS = 6
# When downloads are dear, starving the uplink saves little, and its noise makes them dearer.
_LEAST_SHARE_OF_DOWNLINK = 0.3
_MEMORY = 0.9  # The weight of earlier rounds.
# A weight that started as a random draw bears up to this many times the noise of a trained one,
# less as it gets stiffer, and no more than a trained one from the second figure on.
_RANDOM_START_ALLOWANCE, _STIFF = 10, 0.05
# The downlink's error does not build up in the server's model, so its allowance goes further. But
# it shifts every gradient that is taken, so that falls with the square of the stiffness.
_DOWNLINK_ALLOWANCE, _STIFF_FOR_DOWNLINK = 40, 0.01
# One tensor may drift this many times as fast as its record.
_ONE_TENSOR = 2.8
# A running average, such as momentum, is stiff and changes by this share of its variance.
_AVERAGE_CHANGE = 1 / 16
# It is replaced over a few rounds, so its error may have only this share of its variance.
_AVERAGE_ERROR = 2**-14
# A strategy that follows the updates moves by up to this multiple of one.
_LONGEST_STRIDE = 16
# The noise, over its update's energy, of a tensor that is sent value by value.
_FINE = 0.1
# A strategy that leaves this share of the updated weights still takes no mean. Rounding noise then
# does not cancel, so replies get a fine rate for good.
_STILL_SHARE, NOT_AVERAGED_BITS = 1 / 3, 4
# Any other move that is no mean may be a single event. It earns that rate for a round, and for
# good once it has happened this often.
_ODD_MOVES = 3


class Shares(NamedTuple):
    up: float
    down: float


@dataclass(frozen=True)
class Preset:
    """Limits on noise. Each is a pure number, so none depends on a model's size or scale."""

    # Averaging n replies divides the noise by n, so each gets at least this over sqrt(n).
    lone_uplink_bits: float
    least_uplink_bits: float
    # The variance that rounding adds to the weights in round t, over their square, times t + 100.
    drift: float
    # A reply's noise over its tensor's variance, in a round before anything has been measured.
    first_noise: float
    # The undone share of the uplink's noise, and that of the published model's error.
    uplink_share: float
    downlink_share: float
    # The downlink's bits for each of the uplink's: up to its least rate, and beyond that.
    balance: tuple[float, float]
    # The largest step, over a tensor's mean magnitude.
    coarsest: float
    rough_start: bool

    def least_bits(self, cohort: int) -> float:
        return max(self.lone_uplink_bits / math.sqrt(cohort), self.least_uplink_bits)

    def shares(self, stiffness: float, *, is_drawn: bool) -> Shares:
        """Return the undone shares that a tensor may have."""
        if not is_drawn:
            return Shares(self.uplink_share, self.downlink_share)
        up, down = (max(stiff / max(stiffness, 1e-9), 1) for stiff in (_STIFF, _STIFF_FOR_DOWNLINK))
        return Shares(
            self.uplink_share * min(up, _RANDOM_START_ALLOWANCE),
            self.downlink_share * min(down**2, _DOWNLINK_ALLOWANCE),
        )


BALANCED = Preset(
    lone_uplink_bits=2.3,
    least_uplink_bits=0.5,
    drift=0.2,
    first_noise=2**-10,
    uplink_share=0.003,
    downlink_share=0.012,
    balance=(0.9, 0.8),
    coarsest=0.5,
    rough_start=False,
)
MAX = Preset(
    lone_uplink_bits=0.19,
    least_uplink_bits=0.04,
    drift=1.7,
    first_noise=2**-4,
    uplink_share=0.015,
    downlink_share=0.05,
    balance=(1.25, 1.25),
    coarsest=3,
    rough_start=True,
)
PRESETS = {"balanced": BALANCED, "max": MAX}


class PresetController(RateController):
    """Chooses the coarsest rates that keep within a preset's limits.

    The record's rate follows from how fast its weights move. Any tensor whose undone share would
    be too high at that rate is then refined, up to exact.
    """

    def __init__(self, preset: Preset) -> None:
        self._preset, self._cohort = preset, 1
        self._drawn: Collection[str] = ()
        self.rounds = 0  # How many have shown an update.
        # The mean magnitude of a client's update, and the typical one of the weights that move.
        self._update = self._weight = 0.0
        self._staleness, self._download_bits = 1.0, 0.0
        self._is_averaged, self._was_still = True, False
        self._odd_moves, self._was_odd = 0, False
        self._latest: dict[str, tuple[UpdateStats, NoiseCost]] = {}

    def observe(self, stats: RoundStats) -> None:
        self._cohort = stats.cohort or self._cohort
        self._drawn = stats.drawn
        if self.rounds:
            self._observe_downloads([d for d in stats.downloads if d.versions_behind != 0])
        self.rounds += bool(stats.tensors)
        for name, tensor in stats.tensors.items():
            self._latest[name] = tensor, stats.costs.get(name, NoiseCost(0, 0))
        if weights := [t for t in stats.tensors.values() if t.is_weight and t.update]:
            self._observe_weights(weights)
            self._observe_aggregation(weights)

    def plan(self) -> RatePlan:
        preset, needed = self._preset, self._needed_bits()
        least = preset.least_bits(self._cohort)
        bits = max(needed, _LEAST_SHARE_OF_DOWNLINK * self._download_bits)
        if self._was_odd or not self._is_averaged:
            bits = max(bits, NOT_AVERAGED_BITS)
        limits = {
            name: TensorLimits(
                math.sqrt(stats.energy) * (_LONGEST_STRIDE if stats.is_followed else 1),
                math.sqrt(_bearable(stats, cost, self._shares(name, cost).down)),
            )
            for name, (stats, cost) in self._latest.items()
        }
        # Bytes grow as sqrt(staleness) / step and harm as step^2, which gives the sixth root.
        downlink = DownlinkTarget(
            preset.balance[0] * least + preset.balance[1] * (needed - least),
            preset.coarsest,
            preset.rough_start,
            stretch=self._staleness ** (1 / 6),
            tensors=limits,
        )
        spread_limit = (
            _ONE_TENSOR * self._cohort * self._drift if self.rounds else preset.first_noise
        )
        return RatePlan(uplink_at(bits), downlink, self._noise_limits(bits), spread_limit)

    @property
    def _drift(self) -> float:
        """The variance that this round's noise may add to the weights, over their square."""
        return self._preset.drift / (self.rounds + _EARLY_ROUNDS)

    def _shares(self, name: str, cost: NoiseCost) -> Shares:
        return self._preset.shares(cost.stiffness, is_drawn=name in self._drawn)

    def _noise_limits(self, bits: float) -> dict[str, float]:
        """Each limit takes a few bytes of every download, so only those that may bind are kept."""
        usual, limits = nominal_noise(bits), {}
        for name, (stats, cost) in self._latest.items():
            if stats.energy:
                share = self._shares(name, cost).up
                limit = _bearable(stats, cost, share) * self._cohort / stats.energy
                if limit < 2 * max(stats.noise / stats.energy, usual * stats.is_weight, _FINE):
                    limits[name] = limit
        return limits

    def _observe_downloads(self, downloads: Sequence[DownloadStats]) -> None:
        if downloads:
            bits = sum(min(download.bits, 1) for download in downloads) / len(downloads)
            self._download_bits += (1 - _MEMORY) * (bits - self._download_bits)
        if ages := [age for _, age in downloads if age]:
            self._staleness += (1 - _MEMORY) * (sum(ages) / len(ages) - self._staleness)

    def _observe_weights(self, found: Sequence[UpdateStats]) -> None:
        usual = ordinary([t.update for t in found], [t.values for t in found])
        found = list(itertools.compress(found, usual))
        sizes = [t.values for t in found]
        self._update = float(np.average([t.update for t in found], weights=sizes))
        # A geometric mean, so that a large embedding does not speak for small weights.
        magnitudes = [max(t.weight, self._update) for t in found]
        self._weight = math.exp(np.average(np.log(magnitudes), weights=sizes))

    def _observe_aggregation(self, found: Sequence[UpdateStats]) -> None:
        shares = [t.still if t.replies > 2 else 0 for t in found]  # A median of two is their mean.
        is_still = bool(np.average(shares, weights=[t.values for t in found]) > _STILL_SHARE)
        # A model that has not moved at all may only be on its way to more clients.
        if is_still and (min(shares) < 1 or self._was_still):
            self._is_averaged = False
        self._was_still, self._was_odd = is_still, not all(t.is_mean for t in found)
        self._odd_moves += self._was_odd
        if self._odd_moves >= _ODD_MOVES:
            self._is_averaged = False

    def _needed_bits(self) -> float:
        least = self._preset.least_bits(self._cohort)
        if not self._update:  # Nothing is known yet, so allow for a model that moves fast.
            return max(least, min(4 * least, 2))
        noise = self._cohort * self._drift * self._weight**2
        return min(max(bits_for_noise(noise, self._update), least), _MOST_BITS)


def _bearable(stats: UpdateStats, cost: NoiseCost, share: float) -> float:
    """Return the variance that a tensor may be given, at this undone share."""
    is_stiff = cost.stiffness >= _STIFF and not stats.is_replaced
    if is_stiff and stats.energy >= _AVERAGE_CHANGE * stats.spread > 0:
        return min(cost.bearable(share), _AVERAGE_ERROR * stats.spread)
    return cost.bearable(share)
