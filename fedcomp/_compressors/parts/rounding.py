"""Rounding rules: which of a value's two neighbouring levels it gets."""

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp_kernels import noise, parallel

from .levels import Levels
from .scales import divide

RULES = "stochastic", "nearest", "up", "down", "truncate", "sr1", "sr2"
# Codes are always packed, so the published "real" tensor_specs are the plain ones.
ALIASES = {"sr": "stochastic", "real-sr": "stochastic", "real-nearest": "nearest"}
LEAST_CODE = {"sr1": 1, "sr2": 2}

_CHUNK = 2**14  # A dozen float64 temporaries of this size fit a second-level cache.


def round_to_codes(x: Array, divisor: Array, levels: Levels, rule: str, seed: int) -> Array:
    """Return the code of each ``x / divisor``, for flat arrays. Values are clipped first."""
    codes = np.zeros(len(x), np.int32)

    def round_chunk(start: int) -> None:
        part = slice(start, start + _CHUNK)
        scaled = divide(x[part].astype(np.float64) * levels.denominator, divisor[part])
        codes[part] = _round(scaled, levels, rule, seed, start)

    if len(levels) > 1:
        parallel.each(round_chunk, range(0, len(x), _CHUNK), len(x))
    return codes


def _round(scaled: Array, levels: Levels, rule: str, seed: int, start: int) -> Array:
    table = levels.numerators
    scaled = np.clip(scaled, table[0], table[-1])
    if levels.spacing:
        low = ((scaled - table[0]) / levels.spacing).astype(np.intp)
    else:
        low = np.searchsorted(table, scaled, side="right") - 1
    np.minimum(low, len(table) - 2, out=low)
    lower, upper = table[low], table[low + 1]
    above, below = scaled - lower, upper - scaled
    match rule:
        case "up":
            rises = above > 0
        case "down":
            rises = below <= 0
        case "truncate":
            inward = np.where(lower + upper == 0, scaled > 0, lower + upper < 0)
            rises = (below <= 0) | (inward & (above > 0))
        case "nearest":
            rises = above > below
            if levels.ties != "low":
                tied = np.flatnonzero(above == below)
                rises[tied] = lower[tied] % 2 != 0 if levels.ties == "even" else scaled[tied] < 0
        case _:
            rises = noise.uniform(seed, len(scaled), start) * (upper - lower) < above
    codes: Array = np.maximum(low + rises, LEAST_CODE.get(rule, 0))
    return codes
