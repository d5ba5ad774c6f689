"""Draw quality against total bytes, for the presets and other libraries' methods."""

import argparse
import functools
import importlib.util
import os
from pathlib import Path

from fedcomp._session.config import Config
from fedcomp._spec.options import split
from fedcomp_simulations.workloads.catalog import PRETRAINED_GPT, SCHEDULES, WITHOUT_FASHION
from fedcomp_simulations.workloads.workload import DataError

from . import plugins, workloads
from .errors import UsageError, check_plot_path, positive
from .text import progress

_PEERS = "topk", "qsgd", "nf4", "eden", "nncodec", "signsgd", "powersgd", "sparseloco"
_METHODS = "balanced", "max", *_PEERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workloads", choices=SCHEDULES, nargs="+", default=["silo"], help="default: silo")
    add(
        "--methods",
        nargs="+",
        default=_METHODS,
        help=f"default: {' '.join(_METHODS)}; an uplink's spec; or a preset after secagg-, "
        "clientclip-, serverclip- or secaggclip-",
    )
    add("--seeds", type=int, nargs="+", default=[0], help="default: 0")
    add("--jobs", type=positive, default=os.cpu_count() or 1, help="default: one for each core")
    workloads.add_arguments(parser)
    add(
        "--out",
        type=Path,
        default=Path("fedcomp-curves"),
        metavar="FOLDER",
        help="keeps finished runs, which are not trained again; default: fedcomp-curves",
    )
    add("--plot", type=Path, metavar="FILE", help="default: curves.png in that folder")


def run(arguments: argparse.Namespace) -> None:
    arguments.methods = split(arguments.methods)
    for name in arguments.workloads:
        for seed in arguments.seeds:
            workloads.check(name, seed, arguments)

    from fedcomp_simulations.benchmarks import curves
    from fedcomp_simulations.benchmarks.methods import METHODS, PRIVATE_METHODS, baseline, options
    from fedcomp_simulations.workloads import fashion_data

    for method in arguments.methods:
        try:
            Config.build(uplink=(options(method) or {}).get("uplink"))
        except ValueError as error:
            names = ", ".join([*METHODS, *PRIVATE_METHODS])
            raise UsageError(
                f"unknown method {method!r}: choose from {names}, or mend the spec: {error}"
            ) from error
        if method in PRIVATE_METHODS and "fedadam" in arguments.workloads:
            raise UsageError("the private runs use FedAvg, so leave out the fedadam workload")
    runs = [
        curves.Run(name, method, seed, arguments.rounds or SCHEDULES[name].rounds)
        for name in dict.fromkeys(arguments.workloads)
        for method in dict.fromkeys([*map(baseline, arguments.methods), *arguments.methods])
        for seed in dict.fromkeys(arguments.seeds)
    ]
    missing = [run for run in runs if not run.path(arguments.out).exists()]
    if any(run.method == "nncodec" for run in missing) and not importlib.util.find_spec("nncodec"):
        raise UsageError("run `pip install --no-deps nncodec`, or leave it out of --methods")
    arguments.out.mkdir(parents=True, exist_ok=True)
    check_plot_path(path := arguments.plot or arguments.out / "curves.png")
    if any(run.workload in PRETRAINED_GPT for run in missing):
        from fedcomp_simulations.workloads.gpt import pretrain

        pretrain(arguments.device)  # Once, rather than in each process.
    how = workloads.options(arguments), functools.partial(plugins.load, arguments.modules)
    trained = curves.train_all(missing, arguments.out, arguments.jobs, *how)
    try:
        if any(run.workload not in WITHOUT_FASHION for run in missing):
            fashion_data.load(arguments.data, download=arguments.download)  # Also just once.
        for _ in progress(trained, total=len(missing), unit="run"):
            pass
    except DataError as error:
        raise UsageError(error) from error
    print(*curves.table(runs, arguments.out), sep="\n")
    curves.plot(runs, arguments.out, path)
    print(f"Plot written to {path}")
