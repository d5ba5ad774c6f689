"""Chooses how many times to fold each tensor of a random start, when both directions are folded."""

import math
from collections.abc import Mapping

from .statistics import NoiseCost, UpdateStats

# What keeping only signs adds to normal values, over their energy.
_SIGN_NOISE = math.pi / 2 - 1
# The undone share that a tensor's noise should have, and the most that it may.
_SHARE, _LARGEST_SHARE = 0.1, 0.5
# A stiffness that does not stand out from chance is taken as this part of its upper bound.
_LIKELY = 1 / 6
# Round t may add this share of a tensor's first variance, over the root of t. After the second
# number of rounds it falls as 1 / t, so that the sum grows only as a logarithm.
_DRIFT, _EARLY_ROUNDS = 0.35, 100
# The rounding of a first download may be adopted if it is at most this many rounds' noise, and
# training spent at most this share of its work on undoing it.
_MOST_FORGOTTEN, _MOST_UNDONE = 16, 0.25
# Fewer folds than the first number would not pay. Only the largest share takes them below the
# second. At the third, a reply's noise is 150 times its update.
_FEWEST, _USUAL, _MOST = 2, 4, 96


def plan_folds(
    tensors: Mapping[str, tuple[UpdateStats, NoiseCost]],
    first_spreads: Mapping[str, float],
    cohort: int,
    rounds: int,
) -> dict[str, float]:
    """Return the folds of each tensor for which they pay, after this many ``rounds``."""
    drift = _DRIFT / math.sqrt((rounds + 1) * (1 + rounds / _EARLY_ROUNDS))
    folds = {}
    for name, (stats, cost) in tensors.items():
        # The variance that each fold adds: that of the sums, and of two roundings to signs.
        unit = (1 + _SIGN_NOISE) * (cost.signal + _SIGN_NOISE * stats.energy / cohort)
        likely = cost._replace(stiffness=cost.stiffness or _LIKELY * cost.at_most)
        wanted = min(likely.bearable(_SHARE), drift * first_spreads[name]) / unit
        count = min(max(wanted, _USUAL), cost.bearable(_LARGEST_SHARE) / unit, _MOST)
        if count >= _FEWEST and (rounds > 1 or _may_forget(stats, cost, count * unit)):
            folds[name] = count
    return folds


def _may_forget(stats: UpdateStats, cost: NoiseCost, noise: float) -> bool:
    """A start that hardly moves, or that training tries to restore, may be more than a draw."""
    is_small = stats.error <= _MOST_FORGOTTEN * noise
    return is_small and cost.undone_share(stats.error) <= _MOST_UNDONE
