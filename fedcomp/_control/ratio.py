"""Steers both directions towards a total ratio that the user has asked for."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedcomp._traffic import RunTraffic, Traffic

# Of a round's bytes: the downlink's aim, and the least that the uplink keeps.
_DOWNLINK_SHARE, _LEAST_UPLINK_SHARE = 0.55, 0.2
# Noisier uploads make the model waver, and so downloads dearer. They keep this share of those.
_LEAST_OF_DOWNLOADS = 0.4
# Downloads are taken to cost their nominal rate, with the weight of this many rounds.
_PRIOR_ROUNDS = 5
_LEAST_BITS, _MOST_BITS = 0.005, 32
_FIRST_DOWNLOAD_BITS = 5.5
# A debt is paid off over this many rounds, if the run's length is not known.
_HORIZON = 20
_TOLERANCE = 0.1


class RatioBudget:
    """Each round gets its share of the bytes, less a part of what earlier rounds overspent.

    The downlink's rate responds slowly, since a step is dear to change, so the uplink takes up
    whatever the downlink leaves.

    Attributes
    ----------
    uplink_bits, downlink_bits
        The bits a value for the next round.
    is_tight
        Whether a usual first download would take more than the tolerance of the whole run.
    """

    def __init__(self, ratio: float, rounds: int | None, first: int = 0) -> None:
        """It takes no account of the rounds before the ``first``."""
        self._ratio, self._rounds, self._first = ratio, rounds, first
        self._bits = 64 / ratio  # For a value's way down and up.
        self.uplink_bits = min(max((1 - _DOWNLINK_SHARE) * self._bits, _LEAST_BITS), _MOST_BITS)
        self.downlink_bits = _DOWNLINK_SHARE * self._bits
        self.is_tight = _TOLERANCE * self._bits * (rounds or 100) < _FIRST_DOWNLOAD_BITS
        self._nominal = 0.0  # The bytes that downloads would have taken at their planned rates.
        self._rounds_seen = 0
        # Over those rounds: the bytes allowed and spent, and the downloads after the first.
        self._earned, self._spent, self._downloaded = 0.0, 0, 0
        self._downloads: list[int] = []  # The last five.

    def from_the_start(self) -> "RatioBudget":
        """Return another like it, for a run that has no earlier rounds after all."""
        return RatioBudget(self._ratio, self._rounds)

    def take_over(self, saved: Mapping[str, Any]) -> None:
        """Go on from the ``vars`` of an earlier process's budget, if that had the same aim."""
        if saved.get("_ratio") == self._ratio:
            done, rounds = self._first, self._rounds
            vars(self).update(saved)
            self.extend(done, rounds)

    def extend(self, done: int, rounds: int | None) -> None:
        """Plan for so many more rounds, after those that are done."""
        self._rounds = rounds and done - self._first + rounds

    def observe(self, finished: Sequence[Traffic]) -> None:
        """Take in any of the run's finished rounds that are new."""
        for done in finished[self._first + self._rounds_seen :]:
            self._earned += (done.float32_up + done.float32_down) / self._ratio
            self._spent += done.bytes_up + done.bytes_down
            if self._rounds_seen:
                self._downloaded += done.bytes_down
                self._downloads = [*self._downloads[-4:], done.bytes_down]
            self._rounds_seen += 1
            if done.bytes_up and self._earned:
                self._rebalance(done)

    def _rebalance(self, last: Traffic) -> None:
        """Set the rates of the next round from the rounds that are done."""
        debt, usual = self._spent - self._earned, self._earned / self._rounds_seen
        left = max(self._rounds - self._rounds_seen, 1) if self._rounds else _HORIZON

        def share(rounds: int) -> float:
            """Return what a round may spend, in usual rounds, to clear the debt in so many."""
            return _bounded(max(1 - debt / usual / rounds, 1e-9), 3)

        # Stale clients and changes of step make downloads dearer than their nominal rate. The
        # whole run's markup moves slowly; a faster loop would keep changing the steps.
        prior = _PRIOR_ROUNDS * _DOWNLINK_SHARE * usual
        downloads = self._downloads
        self._nominal += usual * self.downlink_bits / self._bits if downloads else 0
        markup = _bounded((self._downloaded + prior) / (self._nominal + prior), 30)
        self.downlink_bits = _DOWNLINK_SHARE * self._bits * share(max(left, _HORIZON)) / markup
        allowed = usual * share(left)
        down = statistics.median_low(downloads) if downloads else _DOWNLINK_SHARE * allowed
        up = max(allowed - down, _LEAST_UPLINK_SHARE * allowed, _LEAST_OF_DOWNLOADS * down)
        self.uplink_bits *= _bounded(up / last.bytes_up, 3)
        self.uplink_bits = min(max(self.uplink_bits, _LEAST_BITS), _MOST_BITS)


def explain_miss(ratio: float, traffic: RunTraffic, *, is_robust: bool) -> str | None:
    """Say why the run so far is not near the ratio, unless it is."""
    if not traffic.rounds or abs(traffic.ratio / ratio - 1) <= _TOLERANCE:
        return None
    allowed = (traffic.float32_up + traffic.float32_down) / ratio
    first, uploads = traffic.rounds[0].bytes_down, traffic.bytes_up / allowed
    if traffic.ratio > ratio:
        reason = "too little of the model changed to spend the bytes on"
    elif is_robust and uploads > 1 - _DOWNLINK_SHARE:
        reason = (
            f"uploads took {uploads:.0%} of the bytes allowed, because the strategy does not "
            "average rounding noise away, and so gets 4 bits a value"
        )
    elif first > allowed / 2:
        reason = (
            f"first downloads alone took {first / allowed:.0%} of the bytes allowed. "
            "More rounds, or a checkpoint on the clients, would spread or remove that"
        )
    elif traffic.bytes_down > traffic.bytes_up:
        reason = (
            f"downloads took {traffic.bytes_down / allowed:.0%} of the bytes allowed. Their "
            "steps cannot outgrow the weights, and new or stale clients need more"
        )
    else:
        reason = (
            f"uploads took {uploads:.0%} of the bytes allowed. Headers, "
            "exact tensors and a fixed uplink cannot shrink"
        )
    return f"ratio={ratio:g} was asked for, but it is {traffic.ratio:.1f}: {reason}"


def _bounded(factor: float, limit: float) -> float:
    return min(max(factor, 1 / limit), limit)
