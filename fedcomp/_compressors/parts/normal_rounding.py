"""What it costs to fold values into normal sums, round those to nearest, and rescale the result.

A step is in standard deviations of the sums. Noise is a variance over the values' mean square.
"""

import bisect
import functools
import math

import numpy as np

# Coarser steps would save a tenth more, but would magnify a tensor's largest values. So past this
# one, values are folded instead.
_COARSE_STEP = 4.0
LARGEST_STEP = 4.3
_FINEST_STEP = 2.0**-4


def step_for(noise: float) -> float:
    """Return the step that adds this noise to sums of one value each."""
    steps, noises, _ = _table()
    return _interpolate(noise, noises, steps) if noise > noises[0] else math.sqrt(12 * noise)


def folds_for(noise: float) -> int:
    """Return how many values a sum should hold."""
    return math.ceil((1 + noise) / (1 + _table()[1][-1]))


def bits_for(noise: float) -> float:
    """Return the bits a value that this noise takes."""
    _, noises, bits = _table()
    if noise < noises[0]:
        return bits[0] + math.log2(noises[0] / noise) / 2
    coarse, logs = _coarse_noise_and_logs()
    folds = max((1 + noise) / (1 + coarse), 1)
    return _interpolate(math.log(min(noise, coarse)), logs, bits) / folds


@functools.lru_cache(maxsize=64)
def noise_at(bits: float) -> float:
    """Undo :func:`bits_for`."""
    low, high = -80.0, 30.0
    for _ in range(20):
        middle = (low + high) / 2
        low, high = (middle, high) if bits_for(2**middle) > bits else (low, middle)
    return float(2**high)


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    """As ``np.interp``, which takes several times as long for one number."""
    i = bisect.bisect(xs, x, 1, len(xs) - 1)
    share = min(max((x - xs[i - 1]) / (xs[i] - xs[i - 1]), 0), 1)
    return ys[i - 1] + share * (ys[i] - ys[i - 1])


@functools.cache
def _coarse_noise_and_logs() -> tuple[float, list[float]]:
    steps, noises, _ = _table()
    return _interpolate(_COARSE_STEP, steps, noises), list(map(math.log, noises))


@functools.cache
def _table() -> tuple[list[float], list[float], list[float]]:
    """Return ascending steps, with the noise and the entropy of each."""
    steps, noises, bits = np.geomspace(_FINEST_STEP, LARGEST_STEP, 80), [], []
    for step in steps:
        levels = np.arange(1, 6 / step + 1)
        edges = (levels - 0.5) * step
        shares = -np.diff([math.erfc(edge / math.sqrt(2)) for edge in edges], append=0)
        correlation = math.sqrt(2 / math.pi) * np.exp(-(edges**2) / 2).sum()
        noises.append(shares @ levels**2 / correlation**2 - 1)
        zeros = 1 - shares.sum()
        bits.append(-zeros * math.log2(zeros) - shares @ np.log2(shares / 2))
    return steps.tolist(), list(map(float, noises)), list(map(float, bits))
