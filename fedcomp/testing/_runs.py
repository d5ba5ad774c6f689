"""One run of an app under one method, and what it gave."""

import contextlib
import gc
import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from fedcomp._control.traits import Aggregation
from fedcomp._session.messages import Task
from fedcomp._telemetry.advice import fitting_declaration
from fedcomp._telemetry.ledger import Spent
from fedcomp_server.metrics import IN_TRAINING, ON_CLIENTS

from ._apps import App, ProjectError
from ._flower_internals import mods_of
from ._injection import Injection, TooFewNodesError
from ._metered import MeteredFederation, Round
from ._seeding import seeded

# The modules that check a method against the app's strategy.
_REFUSERS = "fedcomp._session.config", "fedcomp_server.secagg.workflow"


class AppError(RuntimeError):
    """The app failed in the run that the message names. Its own exception is the cause."""

    __module__ = "fedcomp.testing"


class RefusedError(ValueError):
    """fedcomp will not run a method on this app, which is no fault of the app's."""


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
    mods
        The names of the app's other client mods.
    first_download_bytes
        The part of ``bytes_down`` that went to nodes which had nothing yet.
    undeclared
        The ``aggregation=`` that would fit the app, and save much more.
    """

    method: str
    seed: int
    wrapper: str | None
    options: dict[str, Any] | None
    metrics: dict[str, list[list[Any]]]
    rounds: list[dict[str, float]]
    remarks: list[str]
    mods: list[str]
    first_download_bytes: int
    undeclared: str | None

    @property
    def bytes_up(self) -> int:
        return int(sum(found["bytes_up"] for found in self.rounds))

    @property
    def bytes_down(self) -> int:
        return int(sum(found["bytes_down"] for found in self.rounds))


@dataclass(frozen=True)
class PlannedRun:
    method: str
    seed: int
    options: dict[str, Any] | None

    def __str__(self) -> str:
        return f"{self.method}, seed {self.seed}"


def run_once(app: App, run: PlannedRun, on_round: Callable[[], object]) -> Trial:
    injection = Injection(run.options and {"seed": run.seed, **run.options})
    with (
        blamed(f"the run '{run}'", may_be_refused=bool(run.options)),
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
    server_seconds = sum(sum(x.ledger.seconds.values()) for x in injection.sessions) / len(ends)
    remarks += _client_errors(federation.rounds)
    undeclared = None
    if run.options and injection.sessions:
        last = injection.sessions[-1]
        remarks += filter(None, [last.remarks.advice(last.config, last.aggregation)])
        undeclared = (
            fitting_declaration(last.ledger) if last.aggregation is Aggregation.OTHER else None
        )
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
        _other_mods(client_app),
        sum(session.ledger.spent[Spent.FIRST_DOWNLOADS] for session in injection.sessions),
        undeclared,
    )


def _other_mods(client_app: ClientApp) -> list[str]:
    others = (x for x in mods_of(client_app) if not x.__module__.startswith("fedcomp_client."))
    return [getattr(mod, "__name__", f"{type(mod).__name__}(...)") for mod in others]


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
    """Where no strategy has aggregated any for a kind of reply, those replies' are averaged."""
    series = dict(injection.metrics.series)
    aggregated = {source for source, _ in series}
    for number, found in enumerate(rounds, 1):
        for (task, name), pairs in found.metrics.items():
            source = IN_TRAINING if task is Task.TRAIN else ON_CLIENTS
            if source in aggregated:
                continue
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
def blamed(where: str, *, may_be_refused: bool = False) -> Iterator[None]:
    try:
        yield
    except (TooFewNodesError, ProjectError):
        raise
    except (Exception, SystemExit) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_ours = isinstance(error, ValueError) and frame.f_globals.get("__name__") in _REFUSERS
        if may_be_refused and is_ours:
            raise RefusedError(str(error)) from error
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
