"""Decides, from a method's changes, saving and time, whether a user should take it."""

import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

from ._paired import Change

_LEAST_SAVING = 1.5
# A run should move a metric this many tolerances, so that harm to its training would show.
_CLEAR_PROGRESS = 3


class Verdict(enum.StrEnum):
    """From the best to the worst."""

    USE = "use this"
    INCONCLUSIVE = "inconclusive"
    NOT_WORTH_IT = "not worth it"
    HARMFUL = "harmful"
    REFUSED = "refused"


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str


def judge(changes: Mapping[str, Change], saving: float, slowdown: float, rounds: int) -> Judgement:
    """``slowdown`` is a round's time over a plain one's, at the user's bandwidth."""
    counted = {name: x for name, x in changes.items() if x.tolerance.amount < math.inf}
    if beyond := [name for name, x in counted.items() if x.outcome == "beyond"]:
        return Judgement(Verdict.HARMFUL, _described(beyond[0], counted[beyond[0]]))
    if saving < _LEAST_SAVING:
        return Judgement(Verdict.NOT_WORTH_IT, f"it saves only {saving:.1f}x")
    if slowdown > 1:
        return Judgement(
            Verdict.NOT_WORTH_IT, f"a round takes {slowdown - 1:.0%} longer at this bandwidth"
        )
    if reason := _doubt(counted, rounds):
        return Judgement(Verdict.INCONCLUSIVE, reason)
    return Judgement(Verdict.USE, f"it saves {saving:.1f}x, with every metric within the tolerance")


def _doubt(changes: Mapping[str, Change], rounds: int) -> str | None:
    if not changes:
        return "the app reported no metric, so nothing shows its quality"
    if unclear := [name for name, x in changes.items() if x.outcome == "unclear"]:
        worst = max(unclear, key=lambda name: changes[name].seeds_needed or math.inf)
        seeds = changes[worst].seeds_needed
        remedy = f"About {seeds} seeds" if seeds else "More rounds, or a wider tolerance,"
        return f"{_described(worst, changes[worst])}. {remedy} might settle it"
    moves = [x.progress for x in changes.values() if x.progress is not None]
    if moves and max(moves) < 1:
        enough = (
            f"About {math.ceil(rounds * _CLEAR_PROGRESS / max(moves)):,}"
            if max(moves) > 0.01
            else "More"
        )
        return (
            "no metric of the plain run moved by as much as the tolerance, so even no training "
            f"would pass. {enough} rounds, or a tighter tolerance, might settle it"
        )
    return None


def _described(name: str, change: Change) -> str:
    if change.mean is None:
        cause = "is missing or not finite" if change.outcome == "beyond" else "has moved from 0"
        return f"{name} {cause}"
    show, text = (
        change.tolerance.show,
        f"{name} changes by {change.tolerance.show(change.mean, '+')}",
    )
    if change.low is not None and change.high is not None:
        text += f" ({show(change.low, '+')} to {show(change.high, '+')})"
    return f"{text}, where the tolerance is {change.tolerance}{' either way' * (not change.should)}"
