"""Run your Flower app plain and compressed, and get a verdict on its metrics, bytes and time."""

import argparse
import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from fedcomp._formatting import printable
from fedcomp._output import replacing
from fedcomp._spec import options

from . import bandwidth
from .errors import UsageError, positive
from .text import print_json, progress, remark


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("app", type=Path, metavar="APP_FOLDER", help="has the app's pyproject.toml")
    add(
        "--methods",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help="presets, or specs for the uplink; default: balanced max",
    )
    add("--seeds", nargs="+", default=["0,1,2"], metavar="N", help="default: 0 1 2")
    add(
        "--tolerance",
        nargs="+",
        action="extend",
        default=[],
        metavar="CHANGE",
        help="the change that you can accept in any metric, such as 2%%, or in one: loss=2%%, "
        "accuracy=0.005 in its own units, or time=any; default: 1%%",
    )
    add(
        "-c",
        "--run-config",
        action="append",
        default=[],
        metavar="'KEY=VALUE ...'",
        help="as for flwr run",
    )
    add("--nodes", type=positive, metavar="N", help="default: the app's num-supernodes, or 10")
    add(
        "--direction",
        choices=["both", "up", "down"],
        default="both",
        help="compress only one way, and leave the other exact",
    )
    add("--compress-queries", action="store_true", help="compress the arrays in queries too")
    bandwidth.add_argument(parser)
    add(
        "--out",
        type=Path,
        default=Path("fedcomp-try"),
        metavar="FOLDER",
        help="gets the page, the figures, the app's log and finished runs; default: fedcomp-try",
    )
    add("--json", action="store_true", help="print JSON in place of the tables")


def run(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    try:
        from fedcomp.testing import AppError
        from fedcomp.testing._injection import TooFewNodesError
    except ImportError as error:
        raise UsageError(error) from error
    from . import trial_page, trial_tables

    out = arguments.out
    try:
        figures = _figures(arguments)
    except AppError as error:
        traceback.print_exception(error.__cause__)
        raise UsageError(f"{error}. What it printed is in {out / 'app.log'}") from error
    except ValueError as error:
        hint = ". Pass --nodes" if isinstance(error, TooFewNodesError) else ""
        raise UsageError(f"{error}{hint}") from error
    for name, write in (
        ("index.html", trial_page.render),
        ("results.json", trial_tables.as_json),
        ("results.csv", trial_tables.as_csv),
    ):
        with replacing(out / name) as partial:
            partial.write_text(write(figures), encoding="utf-8", newline="")
    if arguments.json:
        print_json(figures)
    else:
        trial_tables.print_all(figures, out)


def _figures(arguments: argparse.Namespace) -> dict[str, Any]:
    from fedcomp.testing import Trial, _paired, _summary, _trials
    from fedcomp.testing._apps import App
    from fedcomp.testing._runs import RefusedError

    rate, seeds = bandwidth.bits_per_second(arguments.bandwidth), _seeds(arguments.seeds)
    tolerances = _paired.read_tolerances(arguments.tolerance)
    app = App.read(arguments.app, _run_config(arguments.run_config), arguments.nodes)
    arguments.out.mkdir(parents=True, exist_ok=True)
    trials, refusals = list[Trial](), dict[str, str]()
    with (arguments.out / "app.log").open("a", encoding="utf-8") as log:
        with _written_to(log):
            methods = arguments.methods or ["balanced", "max"]
            runs = _trials.planned_runs(app, methods, seeds, arguments.direction)
        for run in runs if arguments.compress_queries else ():
            (run.options or {}).update(compress_queries=True)
        for number, run in enumerate(runs, 1):  # The list may grow.
            if run.method in refusals:
                continue
            rounds = len(trials[0].rounds) if trials else None
            try:
                with _announced(f"{number} of {len(runs)}: {run}", rounds, log) as on_round:
                    trials.append(_trials.kept_or_run(app, run, arguments.out, on_round))
            except RefusedError as error:
                refusals[run.method] = str(error)
                continue
            runs += _trials.with_declaration(runs, trials[-1])
            _summary.tolerance_by_metric(list(trials[0].metrics), tolerances)  # A typo ends it now.
    trials = [trial for trial in trials if trial.method not in refusals]
    found = _summary.summary(trials, refusals, rate, tolerances)
    return {"app": app.name, "nodes": app.nodes, "seeds": seeds} | found


@contextlib.contextmanager
def _announced(label: str, rounds: int | None, log: TextIO) -> Iterator[Callable[[], object]]:
    """Show a run's progress. Yield what to call after each of its rounds."""
    if not sys.stderr.isatty():
        remark(f"run {label}")
    with (
        progress(total=rounds, desc=printable(label), unit="round", leave=False) as bar,
        _written_to(log),
    ):
        print(f"==== run {label}")
        yield bar.update


def _seeds(words: list[str]) -> list[int]:
    try:
        return list(dict.fromkeys(map(int, options.split(words) or [""])))
    except ValueError as error:
        raise UsageError(f"--seeds takes whole numbers, not {' '.join(words)!r}") from error


def _run_config(lines: list[str]) -> dict[str, object]:
    from fedcomp.testing._flower_internals import parse_run_config

    problem = "--run-config takes pairs such as 'rounds=5 name=\"text\"', or a .toml file"
    if not all("=" in line or line.endswith(".toml") for line in lines):
        raise UsageError(problem)
    try:
        return parse_run_config(lines)
    except OSError:
        raise
    except Exception as error:  # Flower's releases raise different ones.
        raise UsageError(f"{problem}. Text needs its quotes") from error


@contextlib.contextmanager
def _written_to(log: TextIO) -> Iterator[None]:
    """Send what the app and Flower print to a file."""
    logger = logging.getLogger("flwr")
    handlers, logger.handlers = logger.handlers, [logging.StreamHandler(log)]
    try:
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            yield
    finally:
        logger.handlers = handlers
