"""Check outputs, then time a whole round beside a plain one, and kernels beside other libraries."""

import argparse
import importlib
import importlib.util
from collections.abc import Iterator

from fedcomp_kernels import parallel

from .errors import UsageError, positive

_PARTS = "round", "client", "cpu", "server", "gpu"
_VALUES_IN_A_LAYER = 13 * 2048**2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--only",
        choices=_PARTS,
        action="append",
        help="run this part: the whole round on one core, or with a GPU client; the CPU's kernels; "
        "the server's memory; the GPU's kernels. May be repeated",
    )
    add("--round-values", type=positive, default=10**7, metavar="N", help="default: 10 million")
    add("--cpu-values", type=positive, default=2**24, metavar="N", help="default: 2^24")
    add("--server-values", type=positive, default=25_000_000, metavar="N", help="default: 100 MB")
    add("--gpu-values", type=positive, default=2**28, metavar="N", help="default: 2^28")
    add(
        "--layers",
        type=positive,
        default=4,
        metavar="N",
        help="of the GPU client's model, at 55 million values each; default: 4",
    )


def run(arguments: argparse.Namespace) -> None:
    from fedcomp_simulations.benchmarks.speed.checks import MismatchError

    if any(count < 10_000 for name, count in vars(arguments).items() if name.endswith("_values")):
        raise UsageError("a benchmark needs at least 10,000 values")
    try:
        for part in arguments.only or _PARTS:
            for line in _report(part, arguments):
                print(line, flush=True)
    except MismatchError as error:
        raise UsageError(error) from error


def _report(part: str, arguments: argparse.Namespace) -> Iterator[str]:
    from fedcomp_simulations.benchmarks.speed import on_cpu, on_server, whole_round

    if part == "round":
        with parallel.one_thread():
            yield from whole_round.report(arguments.round_values, clients=8)
    elif part == "cpu":
        yield from on_cpu.report(arguments.cpu_values)
    elif part == "server":
        yield from on_server.report(arguments.server_values)
    elif not all(map(importlib.util.find_spec, ["torch", "triton"])):
        yield f"Skipping '{part}': it needs the 'triton' extra"
    elif not importlib.import_module("torch").cuda.is_available():
        yield f"Skipping '{part}': torch finds no GPU"
    elif part == "client":
        yield from whole_round.report(arguments.layers * _VALUES_IN_A_LAYER, 4, "cuda")
    else:
        from fedcomp_simulations.benchmarks.speed import on_gpu

        yield from on_gpu.kernels_report(arguments.gpu_values)
