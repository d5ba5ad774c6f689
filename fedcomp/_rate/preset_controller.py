"""The controller that keeps within a preset's limits."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from fedcomp._compressors.parts.normal_rounding import bits_for, noise_at

from .controller import MIN_BYTES, DownlinkTarget, RateController, RatePlan, TensorLimits, uplink_at
from .folds import plan_folds
from .presets import STIFF, Preset, Shares
from .statistics import DownloadStats, NoiseCost, RoundStats, UpdateStats
from .steps import bits_for_noise, nominal_noise, ordinary

# The weights' share of noise may grow in line with the rounds at first, and later as their log.
_EARLY_ROUNDS = 100
_MOST_BITS = 6
_LEAST_NOISE = 2**-10
# When downloads are dear, starving the uplink saves little, and its noise makes them dearer.
_LEAST_SHARE_OF_DOWNLINK = 0.3
_MEMORY = 0.9  # The weight of earlier rounds.
# One tensor may drift this many times as fast as its record.
_ONE_TENSOR = 2.8
# The weights together may have this part of the undone share that one of them may.
_RECORD_SHARE = 2 / 3
# A trained start keeps its first step until the stiffness has been measured this often.
_ROUNDS_TO_MEASURE = 3
# A client refuses to fold an update that is this many times as noisy as was planned.
_SURPRISE = 16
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


class PresetController(RateController):
    """Chooses the coarsest rates that keep within a preset's limits.

    The record's rate follows from how fast its weights move. Any tensor whose undone share would
    be too high at that rate is then refined, up to exact.
    """

    def __init__(
        self, preset: Preset, *, is_rescaled: bool = False, has_momentum: bool = False
    ) -> None:
        self._preset, self._cohort = preset, 1
        self._is_rescaled, self._has_momentum = is_rescaled, has_momentum
        self._drawn: Collection[str] = ()
        self._foldable: Collection[str] = ()
        self._first_spreads: dict[str, float] = {}
        # The most of an error that training can have undone so far.
        self._undone: dict[str, float] = defaultdict(float)
        self._weights: list[tuple[UpdateStats, NoiseCost]] = []  # Those that speak for the record.
        self.rounds = 0  # How many have shown an update.
        # The mean magnitude of a client's update, and the typical one of the weights that move.
        self._update = self._weight = 0.0
        self._staleness, self._download_bits = 1.0, 0.0
        self._is_averaged, self._was_still = True, False
        self._odd_moves, self._was_odd = 0, False
        self._latest: dict[str, tuple[UpdateStats, NoiseCost]] = {}

    def observe(self, stats: RoundStats) -> None:
        self._cohort = stats.cohort or self._cohort
        self._drawn, self._foldable = stats.drawn, stats.foldable
        if self.rounds:
            self._observe_downloads([d for d in stats.downloads if d.versions_behind != 0])
        self.rounds += bool(stats.tensors)
        for name, tensor in stats.tensors.items():
            self._latest[name] = tensor, stats.costs.get(name, NoiseCost(0, 0))
            self._first_spreads.setdefault(name, tensor.spread)
            self._undone[name] += self._latest[name][1].at_most
        if weights := [
            self._latest[n] for n, t in stats.tensors.items() if t.is_weight and t.update
        ]:
            self._observe_weights(weights)
            self._observe_aggregation([tensor for tensor, _ in weights])

    def plan(self) -> RatePlan:
        preset, needed = self._preset, self._needed_bits()
        least = preset.least_bits(self._cohort)
        bits = max(needed, _LEAST_SHARE_OF_DOWNLINK * self._download_bits)
        noise = self._sketch_noise()
        downlink_bits = preset.balance[0] * least + preset.balance[1] * (needed - least)
        if self._weights:
            downlink_bits = preset.balance[0] * bits_for(noise)
        noise = min(noise, noise_at(_LEAST_SHARE_OF_DOWNLINK * self._download_bits))
        bits = max(bits, min(bits_for_noise(2 * noise, 1), _MOST_BITS))  # For what is not sketched.
        if self._was_odd or not self._is_averaged:
            bits, noise = max(bits, NOT_AVERAGED_BITS), 0
        # Bytes grow as sqrt(staleness) / step and harm as step^2, which gives the sixth root.
        downlink = DownlinkTarget(
            downlink_bits,
            preset.coarsest
            if self._drawn or self.rounds >= _ROUNDS_TO_MEASURE
            else preset.first_step,
            0 if self._is_rescaled else preset.rough_step,
            stretch=self._staleness ** (1 / 6),
            tensors={name: self._limits(name) for name in self._latest},
            may_lag=not (self._has_momentum or self._drawn),
            first_step=preset.first_step,
        )
        spread_limit = (
            _ONE_TENSOR * self._cohort * self._drift if self.rounds else preset.first_noise
        )
        folds = self._folds() if noise else {}
        for name, count in folds.items():
            stats, _ = self._latest[name]
            spread_limit = max(spread_limit, _SURPRISE * count * stats.energy / stats.spread)
        noise_limits = {n: x for n, x in self._noise_limits(bits, noise).items() if n not in folds}
        uplink = uplink_at(bits, 0 if folds else MIN_BYTES)
        return RatePlan(uplink, downlink, noise_limits, spread_limit, noise, folds)

    def _limits(self, name: str) -> TensorLimits:
        stats, cost = self._latest[name]
        error, harmless = (
            math.sqrt(_bearable(stats, found, self._shares(name, found).down))
            for found in (cost, cost._replace(stiffness=cost.at_most or 1))
        )
        stride = math.sqrt(stats.energy) * (_LONGEST_STRIDE if stats.is_followed else 1)
        if self._drawn or not stats.is_weight:  # A random start's allowance goes far enough.
            return TensorLimits(stride, error, 0, self._undone[name])
        # Stale clients make a fine step dear twice: in every difference, and to change to.
        stretch = self._staleness ** (1 / 3)
        return TensorLimits(stride, stretch * error, stretch * harmless, self._undone[name])

    def _folds(self) -> dict[str, float]:
        found = {
            name: (stats, cost)
            for name, (stats, cost) in self._latest.items()
            if name in self._foldable and stats.is_weight and stats.energy and stats.spread
        }
        if not (self._preset.folds and found):
            return {}
        return plan_folds(found, self._first_spreads, self._cohort, self.rounds)

    def _sketch_noise(self) -> float:
        """Start from a safe noise. Go above it on evidence of no harm, and below it on harm."""
        each = self._preset.noise_per_client
        limit = each.rescaled if self._is_rescaled else each.drawn if self._drawn else each.trained
        most = min(limit * self._cohort, self._preset.most_noise)
        safe = min(each.safe * self._cohort, most)
        if not self._weights:
            return most if self._drawn and self._preset.rough_step else safe
        sizes = [stats.values for stats, _ in self._weights]
        figures = [
            (t.energy, c.signal, t.energy * c.stiffness, t.energy * c.at_most)
            for t, c in self._weights
        ]
        energy, signal, *undone = np.average(figures, axis=0, weights=sizes).tolist()
        if not energy:
            return safe

        def bearable(stiffness: float) -> float:
            share = _RECORD_SHARE * self._preset.shares(stiffness, is_drawn=bool(self._drawn)).up
            return float(self._cohort * NoiseCost(stiffness, signal).bearable(share) / energy)

        measured, at_worst = (bearable(x / energy) for x in undone)
        by_drift = self._cohort * self._drift * self._weight**2 / energy
        return float(max(min(max(safe, at_worst), measured, by_drift, most), _LEAST_NOISE))

    @property
    def _drift(self) -> float:
        """The variance that this round's noise may add to the weights, over their square."""
        return self._preset.drift / (self.rounds + _EARLY_ROUNDS)

    def _shares(self, name: str, cost: NoiseCost) -> Shares:
        return self._preset.shares(cost.stiffness, is_drawn=name in self._drawn)

    def _noise_limits(self, bits: float, noise: float) -> dict[str, float]:
        """Each limit takes a few bytes of every download, so only those that may bind are kept."""
        usual, limits = max(nominal_noise(bits), noise), {}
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

    def _observe_weights(self, weights: Sequence[tuple[UpdateStats, NoiseCost]]) -> None:
        usual = ordinary([t.update for t, _ in weights], [t.values for t, _ in weights])
        self._weights = list(itertools.compress(weights, usual))
        found = [tensor for tensor, _ in self._weights]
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
    is_stiff = cost.stiffness >= STIFF and not stats.is_replaced
    if is_stiff and stats.energy >= _AVERAGE_CHANGE * stats.spread > 0:
        return min(cost.bearable(share), _AVERAGE_ERROR * stats.spread)
    return cost.bearable(share)
