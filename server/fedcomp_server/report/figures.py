"""A run's figures as plain data. This is the JSON report, and all that the page is made from."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from fedcomp._compressors.base import Compressor
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.sketch import Fold, Sketch
from fedcomp._rate.traffic import Traffic
from fedcomp._sync.advice import advice
from fedcomp._sync.diagnosis import TensorRound
from fedcomp._sync.journal import Steps
from fedcomp._sync.opaque import own_name
from fedcomp_server.metrics import Metrics
from fedcomp_server.run import Run

Figures: TypeAlias = dict[str, Any]

_MEANING = (
    "Noise is the energy that rounding adds to one client's update, over that update's own. It may "
    "well be above 1, since it averages out over clients and rounds. The undone share is the part "
    "of the next round's work that goes into undoing it: a few thousandths cost a pretrained model "
    "almost nothing, and a model trained from scratch bears ten times that. The gap is the "
    "distance of the tensor that clients received from the server's, over the size of the server's."
)


def gather(run: Run, more: Mapping[int, Mapping[str, float]]) -> Figures:
    traffic, journal, given = run.ledger.traffic, run.ledger.journal, Metrics()
    run.session.take_stock()
    diagnosis = run.session.diagnosis
    for server_round, metrics in more.items():
        given.note("given", server_round, metrics)
    spent = [0, *itertools.accumulate(r.bytes_up + r.bytes_down for r in traffic.rounds)]
    layers = [
        {"record": record, "name": own_name(name), **dataclasses.asdict(layer)}
        for record, named in journal.layers.items()
        for name, layer in named.items()
    ]
    return {
        "version": 1,
        "settings": str(run.session.config),
        "total": _traffic(traffic),
        "advice": advice(run.session.config, run.ledger),
        "server_seconds": sum(run.ledger.seconds.values()),
        "noise": {"meaning": _MEANING, "warning": diagnosis.warning},
        "rounds": [
            {
                "round": i + 1,
                **_traffic(tally),
                "server_seconds": run.ledger.seconds.get(i, 0),
                "steps": _steps(journal.steps.get(i, {})),
                "tensors": _tensors(diagnosis.rounds.get(i, {})),
            }
            for i, tally in enumerate(traffic.rounds)
        ],
        # Node ids are text, because most readers of JSON would round a 64-bit number.
        "clients": [
            {"node": "others" if node is None else str(node), **_traffic(tally)}
            for node, tally in journal.clients.items()
        ],
        "layers": layers,
        "outside_layers": {
            key: getattr(traffic, key) - sum(layer[key] for layer in layers)
            for key in ("bytes_up", "bytes_down")
        },
        "recovery_counts": dict(journal.event_counts),
        "recoveries": [{**event._asdict(), "node": str(event.node)} for event in journal.events],
        "metrics": [
            {"source": source, "name": name, "points": _points(values, spent)}
            for (source, name), values in (given.series | run.metrics.series).items()
        ],
    }


def _traffic(tally: Traffic) -> Figures:
    counts = {field.name: getattr(tally, field.name) for field in dataclasses.fields(Traffic)}
    return {**counts, "ratio": tally.ratio, "saving": tally.saving}


def _steps(by_record: Mapping[str, Steps]) -> list[Figures]:
    return [
        {
            "record": record,
            "uplink": uplink and str(uplink),
            "uplink_bits": _rate(uplink),
            "downlink_step": downlink,
        }
        for record, (uplink, downlink) in by_record.items()
    ]


def _tensors(by_record: Mapping[str, Mapping[str, TensorRound]]) -> list[Figures]:
    return [
        {"record": record, "name": own_name(name), **row._asdict(), "role": row.role.value}
        for record, rows in by_record.items()
        for name, row in rows.items()
    ]


def _points(values: Mapping[int, float], spent: list[int]) -> list[Figures]:
    return [
        {
            "round": server_round,
            "bytes": spent[min(max(server_round, 0), len(spent) - 1)],
            "value": value if math.isfinite(value) else None,
        }
        for server_round, value in sorted(values.items())
    ]


def _rate(uplink: Compressor | None) -> float | None:
    if isinstance(uplink, Fold):
        return 1 / uplink.times
    return uplink.bits if isinstance(uplink, Entropy | Sketch) else None
