"""Tells a model that was freshly drawn from one that has been trained."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp_kernels import parallel

_SMALLEST = 64


def untrained(model: Mapping[str, Array]) -> list[str]:
    """Return the matrices that look freshly drawn, provided that they are nearly all the model."""
    total = sum(x.size for x in model.values())
    names = list(itertools.compress(model, parallel.each(_looks_drawn, model.values(), total)))
    return names if sum(model[name].size for name in names) >= 0.9 * total else []


def _looks_drawn(x: Array) -> bool:
    """Training gives a matrix heavy tails, and rows and columns of unequal energy."""
    if x.ndim < 2 or x.size < _SMALLEST:
        return False
    corner = x.reshape(len(x), -1)[:256, :4096].astype(float)
    energy = (corner / (np.abs(corner).max() or 1)) ** 2
    chance = 6 / math.sqrt(energy.size)
    if not energy.var() or energy.var() > (2.2 + 10 * chance) * energy.mean() ** 2:
        return False
    if abs(corner.mean()) > chance * corner.std():
        return False
    return all(
        lines.mean(axis=1).var() * lines.shape[1] < energy.var() * (1 + 8 / math.sqrt(len(lines)))
        for lines in (energy, energy.T)
    )
