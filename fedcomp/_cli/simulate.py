"""Train one federation plain and compressed, and compare quality and bytes."""

import argparse
import logging
from pathlib import Path

from fedcomp._output import check_target
from fedcomp._session.config import Config
from fedcomp_simulations.workloads.catalog import LLM, SCHEDULES, WITHOUT_FASHION

from . import workloads
from .errors import UsageError, check_ending, check_plot_path
from .text import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", choices=SCHEDULES, default="digits", help="default: digits")
    add("--seed", type=int, default=0, help="for the split, the model, sampling and batches")
    add("--preset", default="balanced", help="balanced (the default), max, lossless or off")
    add("--uplink", metavar="SPEC", help="a compressor to use in place of the preset's")
    add("--downlink", metavar="SPEC", help="likewise")
    add("--ratio", help="aim for this many times fewer bytes in total")
    workloads.add_arguments(parser)
    add("--plot", type=Path, metavar="FILE", help="default: fedcomp-WORKLOAD.png")
    add("--report", type=Path, metavar="FILE", help="write the run's report, as .html or .json")


def run(arguments: argparse.Namespace) -> None:
    options = {key: getattr(arguments, key) for key in ("preset", "uplink", "downlink", "ratio")}
    try:
        settings = Config.build(**options)
    except ValueError as error:
        raise UsageError(error) from error
    path = arguments.plot or Path(f"fedcomp-{arguments.workload}.png")
    check_plot_path(path)
    if arguments.report:
        check_ending(arguments.report, "report", ".html", ".json")
        check_target(arguments.report)
    if arguments.workload in WITHOUT_FASHION and (arguments.data or arguments.download):
        raise UsageError("--data and --download go with --workload silo and its like")
    if arguments.workload not in LLM and (arguments.text or arguments.model):
        raise UsageError("--text and --model go with --workload llm-lora and llm-full")
    workload = workloads.build(arguments.workload, arguments.seed, arguments)

    from fedcomp_simulations.benchmarks import experiment, report

    schedule = workload.schedule
    title = (
        f"{arguments.workload}: {schedule.per_round} of {schedule.clients} clients a round, "
        f"{schedule.rounds} rounds, {settings}"
    )
    print(title, flush=True)
    flower_log = logging.getLogger("flwr")
    flower_log.addFilter(experiment.is_worth_showing)
    try:
        outcomes = []
        for label, chosen in ("plain  ", None), ("fedcomp", options):
            with progress(total=schedule.rounds, desc=label, unit="round") as bar:
                outcomes.append(experiment.run(workload, chosen, bar.update, arguments.report))
    finally:
        flower_log.removeFilter(experiment.is_worth_showing)
    plain, compressed = outcomes
    print(report.table(plain, compressed))
    report.plot({title: {"plain Flower": plain, "fedcomp": compressed}}, path)
    print(f"Plot written to {path}")
    if arguments.report:
        print(f"Report written to {arguments.report}")
