"""Runs an unmodified Flower app, plain and under other methods, and keeps what each run gave."""

import contextlib
import gc
import hashlib
import json
import logging
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict

import fedcomp
from fedcomp._output import replacing
from fedcomp._spec import arguments, options
from fedcomp._spec.registry import REGISTRY, fold
from fedcomp._sync.advice import advice
from fedcomp._sync.config import PRESET_NAMES, Config
from fedcomp._sync.messages import Task
from fedcomp_server.metrics import IN_TRAINING, ON_CLIENTS

from ._apps import App
from ._injection import Injection, TooFewNodesError
from ._metered import MeteredFederation, Round
from ._seeding import seeded

PLAIN = "plain"
DIRECTIONS = "both", "up", "down"


class AppError(RuntimeError):
    """The app failed in the run that the message names. Its own exception is the cause."""

    __module__ = "fedcomp.testing"


@dataclass(frozen=True)
class Trial:
    """One run of an app.

    Attributes
    ----------
    method, seed
        The method's name is "plain" for the run without compression.
    wrapper, options
        The class that compressed, and the keywords to give it. Both are None for a plain run.
    metrics
        The app's own, by name: each is a list of ``[round, value]``. NaN and infinity are None.
    rounds
        For each: whole messages' ``bytes_up`` and ``bytes_down``; the ``node_bytes`` of its busiest
        node; its ``seconds`` if nodes worked at the same time; and the ``added_seconds`` among
        those that fedcomp took.
    remarks
        Warnings, advice, and the errors of single clients.
    """

    method: str
    seed: int
    wrapper: str | None
    options: dict[str, Any] | None
    metrics: dict[str, list[list[Any]]]
    rounds: list[dict[str, float]]
    remarks: list[str]

    @property
    def bytes_up(self) -> int:
        return int(sum(found["bytes_up"] for found in self.rounds))

    @property
    def bytes_down(self) -> int:
        return int(sum(found["bytes_down"] for found in self.rounds))


def try_app(
    folder: str | os.PathLike[str],
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]] = ("balanced", "max"),
    *,
    seeds: Iterable[int] = (0, 1, 2),
    run_config: Mapping[str, Any] | None = None,
    nodes: int | None = None,
    direction: str = "both",
    keep_in: str | os.PathLike[str] | None = None,
) -> list[Trial]:
    """Run a Flower app in this process: for each seed, plain and then under each method.

    Runs with one seed sample the same clients. Raises :class:`AppError` if the app fails.

    Parameters
    ----------
    folder
        Has the app's ``pyproject.toml``.
    methods
        Presets and specs, or names with the keywords for ``CompressedStrategy``. A spec is for the
        uplink, beside the default downlink.
    run_config
        Values in place of the app's own.
    nodes
        By default the app's ``num-supernodes``, or else 10.
    direction
        ``"up"`` or ``"down"`` compresses only that way, with any spec, and leaves the other exact.
    keep_in
        A folder for finished runs, which are not repeated while the app's source is unchanged.
    """
    app = App.read(Path(folder), run_config or {}, nodes)
    runs = planned_runs(app, methods, seeds, direction)
    return [kept_or_run(app, run, Path(keep_in) if keep_in else None) for run in runs]


@dataclass(frozen=True)
class PlannedRun:
    method: str
    seed: int
    options: dict[str, Any] | None

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}"


def planned_runs(
    app: App,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]],
    seeds: Iterable[int],
    direction: str,
) -> list[PlannedRun]:
    """Check the methods, having loaded the app once, which may register some and imports torch."""
    direction = arguments.choice("direction", direction, DIRECTIONS)
    with _blamed("its import"), app.imported():
        pass
    if not isinstance(methods, Mapping):
        names = options.split([methods] if isinstance(methods, str) else methods)
        key = "downlink" if direction == "down" else "uplink"
        methods = {n: {"preset" if fold(n) in PRESET_NAMES else key: n} for n in names}
    exact = {"up": {"downlink": "raw"}, "down": {"uplink": "raw"}}.get(direction, {})
    chosen: dict[str, dict[str, Any] | None] = {PLAIN: None}
    for name, own in methods.items():
        if fold(name) != PLAIN:
            Config.build(**(found := {**own, **exact}))
            chosen[name] = {
                k: str(v) if isinstance(v, fedcomp.Compressor) else v for k, v in found.items()
            }
    return [
        PlannedRun(name, seed, x) for seed in dict.fromkeys(seeds) for name, x in chosen.items()
    ]


def kept_or_run(
    app: App, run: PlannedRun, folder: Path | None, on_round: Callable[[], object] = int
) -> Trial:
    if not folder:
        return _run(app, run, on_round)
    path = folder / f"run-{_identity(app, run)}.json"
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return Trial(**json.loads(path.read_bytes()))
    folder.mkdir(parents=True, exist_ok=True)
    trial = _run(app, run, on_round)
    with replacing(path) as partial:
        partial.write_text(json.dumps(asdict(trial)))
    return trial


