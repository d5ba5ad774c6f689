"""A run's figures as plain data. This is the JSON report, and all that the page is made from."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.parts.normal_rounding import bits_for
from fedcomp._compressors.sketch import Sketch
from fedcomp._control.plan import Treatment
from fedcomp._control.ratio import explain_miss
from fedcomp._session.config import Config
from fedcomp._session.server import ServerSession
from fedcomp._telemetry.advice import HARMFUL_SHARE
from fedcomp._telemetry.health import Health, health
from fedcomp._telemetry.ledger import Ledger
from fedcomp._telemetry.rounds import Steps, TensorRow
from fedcomp._traffic import Traffic
from fedcomp._tuning import PRESETS
from fedcomp._wire.labels import own_name
from fedcomp_server.metrics import Metrics
from fedcomp_server.run import Run

Figures: TypeAlias = dict[str, Any]

_MEANING = (
    "An exact tensor arrives bit for bit, a fine one to two or three digits, and a lossy one with "
    "noise that it has earned. Noise is the energy that rounding adds to one client's update, over "
    "that update's own. It may well be above 1, since it averages out over clients and rounds. The "
    "undone share is the part of the next round's work that goes into undoing it. The gap is the "
    "distance of the tensor that clients received from the server's, over the size of the server's."
)


def gather(run: Run, more: Mapping[int, Mapping[str, float]]) -> Figures:
    run.metrics.refresh()
    session, ledger, given = run.session, run.ledger, Metrics()
    traffic, steps, rows = ledger.traffic, ledger.rounds.steps, ledger.rounds.rows
    for server_round, metrics in more.items():
        given.note("given", server_round, metrics)
    spent = [0, *itertools.accumulate(r.bytes_up + r.bytes_down for r in traffic.rounds)]
    layers = [
        {
            "record": record,
            "name": own_name(name),
            **dataclasses.asdict(layer),
            "treatment": _word(layer.treatment),
            "is_exact": layer.treatment is Treatment.EXACT,
        }
        for record, named in ledger.layers.items()
        for name, layer in named.items()
    ]
    return {
        "version": 2,
        "health": _health(session)._asdict(),
        "run_id": None if ledger.run_id is None else str(ledger.run_id),
        "started": ledger.started,
        "limits": _limits(session.config),
        "settings": str(session.config),
        "is_private": ledger.is_private,
        "total": _traffic(traffic),
        "advice": session.remarks.advice(session.config, session.aggregation),
        "server_seconds": sum(ledger.seconds.values()),
        "noise": {"meaning": _MEANING, "warning": session.remarks.warning},
        "rounds": [
            {
                "round": i + 1,
                **_traffic(tally),
                "server_seconds": ledger.seconds.get(i, 0),
                "largest_upload": ledger.largest_uploads.get(i),
                "steps": _steps(steps.get(i, {}), rows.get(i, {})),
                "tensors": _tensors(rows.get(i, {})),
            }
            for i, tally in enumerate(traffic.rounds)
        ],
        # Node ids are text, because most readers of JSON would round a 64-bit number.
        "clients": [
            {**_node(ledger, node), **_traffic(tally)} for node, tally in ledger.clients.items()
        ],
        "layers": layers,
        "outside_layers": {
            key: getattr(traffic, key) - sum(layer[key] for layer in layers)
            for key in ("bytes_up", "bytes_down")
        },
        "recovery_counts": dict(ledger.event_counts),
        "recoveries": [event._asdict() | _node(ledger, event.node) for event in ledger.events],
        "metrics": [
            {"source": source, "name": name, "points": _points(values, spent)}
            for (source, name), values in (given.series | run.metrics.series).items()
        ],
    }


def _health(session: ServerSession) -> Health:
    ratio, traffic = session.config.ratio, session.ledger.traffic
    missed = bool(ratio and explain_miss(ratio, traffic, is_robust=False))
    is_harmful = bool(session.remarks.warning)
    return health(
        session.ledger,
        session.config.forcing_options,
        has_harmful_noise=is_harmful,
        missed_ratio=missed,
    )


def _limits(config: Config) -> Figures:
    preset = PRESETS.get(config.preset) if not (config.ratio or config.uplink) else None
    return {
        "noise": preset and preset.reply_noise,
        "undone_share": HARMFUL_SHARE,
        "ratio": config.ratio,
        "largest_upload": config.max_upload_bytes,
    }


def _node(ledger: Ledger, node: int | None) -> Figures:
    name = "others" if node is None else str(node)
    return {"node": name, "partition_id": ledger.partitions.get(node)}


def _traffic(tally: Traffic) -> Figures:
    counts = {field.name: getattr(tally, field.name) for field in dataclasses.fields(Traffic)}
    return {**counts, "ratio": tally.ratio, "saving": tally.saving}


def _steps(
    by_record: Mapping[str, Steps], rows: Mapping[str, Mapping[str, TensorRow]]
) -> list[Figures]:
    """Where the preset chose the uplink, name the sketch that has the same noise."""
    found = []
    for record, (method, step, largest) in by_record.items():
        row = rows.get(record, {}).get(largest or "")
        if not method and row and row.noise:
            method = Sketch(float(f"{min(max(bits_for(row.noise), 1e-3), 16):.3g}"))
        bits = method.bits if isinstance(method, Entropy | Sketch) else None
        uplink = method and str(method)
        found.append(
            {"record": record, "uplink": uplink, "uplink_bits": bits, "downlink_step": step}
        )
    return found


def _tensors(by_record: Mapping[str, Mapping[str, TensorRow]]) -> list[Figures]:
    return [
        {
            "record": record,
            "name": own_name(name),
            "treatment": _word(row.download.download),
            "reason": row.download.words,
            "reply_treatment": None if row.reply is None else _word(row.reply),
            "reply_reason": row.upload.words,
            "noise": row.noise,
            "undone_share": row.undone_up,
            "gap": row.gap,
        }
        for record, rows in by_record.items()
        for name, row in rows.items()
    ]


def _word(treatment: Treatment) -> str:
    return treatment.name.lower()


def _points(values: Mapping[int, float], spent: list[int]) -> list[Figures]:
    return [
        {
            "round": server_round,
            "bytes": spent[min(max(server_round, 0), len(spent) - 1)],
            "value": value if math.isfinite(value) else None,
        }
        for server_round, value in sorted(values.items())
    ]
