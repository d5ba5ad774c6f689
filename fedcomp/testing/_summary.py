"""What the runs of an app show together, as plain data."""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fedcomp._spec.registry import suggest

from ._paired import Change, Series, Tolerance, compare, final_value
from ._runs import Trial
from ._trials import PLAIN
from ._verdicts import Verdict, judge

# First downloads are worth a word from this share of the bytes. The longer run has so many times
# the rounds.
_LARGE_SHARE, _LONGER = 1 / 3, 10


def summary(
    trials: Sequence[Trial],
    refusals: Mapping[str, str],
    bits_per_second: float,
    tolerances: Mapping[str, Tolerance],
) -> dict[str, Any]:
    """``refusals`` has the reason for each method that fedcomp would not run on this app."""
    by_method: dict[str, list[Trial]] = {}
    for trial in trials:
        by_method.setdefault(trial.method, []).append(trial)
    plain = by_method[PLAIN]
    chosen = tolerance_by_metric([name for x in plain for name in x.metrics], tolerances)
    rows = [_row(own, plain, bits_per_second, chosen) for own in by_method.values()]
    refused = [{"method": k, "verdict": Verdict.REFUSED, "reason": v} for k, v in refusals.items()]
    ranked = sorted(
        rows[1:] + refused, key=lambda row: (list(Verdict).index(row["verdict"]), -_merit(row))
    )
    return {
        "version": 2,
        "bits_per_second": bits_per_second,
        "best": ranked[0]["method"] if ranked else None,
        "methods": rows,
        "refused": refused,
        "runs": list(map(asdict, trials)),
    }


def tolerance_by_metric(
    names: Sequence[str], tolerances: Mapping[str, Tolerance]
) -> dict[str, Tolerance]:
    """A metric goes by its own name, with or without the source that follows it in brackets."""
    own = {name: name.rpartition(" (")[0] for name in names}
    for name in tolerances.keys() - {"", *own, *own.values()}:
        raise ValueError(
            f"--tolerance names no metric {name!r}: {suggest(name, set(own.values()))}"
        )
    return {x: tolerances.get(x) or tolerances.get(own[x]) or tolerances[""] for x in own}


def _merit(row: Mapping[str, Any]) -> float:
    """Only a method that has passed is preferred for its saving. Otherwise the first one is."""
    return float(row["saving"]) if row["verdict"] is Verdict.USE else 0


def _row(
    own: Sequence[Trial], plain: Sequence[Trial], rate: float, tolerances: Mapping[str, Tolerance]
) -> dict[str, Any]:
    total, plain_total = (sum(x.bytes_up + x.bytes_down for x in runs) for runs in (own, plain))
    # Training takes the plain run's time in every row, so that its jitter is left out.
    work = statistics.median(r["seconds"] for trial in plain for r in trial.rounds)
    added = statistics.median(r["added_seconds"] for trial in own for r in trial.rounds)
    seconds, plain_seconds = work + added + _transfer(own, rate), work + _transfer(plain, rate)
    changes = {
        name: compare(name, _series(own, name), _series(plain, name), tolerance)
        for name, tolerance in tolerances.items()
    }
    saving, rounds = plain_total / total if total else 1, len(own[0].rounds)
    known = {name: change for name, change in changes.items() if change}
    judgement = judge(known, saving, seconds / plain_seconds, rounds)
    return {
        "method": own[0].method,
        **(judgement._asdict() if own[0].options else {"verdict": None, "reason": None}),
        "wrapper": own[0].wrapper,
        "options": own[0].options,
        "bytes_up": statistics.mean(trial.bytes_up for trial in own),
        "bytes_down": statistics.mean(trial.bytes_down for trial in own),
        "saving": saving,
        "longer_run": _longer_run(own, total, plain_total),
        "added_seconds": added,
        "round_seconds": seconds,
        "metrics": {name: _figures(own, name, change) for name, change in changes.items()},
        # Those that differ from seed to seed only in their figures are given once.
        "remarks": list({re.sub(r"[\d.]+", "", x): x for t in own for x in t.remarks}.values()),
    }


def _series(trials: Sequence[Trial], name: str) -> list[Series]:
    return [trial.metrics.get(name, []) for trial in trials]


def _transfer(trials: Sequence[Trial], rate: float) -> float:
    return 8 * statistics.mean(r["node_bytes"] for trial in trials for r in trial.rounds) / rate


def _longer_run(own: Sequence[Trial], total: int, plain_total: int) -> dict[str, Any] | None:
    """Where first downloads weigh heavily, return the saving if the last round were repeated."""
    first, rounds = sum(trial.first_download_bytes for trial in own), len(own[0].rounds)
    if first <= _LARGE_SHARE * total:
        return None
    last = sum(trial.rounds[-1]["bytes_up"] + trial.rounds[-1]["bytes_down"] for trial in own)
    saving = _LONGER * plain_total / (total + (_LONGER - 1) * rounds * last) if rounds > 1 else None
    return {"first_download_share": first / total, "rounds": _LONGER * rounds, "saving": saving}


def _figures(own: Sequence[Trial], name: str, change: Change | None) -> dict[str, Any]:
    finals = [x for trial in own if (x := final_value(trial.metrics.get(name, []))) is not None]
    is_judged = change and own[0].options and change.tolerance.amount < math.inf
    return {
        "mean": statistics.mean(finals) if len(finals) == len(own) else None,
        "change": asdict(change) if change and is_judged else None,
    }
