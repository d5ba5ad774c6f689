"""The presets: their limits on noise."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# A weight that started as a random draw bears up to this many times the noise of a trained one,
# less as it gets stiffer, and no more than a trained one from the second figure on.
_RANDOM_START_ALLOWANCE, STIFF = 10, 0.05
# The downlink's error does not build up in the server's model, so its allowance goes further. But
# it shifts every gradient that is taken, so that falls with the square of the stiffness.
_DOWNLINK_ALLOWANCE, _STIFF_FOR_DOWNLINK = 40, 0.015


class Shares(NamedTuple):
    up: float
    down: float


class NoisePerClient(NamedTuple):
    """A sketched reply's noise over its update, for each client of the round.

    It is ``safe`` where the stiffness is unknown. The others are its limits: from a trained start,
    from a random one, and for a strategy that rescales the mean, which takes noise for curvature.
    """

    safe: float
    trained: float
    drawn: float
    rescaled: float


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
    # The undone shares of the uplink's noise and of the published model's error: for a trained
    # start, and before any allowance, for a random one.
    trained: Shares
    drawn: Shares
    # The downlink's bits for each of the uplink's: up to its least rate, and beyond that while no
    # sketch has been measured.
    balance: tuple[float, float]
    # The largest step, over a tensor's mean magnitude.
    coarsest: float
    # The first download's step in the same unit: for a random start if it differs, and otherwise.
    rough_step: float
    first_step: float
    noise_per_client: NoisePerClient
    most_noise: float
    folds: bool

    def least_bits(self, cohort: int) -> float:
        return max(self.lone_uplink_bits / math.sqrt(cohort), self.least_uplink_bits)

    def shares(self, stiffness: float, *, is_drawn: bool) -> Shares:
        """Return the undone shares that a tensor may have."""
        if not is_drawn:
            return self.trained
        up, down = (max(stiff / max(stiffness, 1e-9), 1) for stiff in (STIFF, _STIFF_FOR_DOWNLINK))
        return Shares(
            self.drawn.up * min(up, _RANDOM_START_ALLOWANCE),
            self.drawn.down * min(down**2, _DOWNLINK_ALLOWANCE),
        )


BALANCED = Preset(
    lone_uplink_bits=2.3,
    least_uplink_bits=0.5,
    drift=0.4,
    first_noise=2**-10,
    trained=Shares(0.002, 0.005),
    drawn=Shares(0.003, 0.012),
    balance=(0.9, 0.8),
    coarsest=0.4,
    rough_step=0,
    first_step=1 / 8,
    noise_per_client=NoisePerClient(safe=0.15, trained=0.4, drawn=0.6, rescaled=0.12),
    most_noise=2.5,
    folds=False,
)
MAX = Preset(
    lone_uplink_bits=0.19,
    least_uplink_bits=0.04,
    drift=2,
    first_noise=2**-4,
    trained=Shares(0.009, 0.018),
    drawn=Shares(0.015, 0.05),
    balance=(1.25, 1.25),
    coarsest=3,
    rough_step=3.3,  # That leaves a fifth of the values non-zero.
    first_step=0.4,
    noise_per_client=NoisePerClient(safe=0.6, trained=1.5, drawn=4, rescaled=0.4),
    most_noise=40,
    folds=True,
)
PRESETS = {"balanced": BALANCED, "max": MAX}
