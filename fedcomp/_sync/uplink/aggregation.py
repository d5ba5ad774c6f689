"""Tells from what a strategy made of the replies whether it takes a mean of them.

Rounding noise cancels in a mean. It does not in a median or a vote, and it lengthens an update,
so a strategy that clips or normalises updates would shorten their useful part.
"""

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._rate.steps import stride_for

_VALUES = 2048  # About how many are kept of each reply.
_VALUES_FOR_EACH_REPLY = 8  # With fewer, weights could be fitted to anything.
_STILL_VALUES, _FEWEST_CLEAR = 2**14, 32
# A fit fails if it leaves the first share of the move's energy. Under the second it is precise.
_UNEXPLAINED, _PRECISE = 0.05, 1e-3
_GAIN_TOLERANCE = 0.01


class MeanCheck:
    """Fits the server's move to the round's updates, on a sample of the largest weight.

    Any weights, momentum, weight decay and a constant server learning rate count as a mean.
    """

    def __init__(self) -> None:
        self.name: str | None = None
        self._updates: list[Array] = []
        self._size = 0
        self._gain: float | None = None  # The sum of the updates' weights, as last seen.
        self._first_gain: float | None = 1

    def add(self, name: str, update: Array, *, may_watch: bool) -> None:
        if may_watch and len(update) > self._size:
            self.name, self._size, self._updates = name, len(update), []
        if name == self.name and len(self._updates) * _VALUES_FOR_EACH_REPLY <= _VALUES:
            self._updates.append(_sample(update).astype(np.float32))

    def expect_any_gain(self) -> None:
        """The strategy scales deltas by a rate of its own, so only a change of that counts."""
        self._first_gain = None

    def clear(self) -> None:
        self.name, self._size, self._updates = None, 0, []

    def is_mean(
        self, before: Array, move: Array, last_move: Array | None, itemsize: int, cohort: int
    ) -> bool:
        """Judge the tensor called ``name``. What the sample cannot tell counts as a mean."""
        before, move = _sample(before), _sample(move)
        is_free = (before != 0) & (before + move != 0)  # A server may prune.
        updates = np.array(self._updates, float)[:, is_free]
        others = [before] if last_move is None else [before, _sample(last_move)]
        before, move = before[is_free], move[is_free]
        most_replies = min(len(move), _VALUES) // _VALUES_FOR_EACH_REPLY
        if not move.any() or not 2 <= len(updates) <= most_replies:
            return True
        weights, left = _fit(updates, move)
        if left > _PRECISE:
            weights, left = _fit(np.vstack([updates, np.array(others)[:, is_free]]), move)
        if left > _PRECISE or len(updates) < cohort or not updates.any(axis=1).all():
            rounding = _rounding(before, itemsize)
            return bool(left <= _UNEXPLAINED + (rounding @ rounding) / (move @ move))
        gain = float(weights[: len(updates)].sum())
        usual, self._gain = self._gain or self._first_gain or gain, gain
        return any(abs(gain - g) <= _GAIN_TOLERANCE * abs(g) for g in (1, usual))


def still_share(before: Array, mean: Array, move: Array, itemsize: int) -> float:
    """Return the share of the entries with a clear mean update that did not move.

    Zeros do not count, since a server that prunes keeps them on purpose.
    """
    before, mean, move = (x[:: stride_for([x], _STILL_VALUES)] for x in (before, mean, move))
    rounding = _rounding(before, itemsize)
    is_clear = (np.abs(mean) > 64 * rounding) & (before != 0)
    still = int(np.count_nonzero(is_clear & (np.abs(move) <= rounding)))
    return still / max(int(np.count_nonzero(is_clear)), _FEWEST_CLEAR)


def _rounding(x: Array, itemsize: int) -> Array:
    """Return how far averaging in a type of this size can move each value by itself."""
    return np.asarray(np.abs(x) * (2**-8 if itemsize == 2 else 2**-21))


def _sample(x: Array) -> Array:
    return x[:: stride_for([x], _VALUES)].astype(float)


def _fit(rows: Array, target: Array) -> tuple[Array, float]:
    """Return the rows' least-squares weights, and the share of the target's energy that is left."""
    weights = np.linalg.lstsq(rows.T, target, rcond=1e-6)[0]
    residual = target - weights @ rows
    return weights, float(residual @ residual / (target @ target))
