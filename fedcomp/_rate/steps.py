"""Estimates of what rounding to a step costs, in bits and in noise."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fedcomp._arrays.tensors import Array

# Samples of a whole model hold about this many values.
_SAMPLE = 2**16
_FARTHEST = 100


def stride_for(arrays: Collection[Array], sample: int = _SAMPLE) -> int:
    """Return the stride of a sample that visits every column of these tensors.

    One that divides a row would see, say, one corner of each 3x3 kernel, which may not train.
    """
    rows = {math.prod(x.shape[1:]) for x in arrays if x.size}
    least = sum(x.size for x in arrays) // sample | 1
    return next(n for n in itertools.count(least, 2) if all(math.gcd(n, row) == 1 for row in rows))


def ordinary(means: Sequence[float], sizes: Sequence[float]) -> list[bool]:
    """Say which tensors' movements speak for the model, from their mean magnitudes and sizes.

    BatchNorm's few statistics move thousands of times as far as weights, and would set any mean.
    """
    median = weighted_median(
        means, [size * (mean > 0) for mean, size in zip(means, sizes, strict=True)]
    )
    return [bool(mean <= _FARTHEST * median) for mean in means]


def weighted_median(values: Sequence[float], weights: Sequence[float]) -> float:
    order = np.argsort(values)
    totals = np.cumsum(np.array(weights)[order])
    return float(values[order[np.searchsorted(totals, totals[-1] / 2)]])


def ordinary_samples(samples: Sequence[Array]) -> list[bool]:
    return ordinary([np.abs(x).mean(dtype=float) for x in samples], [len(x) for x in samples])


def step_for_bits(magnitudes: Array, bits: float) -> float:
    """Return the step at which random rounding of these magnitudes costs so many bits each."""
    ordered = np.sort(magnitudes)
    sums = np.concatenate([[0], np.cumsum(ordered, dtype=float)])

    def is_too_fine(step: float) -> bool:
        below = int(np.searchsorted(ordered, ordered.dtype.type(step)))
        non_zero = 1 - (below - sums[below] / step) / len(ordered)
        return _bits(non_zero, sums[-1] / step / len(ordered)) > bits

    # A few isolated values cost little however fine the step, but refining it costs for all.
    mean = sums[-1] / len(ordered)
    if_dense = _bisect(lambda step: _laplace_bits(mean / step) > bits, mean)
    return max(_bisect(is_too_fine, mean), if_dense / 2)


def bits_for_noise(variance: float, magnitude: float) -> float:
    """Return the rate at which rounding Laplace values of this mean magnitude adds this noise.

    The variance is near step * magnitude for coarse steps, and step^2 / 6 for fine ones.
    """
    step = _bisect(lambda s: 1 / (1 / (s * magnitude) + 6 / s**2) < variance, magnitude)
    return _laplace_bits(magnitude / step)


def laplace_step(bits: float) -> float:
    """Return the step, over their mean magnitude, at which Laplace values cost so many bits."""
    return _bisect(lambda step: _laplace_bits(1 / step) > bits, 1)


def laplace_noise(step: Any, magnitude: Any) -> Any:
    """Return the variance that stochastic rounding adds to Laplace values. Takes arrays too."""
    mean = np.clip(magnitude / step, 1e-300, 1e3)
    return step**2 * (mean / np.tanh(0.5 / mean) - 2 * mean**2)


def step_for_noise(variance: float, magnitude: float) -> float:
    """Undo :func:`laplace_noise`."""
    around = max(math.sqrt(6 * variance), variance / magnitude)
    return _bisect(lambda step: laplace_noise(step, magnitude) < variance, around)


def nominal_noise(bits: float) -> float:
    """Return the noise over the energy of Laplace values that are rounded at this rate."""
    return float(laplace_noise(laplace_step(bits), 1) / 2)


def _laplace_bits(mean: float) -> float:
    return _bits(-mean * math.expm1(-1 / mean), mean)


def _bits(non_zero: float, mean: float) -> float:
    """The entropy of integers with this share of non-zeros, whose magnitudes are geometric."""
    size = max(mean / non_zero, 1) if non_zero > 0 else 1
    return _binary_entropy(non_zero) + non_zero * (1 + size * _binary_entropy(1 / size))


def _binary_entropy(p: float) -> float:
    return -p * math.log2(p) - (1 - p) * math.log2(1 - p) if 0 < p < 1 else 0


def _bisect(is_too_fine: Callable[[float], bool], around: float) -> float:
    low, high = -24.0, 24.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if is_too_fine(around * 2**middle) else (low, middle)
    return float(around * 2**high)
