"""Chooses the tensors of a reply that can bear noise in every entry, and codes those."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.tensors import Tensor
from fedcomp._compressors.base import Parts
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.parts.normal_rounding import bits_for, noise_at
from fedcomp._compressors.sketch import Sketch, Source, noise_shares
from fedcomp._rate.controller import LEAST_SKETCH_NOISE

from .fields import Way
from .folded import write_folded
from .guide import Protection, UplinkGuide
from .steps import Update

SKETCH = Sketch()

_SMALLEST = 1024
_LEAST_SQUEEZED_BITS = 0.005
# No tensor gets more than this multiple of the record's noise.
_LARGEST_SHARE = 2
# Entries that stood still in lines that moved are a mask, unless their rows and columns give them
# under the first share of the energy. So are those with up to the second, unless they are this many
# times as many as that: units that seldom fire meet by chance only in weak lines.
_MASKED, _BY_CHANCE, _IN_WEAK_LINES = 1 / 200, 1 / 30, 5


def bears_dense_noise(update: Update) -> bool:
    """Whether the entries that stood still fill whole lines, or did so only by chance."""
    size = math.prod(update.shape)
    if size < _SMALLEST or not update.energy:
        return False
    if (scattered := _moving_share(update) - update.changed / size) <= _MASKED / 4:
        return True
    rows, columns = ((axis.energy / update.energy).astype(np.float32) for axis in update.sums)
    if not len(columns):
        rows /= lines.matrix_shape(update.shape)[1]
    is_still = tensors.materialize(update.values) == 0
    share = float(lines.scaled(is_still, rows, columns).sum())
    return share <= max(_MASKED, min(scattered / _IN_WEAK_LINES, _BY_CHANCE))


def keeps_zeros(update: Update, reply: Tensor) -> bool:
    """Whether a reply has any zero outside the lines that stood still."""
    rows, columns = ((axis.mass > 0).astype(np.float32) for axis in update.sums)
    return bool(lines.scaled(reply == 0, rows, columns).any())


def folded(
    updates: Mapping[str, Update], guide: UplinkGuide, context: EncodeContext
) -> dict[str, tuple[list[Any], float]]:
    """Return the field and the noise of each update that suits the round's shared fold."""
    if not (fold := guide.fold) or guide.protection is not Protection.FULL:
        return {}
    found = {
        name: write_folded(updates[name], fold.columns[name], fold.seed, context.seed_for(name))
        for name in updates.keys() & fold.columns.keys()
    }
    return {name: ([Way.FOLDED.value, *x[0]], x[1]) for name, x in found.items() if x}


def sketched(
    updates: Mapping[str, Update], guide: UplinkGuide, context: EncodeContext, least_bits: float
) -> dict[str, tuple[Parts, float]]:
    """Share a record's noise among its updates, leaving out any that sparse rounding suits."""
    if not updates:
        return {}
    bits = context.squeeze * max(bits_for(guide.dense), least_bits)
    noise = noise_at(max(bits, _LEAST_SQUEEZED_BITS))
    keeps_rate = guide.protection is not Protection.FULL
    shares = noise_shares({n: (math.prod(u.shape), u.energy) for n, u in updates.items()})
    found = {}
    for name, update in updates.items():
        own = min(noise * min(shares[name], _LARGEST_SHARE), update.noise_limit)
        # Lines that stood still are coded too, which is waste unless they are folded away.
        if own >= (LEAST_SKETCH_NOISE if _moving_share(update) >= 1 / 2 else 1):
            update.raise_many_small_lines()
            found[name] = Source(update.values, update.sums, own, keeps_rate)
    return SKETCH.code(found, context)


def _moving_share(update: Update) -> float:
    return math.prod(axis.moving_share for axis in update.sums)