def _identity(app: App, run: PlannedRun) -> str:
    """A user's compressor counts with its source, so that an edit to it is tried again."""
    named = (f for key, (_, f) in REGISTRY.items() if key in fold(str(run.options)))
    modules = (
        sys.modules.get(f.__module__) for f in named if not f.__module__.startswith("fedcomp.")
    )
    files = sorted({file for m in modules if (file := getattr(m, "__file__", None))})
    settings = fedcomp.__version__, app.digest(), app.run_config, app.nodes, asdict(run)
    parts = [json.dumps(settings, sort_keys=True).encode(), *(Path(x).read_bytes() for x in files)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _run(app: App, run: PlannedRun, on_round: Callable[[], object]) -> Trial:
    injection = Injection(run.options and {"seed": run.seed, **run.options})
    with (
        _blamed(f"the run '{run}'"),
        _warnings() as remarks,
        _quick_collections(),
        seeded(run.seed),
        injection.installed(),
        app.imported() as (server_app, client_app),
    ):
        federation = MeteredFederation(app, client_app, injection.mod, run.seed, on_round)
        context = Context(federation.run.run_id, 0, {}, RecordDict(), dict(app.run_config))
        try:
            server_app(injection.grid(federation), context)
            federation.end_round()
        except Exception:
            federation.end_round()  # The server may have failed only because its clients did.
            if not federation.failure:
                raise
        if federation.failure:
            raise federation.failure
    ends = [*(found.started for found in federation.rounds[1:]), time.perf_counter()]
    server_seconds = sum(sum(x.seconds.values()) for x in injection.ledgers) / len(ends)
    remarks += _client_errors(federation.rounds)
    if run.options and injection.ledgers:
        remarks += filter(None, [advice(Config.build(**run.options), injection.ledgers[-1])])
    if injection.was_compressed:
        remarks.append("the app uses fedcomp already, so each run took the place of its settings")
    return Trial(
        run.method,
        run.seed,
        injection.wrapper if run.options else None,
        run.options,
        _metrics(injection, federation.rounds),
        [
            _figures(found, end, server_seconds, is_plain=not run.options)
            for found, end in zip(federation.rounds, ends, strict=True)
        ],
        list(dict.fromkeys(remarks)),
    )


def _figures(found: Round, end: float, server_added: float, *, is_plain: bool) -> dict[str, float]:
    nodes = found.nodes.values()
    on_server = end - found.started - sum(node.seconds for node in nodes)
    added = server_added + max((node.mod_seconds for node in nodes), default=0)
    return {
        "bytes_up": sum(node.bytes_up for node in nodes),
        "bytes_down": sum(node.bytes_down for node in nodes),
        "node_bytes": max((node.bytes_up + node.bytes_down for node in nodes), default=0),
        "seconds": on_server + max((node.seconds for node in nodes), default=0),
        "added_seconds": 0 if is_plain else added,
    }


def _metrics(injection: Injection, rounds: Sequence[Round]) -> dict[str, list[list[Any]]]:
    """Where no strategy has aggregated any, the replies' own are averaged."""
    series = dict(injection.metrics.series)
    for number, found in enumerate([] if series else rounds, 1):
        for (task, name), pairs in found.metrics.items():
            source = IN_TRAINING if task is Task.TRAIN else ON_CLIENTS
            weights, values = zip(*pairs, strict=True)
            series.setdefault((source, name), {})[number] = float(
                np.average(values, weights=weights)
            )
    return {
        f"{name} ({source})": [
            [r, x if math.isfinite(x) else None] for r, x in sorted(values.items())
        ]
        for (source, name), values in series.items()
    }


def _client_errors(rounds: Sequence[Round]) -> Iterator[str]:
    for kind in dict.fromkeys(kind for found in rounds for kind in found.errors):
        errors = [error for found in rounds for error in found.errors.get(kind, ())]
        frames = traceback.extract_tb(errors[0].__traceback__)
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        yield f"{len(errors)} of its {kind!r} calls failed, the first with {errors[0]!r}{where}"


@contextlib.contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except TooFewNodesError:
        raise
    except (Exception, SystemExit) as error:
        raise AppError(f"the app failed in {where}: {error!r}") from error


@contextlib.contextmanager
def _quick_collections() -> Iterator[None]:
    """Flower collects garbage for each array that it frees. Spare it every imported module."""
    was_frozen = gc.get_freeze_count()
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


@contextlib.contextmanager
def _warnings() -> Iterator[list[str]]:
    found: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and (text := record.getMessage()).startswith(
            "fedcomp:"
        ):
            found.append(text.removeprefix("fedcomp: "))
        return True

    (logger := logging.getLogger("flwr")).addFilter(note)
    try:
        yield found
    finally:
        logger.removeFilter(note)
