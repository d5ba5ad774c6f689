"""Plans the runs of an unmodified Flower app, and keeps the finished ones."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import fedcomp
from fedcomp._output import replacing
from fedcomp._session.config import PRESET_NAMES, Config
from fedcomp._spec import arguments, options
from fedcomp._spec.registry import REGISTRY, fold

from ._apps import App
from ._runs import PlannedRun, Trial, blamed, run_once

PLAIN = "plain"
DIRECTIONS = "both", "up", "down"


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

    Runs with one seed sample the same clients. Raises :class:`AppError` if the app fails, and
    ValueError for a method that fedcomp refuses for it.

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


def planned_runs(
    app: App,
    methods: Sequence[str] | Mapping[str, Mapping[str, Any]],
    seeds: Iterable[int],
    direction: str,
) -> list[PlannedRun]:
    """Check the methods, having loaded the app once, which may register some and imports torch."""
    direction = arguments.choice("direction", direction, DIRECTIONS)
    with blamed("its import"), app.imported():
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


def with_declaration(runs: Sequence[PlannedRun], trial: Trial) -> list[PlannedRun]:
    """Return a preset's runs again with the ``aggregation=`` that a trial of it has called for."""
    name = f'{trial.method}, aggregation="{trial.undeclared}"'
    is_new = all(not run.method.startswith(f"{trial.method}, aggregation=") for run in runs)
    if not (trial.undeclared and trial.options and "preset" in trial.options and is_new):
        return []
    own = {**trial.options, "aggregation": trial.undeclared}
    return [PlannedRun(name, run.seed, own) for run in runs if run.method == trial.method]


def kept_or_run(
    app: App, run: PlannedRun, folder: Path | None, on_round: Callable[[], object] = int
) -> Trial:
    if not folder:
        return run_once(app, run, on_round)
    path = folder / f"run-{_identity(app, run)}.json"
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return Trial(**json.loads(path.read_bytes()))
    folder.mkdir(parents=True, exist_ok=True)
    trial = run_once(app, run, on_round)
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
