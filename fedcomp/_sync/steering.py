"""Turns a preset and what the server has seen into the rates of both directions."""

import math
from dataclasses import dataclass

from .gauge import Gauge
from .policy import Aim
from .rates import bits_for_noise

# The weights' share of noise may grow in line with the rounds at first, and later as their log.
_EARLY_ROUNDS = 100
_MOST_BITS = 6
# When downloads are dear, starving the uplink saves little, and its noise makes them dearer.
_LEAST_SHARE_OF_DOWNLINK = 0.3
_MEMORY = 0.9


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


class Steering:
    """The rates for one ArrayRecord. They follow the updates from round to round."""

    def __init__(self, preset: Preset, gauge: Gauge | None = None, cohort: int = 1) -> None:
        self.gauge, self._preset = gauge or Gauge(), preset
        self._cohort = cohort
        self._staleness, self._download_bits = 1.0, 0.0
        self._downloads: list[tuple[float, int]] = []

    def note_download(self, bits: float, versions_behind: int | None) -> None:
        """Record a download's bits per value. A first download is behind by None."""
        if self.gauge.rounds and versions_behind != 0:
            self._downloads.append((min(bits, 1), versions_behind or 0))

    def advance(self, cohort: int) -> None:
        """Take stock before a batch of messages, of which ``cohort`` are for training."""
        self._cohort = cohort or self._cohort
        self.gauge.close_round()
        downloads, self._downloads = self._downloads, []
        if downloads:
            bits = sum(bits for bits, _ in downloads) / len(downloads)
            self._download_bits += (1 - _MEMORY) * (bits - self._download_bits)
        if ages := [age for _, age in downloads if age]:
            self._staleness += (1 - _MEMORY) * (sum(ages) / len(ages) - self._staleness)

    def uplink_bits(self) -> float:
        return max(self._needed_bits(), _LEAST_SHARE_OF_DOWNLINK * self._download_bits)

    def aim(self) -> Aim:
        preset, gauge = self._preset, self.gauge
        least, largest = preset.least_bits(self._cohort), math.inf
        if gauge.stiffness:
            largest = gauge.update * math.sqrt(12 * preset.downlink_harm / gauge.stiffness)
        beyond = preset.balance[1] if gauge.rounds else preset.blind_balance
        # Bytes grow as sqrt(staleness) / step and harm as step^2, which gives the sixth root.
        return Aim(
            preset.balance[0] * least + beyond * (self._needed_bits() - least),
            preset.coarsest,
            preset.rough_start,
            stretch=self._staleness ** (1 / 6),
            largest_step=largest,
        )

    def _needed_bits(self) -> float:
        preset, gauge = self._preset, self.gauge
        least = preset.least_bits(self._cohort)
        if not gauge.rounds:  # Nothing is known yet, so allow for a model that moves fast.
            return max(least, min(4 * least, 2))
        noise = preset.drift * gauge.weight**2 / (gauge.rounds + _EARLY_ROUNDS)
        if gauge.stiffness:
            noise = min(noise, preset.uplink_harm * gauge.update**2 / gauge.stiffness)
        return min(max(bits_for_noise(self._cohort * noise, gauge.update), least), _MOST_BITS)
