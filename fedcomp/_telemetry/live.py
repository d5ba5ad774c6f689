"""Gives each round's figures to the user's ``on_round``."""

import time
from collections.abc import Callable
from typing import TypeAlias

from fedcomp import _log as log

from .ledger import Ledger

OnRound: TypeAlias = Callable[[int, dict[str, float]], object]


def report_round(ledger: Ledger, on_round: OnRound | None) -> None:
    """Call it for the current round, unless that has been done. It cannot end the run."""
    if not on_round or ledger.round_began is None:
        return
    figures, ledger.round_began = _figures(ledger, ledger.round_began), None
    try:
        on_round(ledger.round_index + 1, figures)
    except Exception as error:
        if ledger.is_first("on_round"):
            log.warn(f"on_round raised {error!r}. The run goes on, and this is said only once")


def _figures(ledger: Ledger, began: float) -> dict[str, float]:
    index, total = ledger.round_index, ledger.traffic
    latest, records = total.rounds[index], ledger.rounds.rows.get(index, {})
    rows = [row for named in records.values() for row in named.values()]
    return {
        "bytes_up": latest.bytes_up,
        "bytes_down": latest.bytes_down,
        "saving": latest.saving,
        "total_bytes": total.bytes_up + total.bytes_down,
        "total_saving": total.saving,
        "seconds": time.monotonic() - began,
        "server_seconds": ledger.seconds.get(index, 0.0),
        "noise": max((row.noise or 0.0 for row in rows), default=0.0),
        "undone_share": max((row.undone_up or 0.0 for row in rows), default=0.0),
        "recoveries": ledger.recoveries[index],
    }
