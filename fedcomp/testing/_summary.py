"""What the runs of an app show together, as plain data."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ._runs import Trial
from ._trials import PLAIN

# A difference is within the seeds' noise if it is under this many standard errors.
_STANDARD_ERRORS = 2


def summary(trials: Sequence[Trial], bits_per_second: float) -> dict[str, Any]:
    by_method: dict[str, list[Trial]] = {}
    for trial in trials:
        by_method.setdefault(trial.method, []).append(trial)
    return {
        "version": 1,
        "bits_per_second": bits_per_second,
        "methods": [_row(own, by_method[PLAIN], bits_per_second) for own in by_method.values()],
        "runs": list(map(asdict, trials)),
    }


def _row(own: Sequence[Trial], plain: Sequence[Trial], rate: float) -> dict[str, Any]:
    """Training takes the plain run's time in every row, so that its jitter is left out."""
    up, down, plain_up, plain_down = (
        statistics.mean(getattr(trial, key) for trial in runs)
        for runs in (own, plain)
        for key in ("bytes_up", "bytes_down")
    )
    added = statistics.median(r["added_seconds"] for trial in own for r in trial.rounds)
    work = statistics.median(r["seconds"] for trial in plain for r in trial.rounds)
    transfer = 8 * statistics.mean(r["node_bytes"] for trial in own for r in trial.rounds) / rate
    names = dict.fromkeys(name for trial in (*plain, *own) for name in trial.metrics)
    return {
        "method": own[0].method,
        "wrapper": own[0].wrapper,
        "options": own[0].options,
        "bytes_up": up,
        "bytes_down": down,
        "saving": (plain_up + plain_down) / (up + down) if up + down else 1,
        "added_seconds": added,
        "round_seconds": work + added + transfer,
        "metrics": {name: _compared(_last(own, name), _last(plain, name)) for name in names},
        # Those that differ from seed to seed only in their figures are given once.
        "remarks": list({re.sub(r"[\d.]+", "", x): x for t in own for x in t.remarks}.values()),
    }


def _last(trials: Sequence[Trial], name: str) -> list[float] | None:
    """Return None if any run ended without a finite value."""
    found = [trial.metrics.get(name, [[0, None]])[-1][1] for trial in trials]
    # Seven digits leave out what the order of a sum can change.
    return None if None in found else [float(f"{x:.7g}") for x in found]


def _compared(own: list[float] | None, plain: list[float] | None) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(["mean", "spread", "change", "within_noise"])
    if own:
        found |= {
            "mean": statistics.mean(own),
            "spread": statistics.stdev(own) if own[1:] else None,
        }
    if own and plain:
        found["change"] = found["mean"] - statistics.mean(plain)
    if own and plain and own[1:]:
        error = math.hypot(found["spread"], statistics.stdev(plain)) / math.sqrt(len(own))
        found["within_noise"] = abs(found["change"]) <= _STANDARD_ERRORS * error
    return found
