"""The presets: limits on noise, and the controller that keeps within them."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .controller import DownlinkTarget, RateController, RatePlan, uplink_at
from .statistics import DownloadStats, RoundStats, UpdateStats
from .steps import bits_for_noise, ordinary

# The weights' share of noise may grow in line with the rounds at first, and later as their log.
_EARLY_ROUNDS = 100
_MOST_BITS = 6
# When downloads are dear, starving the uplink saves little, and its noise makes them dearer.
_LEAST_SHARE_OF_DOWNLINK = 0.3
_MEMORY = 0.9  # The weight of earlier rounds.
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Preset:
    """Limits on noise. Each is a pure number, so none depends on a model's size or scale."""

    # Averaging n replies divides the noise by n, so each gets at least this over sqrt(n).
    lone_uplink_bits: float
    least_uplink_bits: float
    # The variance that rounding adds to the weights in round t, over their square, times t + 100.
    drift: float
    # The same variance, and that of the published model's error, times stiffness over update^2.
    uplink_harm: float
    downlink_harm: float
    # The downlink's bits for each of the uplink's: up to its least rate, and beyond that.
    balance: tuple[float, float]
    # The second of those while no update has been seen, which under privacy is always.
    blind_balance: float
    # The largest step, over a tensor's mean magnitude.
    coarsest: float
    rough_start: bool

    def least_bits(self, cohort: int) -> float:
        return max(self.lone_uplink_bits / math.sqrt(cohort), self.least_uplink_bits)


BALANCED = Preset(
    lone_uplink_bits=2.3,
    least_uplink_bits=0.5,
    drift=0.2,
    uplink_harm=0.003,
    downlink_harm=0.004,
    balance=(0.9, 0.8),
    blind_balance=0.3,
    coarsest=0.5,
    rough_start=False,
)
MAX = Preset(
    lone_uplink_bits=0.19,
    least_uplink_bits=0.04,
    drift=1.7,
    uplink_harm=0.008,
    downlink_harm=0.02,
    balance=(1.25, 1.25),
    blind_balance=1.25,
    coarsest=3,
    rough_start=True,
)
PRESETS = {"balanced": BALANCED, "max": MAX}


class PresetController(RateController):
    """Chooses the coarsest rates that keep within a preset's limits.

    Attributes
    ----------
    rounds
        How many rounds have shown an update.
    stiffness
        The share of the published model's rounding error that a round of training undoes. The
        error is random, so this is the loss's mean curvature, in the optimiser's own units. It
        is a lower bound, and zero until it stands out from chance.
    """

    def __init__(self, preset: Preset) -> None:
        self._preset, self._cohort = preset, 1
        self.rounds, self.stiffness = 0, 0.0
        # The mean magnitude of a client's update, and the typical one of the weights that move.
        self._update = self._weight = 0.0
        self._undone = self._undone_variance = self._weight_of_rounds = 0.0
        self._staleness, self._download_bits = 1.0, 0.0

    def observe(self, stats: RoundStats) -> None:
        self._cohort = stats.cohort or self._cohort
        if self.rounds:
            self._observe_downloads([d for d in stats.downloads if d.versions_behind != 0])
        if any(tensor.update for tensor in stats.tensors.values()):
            self._observe_updates(stats.tensors)

    def plan(self) -> RatePlan:
        preset, needed = self._preset, self._needed_bits()
        least, largest = preset.least_bits(self._cohort), math.inf
        if self.stiffness:
            largest = self._update * math.sqrt(12 * preset.downlink_harm / self.stiffness)
        beyond = preset.balance[1] if self.rounds else preset.blind_balance
        # Bytes grow as sqrt(staleness) / step and harm as step^2, which gives the sixth root.
        downlink = DownlinkTarget(
            preset.balance[0] * least + beyond * (needed - least),
            preset.coarsest,
            preset.rough_start,
            stretch=self._staleness ** (1 / 6),
            largest_step=largest,
        )
        bits = max(needed, _LEAST_SHARE_OF_DOWNLINK * self._download_bits)
        return RatePlan(uplink_at(bits), downlink)

    def _observe_downloads(self, downloads: Sequence[DownloadStats]) -> None:
        if downloads:
            bits = sum(min(download.bits, 1) for download in downloads) / len(downloads)
            self._download_bits += (1 - _MEMORY) * (bits - self._download_bits)
        if ages := [age for _, age in downloads if age]:
            self._staleness += (1 - _MEMORY) * (sum(ages) / len(ages) - self._staleness)

    def _observe_updates(self, tensors: Mapping[str, UpdateStats]) -> None:
        self.rounds += 1
        found = list(tensors.values())
        usual = ordinary([t.aggregate / t.values for t in found], [t.values for t in found])
        found = list(itertools.compress(found, usual))
        total = UpdateStats(*np.sum(found, axis=0).tolist())
        self._update = total.update / total.values
        # A geometric mean, so that a large embedding does not speak for small weights.
        magnitudes = [max(t.weight / t.values, self._update) for t in found]
        self._weight = math.exp(np.average(np.log(magnitudes), weights=[t.values for t in found]))
        if total.error:
            self._undone = _MEMORY * self._undone + total.undone / total.error
            self._undone_variance *= _MEMORY**2
            self._undone_variance += total.undone_square / total.error**2
            self._weight_of_rounds = _MEMORY * self._weight_of_rounds + 1
            evidence = self._undone - _STANDARD_ERRORS * math.sqrt(self._undone_variance)
            self.stiffness = max(evidence / self._weight_of_rounds, 0)

    def _needed_bits(self) -> float:
        preset = self._preset
        least = preset.least_bits(self._cohort)
        if not self.rounds:  # Nothing is known yet, so allow for a model that moves fast.
            return max(least, min(4 * least, 2))
        noise = preset.drift * self._weight**2 / (self.rounds + _EARLY_ROUNDS)
        if self.stiffness:
            noise = min(noise, preset.uplink_harm * self._update**2 / self.stiffness)
        return min(max(bits_for_noise(self._cohort * noise, self._update), least), _MOST_BITS)
