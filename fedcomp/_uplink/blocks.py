"""Chooses the rows and columns of a lossy update that are worth sketching: its *block*."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from fedcomp._arrays import batches, lines, tensors
from fedcomp._arrays.tensors import FLOAT32, Array, Tensor
from fedcomp._compressors.parts.normal_rounding import bits_for
from fedcomp._tuning import CONTENT
from fedcomp_kernels.operands import ReplyProfile

# Whether each row is in the block, and whether each column is. A vector has one of each.
Block: TypeAlias = list[Array]
Noisy: TypeAlias = tuple[Tensor, ReplyProfile, float]

# Rows and columns take turns to leave the block or come back, this often.
_TURNS = 3


def choose(updates: Mapping[str, Noisy]) -> dict[str, Block]:
    """Given each update, its profile and its noise, keep the lines for which the sketch and the
    list of still entries take fewer bits than stochastic rounding.
    """
    kept: dict[str, Block] = {}
    unsettled = {}
    for name, (x, profile, noise) in updates.items():
        size, shape = profile.size, tuple(x.shape)
        if lines.is_vector(shape) or size < CONTENT.smallest_weight:
            fits = _is_cheaper_sketched(
                profile, noise, profile.unchanged / size, profile.mass / size
            )
            kept[name] = [np.array([fits and size >= CONTENT.smallest_weight]), np.array([True])]
            continue
        kept[name] = list(lines.split(profile.masses > 0, shape))
        in_moving_lines = math.prod(map(np.count_nonzero, kept[name])) - size + profile.unchanged
        if 256 * in_moving_lines >= bits_for(noise) * size:  # Else listing all adds a few percent.
            unsettled[name] = x
    unsettled = {
        name: (tensors.cast(x, FLOAT32) == 0).reshape(lines.matrix_shape(tuple(x.shape)))
        for name, x in batches.materialize(unsettled).items()
    }
    lengths = {name: [np.count_nonzero(x) for x in reversed(kept[name])] for name in unsettled}
    for axis in (0, 1) * _TURNS if unsettled else ():
        across = batches.place({name: kept[name][1 - axis] for name in unsettled}, unsettled)
        counts = {n: ((x.T if axis else x) & across[n]).sum(1) for n, x in unsettled.items()}
        for name, still in batches.fetch(counts).items():
            x, profile, noise = updates[name]
            share = still / max(np.count_nonzero(kept[name][1 - axis]), 1)
            magnitude = lines.split(profile.masses, tuple(x.shape))[axis] / lengths[name][axis]
            kept[name][axis] = _is_cheaper_sketched(profile, noise, share, magnitude)
    return kept


def sparse_step(profile: ReplyProfile, noise: float) -> float:
    """Return the step at which stochastic rounding would add this noise to the whole update.

    For values of mean magnitude m, its variance v is near step * m for coarse steps and step² / 6
    for fine ones: 1 / v = 1 / (step * m) + 6 / step².
    """
    half = noise * profile.energy / profile.mass / 2
    variance = noise * profile.energy / (profile.size - profile.unchanged)
    return half + math.sqrt(half**2 + 6 * variance)


def _is_cheaper_sketched(
    profile: ReplyProfile, noise: float, still_share: Any, mean_magnitude: Any
) -> Any:
    share = np.clip(still_share, 1e-9, 1 - 1e-9)
    listing = -share * np.log2(share) - (1 - share) * np.log2(1 - share)
    rounding = np.log2(1 + 2 * math.e * mean_magnitude / sparse_step(profile, noise))
    return bits_for(noise) + listing < rounding
