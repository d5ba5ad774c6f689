"""Chooses how many times to fold each tensor of a random start, when both directions are folded."""

import math
from collections.abc import Mapping

from fedcomp._compressors.sketch import noise_shares

from .noise import SIGN_NOISE
from .statistics import NoiseCost, UpdateStats

# The undone share of the record's noise, and the multiple of it at which one tensor gets less.
_SHARE, _ONE_TENSOR = 0.1, 5
# A stiffness that does not stand out from chance is taken as this part of its upper bound.
_LIKELY = 1 / 3
# Round t may add this share of a tensor's first variance, over the root of t. After the second
# number of rounds it falls as 1 / t, so that the sum grows only as a logarithm.
_DRIFT, _EARLY_ROUNDS = 0.5, 100
# The rounding of a first download may be adopted if it is at most this many rounds' noise, and
# training spent at most this share of its work on undoing it.
_MOST_FORGOTTEN, _MOST_UNDONE = 16, 0.25
# Fewer folds than the first number would not pay. Only measured harm lowers them below the second.
# At the third, a reply's noise is 150 times its update.
_FEWEST, _USUAL, _MOST = 2, 4, 96


def plan_folds(
    tensors: Mapping[str, tuple[UpdateStats, NoiseCost]],
    first_spreads: Mapping[str, float],
    cohort: int,
    rounds: int,
) -> dict[str, float]:
    """Return the folds of each tensor for which they pay, after this many ``rounds``."""
    drift = _DRIFT / math.sqrt((rounds + 1) * (1 + rounds / _EARLY_ROUNDS))
    # The variance that each fold adds to the model: the sums' own, and two roundings to signs.
    unit = {
        name: (1 + SIGN_NOISE) * (cost.signal + SIGN_NOISE * stats.energy / cohort)
        for name, (stats, cost) in tensors.items()
    }
    sizes = {name: stats.values for name, (stats, _) in tensors.items()}
    shares = noise_shares({name: (sizes[name], sizes[name] * unit[name]) for name in tensors})
    signal = sum(stats.values * cost.signal for stats, cost in tensors.values())
    undone = sum(
        sizes[name] * (cost.stiffness or _LIKELY * cost.at_most) * unit[name] * shares[name]
        for name, (_, cost) in tensors.items()
    )
    folds = {}
    for name, (stats, cost) in tensors.items():
        harmless = shares[name] * _SHARE * signal / undone if undone else math.inf
        by_drift = drift * first_spreads[name] / unit[name]
        bearable = cost.bearable(_ONE_TENSOR * _SHARE) / unit[name]
        count = min(max(min(harmless, by_drift), _USUAL), bearable, _MOST)
        if count >= _FEWEST and (rounds > 1 or _may_forget(stats, cost, count * unit[name])):
            folds[name] = count
    return folds


def _may_forget(stats: UpdateStats, cost: NoiseCost, noise: float) -> bool:
    """A start that hardly moves, or that training tries to restore, may be more than a draw."""
    is_small = stats.error <= _MOST_FORGOTTEN * noise
    return is_small and cost.undone_share(stats.error) <= _MOST_UNDONE
