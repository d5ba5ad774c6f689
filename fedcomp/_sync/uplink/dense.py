"""Chooses the tensors of a reply that can bear noise in every entry, and how much each gets."""

import math
from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.tensors import Tensor
from fedcomp._compressors.sketch import Sketch, Source, noise_shares

from .steps import Update

SKETCH = Sketch()

_SMALLEST = 1024
# At less noise than this, sparse rounding takes hardly more bits.
_LEAST_NOISE = 2**-7
# No tensor gets more than this multiple of the record's noise.
_LARGEST_SHARE = 2
# Entries that stood still in lines that moved are a mask, unless they lie where the rows and the
# columns are so weak that they would have had under this share of the energy.
_MASKED = 1 / 200


def bears_dense_noise(update: Update) -> bool:
    """Whether the entries that stood still fill whole lines, or did so only by chance."""
    size = math.prod(update.shape)
    if size < _SMALLEST or not update.energy:
        return False
    if _moving_share(update) * size - update.changed <= _MASKED / 4 * size:
        return True
    rows, columns = ((axis.energy / update.energy).astype(np.float32) for axis in update.sums)
    if not len(columns):
        rows /= lines.matrix_shape(update.shape)[1]
    is_still = tensors.materialize(update.values) == 0
    return float(lines.scaled(is_still, rows, columns).sum()) <= _MASKED


def keeps_zeros(update: Update, reply: Tensor) -> bool:
    """Whether a reply has any zero outside the lines that stood still."""
    rows, columns = ((axis.mass > 0).astype(np.float32) for axis in update.sums)
    return bool(lines.scaled(reply == 0, rows, columns).any())


def sources(updates: Mapping[str, Update], noise: float, *, keeps_rate: bool) -> dict[str, Source]:
    """Share a record's noise among its updates, leaving out any that sparse rounding suits."""
    shares = noise_shares({n: (math.prod(u.shape), u.energy) for n, u in updates.items()})
    found = {}
    for name, update in updates.items():
        own = min(noise * min(shares[name], _LARGEST_SHARE), update.noise_limit)
        # Lines that stood still are coded too, which is waste unless they are folded away.
        if own >= (_LEAST_NOISE if _moving_share(update) >= 1 / 2 else 1):
            update.raise_many_small_lines()
            found[name] = Source(update.values, update.sums, own, keeps_rate)
    return found


def _moving_share(update: Update) -> float:
    return math.prod(float(np.mean(axis.mass > 0)) for axis in update.sums if len(axis.mass))
