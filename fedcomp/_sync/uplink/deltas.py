"""Finds the tensors whose replies are changes or gradients, from what the strategy does with them.

Such a reply is small beside its tensor, and the tensor then moves a little, along the replies'
mean. Noise in it does what noise in an update does. A moment or a control variate grows from zero
or is replaced, so it moves far at some point, which rules it out for good.
"""

from collections.abc import Mapping
from typing import NamedTuple

from fedcomp._arrays.tensors import Array, dot

# A tensor has moved far if its move has this share of its energy.
_FAR = 1 / 8
# The least squared cosine between the move and the mean, which momentum lowers, and that of chance
# times the number of values.
_FOLLOWED, _CHANCE = 1 / 32, 9


class Evidence(NamedTuple):
    """One tensor in one round: samples of it, of its move, and of the mean of replies that differ.

    ``mean`` is None if most replies were nudges of the tensor.
    """

    values: Array
    move: Array
    mean: Array | None
    is_short: bool


class DeltaDetector:
    """``gains`` has each delta's latest multiple in its tensor's move, such as minus a rate."""

    def __init__(self) -> None:
        self.gains: dict[str, float] = {}
        self._ruled_out: set[str] = set()
        self._has_others = False  # Whether a long tensor is computed afresh and is no delta.

    def judge(self, round_: Mapping[str, Evidence]) -> None:
        gains = {name: _gain(found) for name, found in round_.items()}
        long = {name: found for name, found in round_.items() if not found.is_short}
        for name, (values, move, mean, _) in long.items():
            if mean is None or dot(move, move) > _FAR * dot(values, values):
                self._ruled_out.add(name)
                self._has_others |= mean is not None
        # A bias starts at zero, so it shows too little by itself, and goes with its record.
        has_deltas = any(gains[name] and name not in self._ruled_out for name in long)
        for name, found in round_.items():
            may_be = has_deltas and not self._has_others if found.is_short else True
            if gains[name] and may_be and name not in self._ruled_out:
                self.gains[name] = gains[name]
            else:
                self.gains.pop(name, None)


def _gain(found: Evidence) -> float:
    """Return the slope of the move on the mean, or 0 if they are unrelated."""
    move, mean = found.move, found.mean
    if mean is None or not (energy := dot(mean, mean)):
        return 0
    overlap, least = dot(move, mean), min(max(_FOLLOWED, _CHANCE / len(mean)), 0.9)
    return overlap / energy if overlap**2 > least * energy * dot(move, move) else 0
