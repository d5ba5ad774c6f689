"""Says in one sentence whether a run was healthy."""

import math
from typing import NamedTuple

from .ledger import Ledger

# Nodes come and go. Beyond this share of the messages, their faults are more than that.
_USUAL_FAULTS = 0.1

_WORDS = {
    "dropped": "replies that were dropped",
    "uncompressed": "nodes that were served uncompressed",
    "repeated exactly": "messages that had to be repeated exactly",
    "overflow": "rounds whose secure sum overflowed",
    "error reply": "error replies",
    "no reply": "messages without a reply",
    "sent again": "models that had to be sent again",
}
_NEVER_USUAL = "dropped", "uncompressed", "repeated exactly", "overflow"


class Health(NamedTuple):
    is_healthy: bool
    sentence: str


def health(
    ledger: Ledger, forcing_options: str, *, has_harmful_noise: bool, missed_ratio: bool
) -> Health:
    """``forcing_options`` are those of the user's that fix a rate or a method."""
    if not ledger.traffic.rounds:
        return Health(True, "No round has run yet.")
    counts = {kind: n for kind in _WORDS if (n := ledger.event_counts[kind])}
    are_many = sum(counts.values()) > _USUAL_FAULTS * ledger.messages
    lasts = (points[max(points)] for points in ledger.metrics.values() if points)
    found = {
        "its settings force harmful noise": has_harmful_noise,
        "a metric ended as NaN or infinity": not all(map(math.isfinite, lasts)),
        "it is more than 10% from the ratio that was asked for": missed_ratio,
        **{f"{_WORDS[k]}: {n:,}": are_many or k in _NEVER_USUAL for k, n in counts.items()},
    }
    if faults := [words for words, is_so in found.items() if is_so]:
        return Health(False, f"This run needs a look: {'; '.join(faults)}.")
    messages = (
        f"{sum(counts.values()):,} of its {ledger.messages:,} messages failed or were sent again"
        if counts
        else "every message was answered at the first try"
    )
    if forcing_options:
        caveat = f"but only your metrics can show what {forcing_options} cost"
        return Health(
            True, f"This run was healthy as far as fedcomp can see: {messages}, {caveat}."
        )
    return Health(True, f"This run was healthy: no harmful noise was seen, and {messages}.")
