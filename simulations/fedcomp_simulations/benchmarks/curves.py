"""Trains workloads under several methods, and keeps each finished run as a file."""

import dataclasses
import json
import logging
import multiprocessing
import os
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcomp._output import replacing
from fedcomp_simulations.workloads import catalog

from . import experiment, methods, nncodec, private_experiment, report
from .experiment import Outcome


class Run(NamedTuple):
    workload: str
    method: str
    seed: int
    rounds: int

    def path(self, folder: Path) -> Path:
        method = urllib.parse.quote(self.method, "(),=")
        return folder / f"{self.workload}.{method}.seed{self.seed}.rounds{self.rounds}.json"


def train_all(
    runs: Sequence[Run],
    folder: Path,
    jobs: int,
    options: Mapping[str, Any],
    prepare: Callable[[], object],
) -> Iterator[Run]:
    """Train each run on one thread of a process, so that ``jobs`` does not change the result.

    Each process calls ``prepare`` first.
    """
    context = multiprocessing.get_context("spawn")
    before = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"
    pool = ProcessPoolExecutor(jobs, context, prepare)
    try:
        for future in as_completed([pool.submit(_train, run, folder, options) for run in runs]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        del os.environ["OMP_NUM_THREADS"]
        os.environ.update({} if before is None else {"OMP_NUM_THREADS": before})


def _train(run: Run, folder: Path, options: Mapping[str, Any]) -> Run:
    logging.getLogger("flwr").addFilter(experiment.is_worth_showing)
    nncodec.forget()
    workload = catalog.build(run.workload, run.seed, **options)
    if run.method in methods.PRIVATE_METHODS:
        privacy = methods.baseline(run.method)
        outcome = private_experiment.run(workload, privacy, methods.options(run.method))
    else:
        outcome = experiment.run(workload, methods.options(run.method), lambda: None)
    with replacing(run.path(folder)) as partial:
        partial.write_text(json.dumps(dataclasses.asdict(outcome)))
    return run


def _load(run: Run, folder: Path) -> Outcome:
    fields = json.loads(run.path(folder).read_text())
    for key in "quality", "received":
        fields[key] = {int(server_round): value for server_round, value in fields[key].items()}
    return Outcome(**fields)


def table(runs: Sequence[Run], folder: Path) -> Iterator[str]:
    """Yield a Markdown table, with each figure a mean over the seeds."""
    yield "| Workload | Method | Seeds | Plain | Server's model | As received | Up | Down | Total |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|--:|"
    groups: dict[tuple[str, str], list[tuple[Outcome, Outcome]]] = {}
    for run in runs:
        if run.method != (baseline := methods.baseline(run.method)):
            pair = _load(run, folder), _load(run._replace(method=baseline), folder)
            groups.setdefault((run.workload, run.method), []).append(pair)
    for names, pairs in groups.items():
        is_loss = pairs[0][0].measures_loss
        figures = [
            (plain.final_quality, ours.change(plain), ours.change(plain, received=True))
            for ours, plain in pairs
        ]
        quality, *changes = np.mean(figures, axis=0)
        ours, plain = np.sum([[(r.bytes_up, r.bytes_down) for r in p] for p in pairs], axis=(0, 3))
        cells = [
            *names,
            str(len(pairs)),
            report.show_quality(quality, is_loss),
            *(report.show_change(change, is_loss) for change in changes),
            *(f"{ratio:.1f}x" for ratio in (*(plain / ours), plain.sum() / ours.sum())),
        ]
        yield f"| {' | '.join(cells)} |"


def plot(runs: Sequence[Run], folder: Path, path: Path) -> None:
    """Draw the first seed of each workload."""
    panels: dict[str, dict[str, Outcome]] = {}
    for run in runs:
        panels.setdefault(run.workload, {}).setdefault(run.method, _load(run, folder))
    report.plot(panels, path)
