"""Check outputs, then measure speed and memory beside other libraries."""

import argparse
import importlib
import importlib.util
from collections.abc import Iterator

from .errors import UsageError, positive

_PARTS = "cpu", "server", "gpu", "client"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=_PARTS, action="append", help="run this part; may be repeated")
    add("--cpu-values", type=positive, default=2**24, metavar="N", help="default: 2^24")
    add("--server-values", type=positive, default=25_000_000, metavar="N", help="default: 100 MB")
    add("--gpu-values", type=positive, default=2**28, metavar="N", help="default: 2^28")
    add("--layers", type=positive, default=22, metavar="N", help="of the GPU client's model")


def run(arguments: argparse.Namespace) -> None:
    from fedcomp_simulations.benchmarks.speed.checks import MismatchError

    if min(arguments.cpu_values, arguments.server_values, arguments.gpu_values) < 10_000:
        raise UsageError("a benchmark needs at least 10,000 values")
    try:
        for part in arguments.only or _PARTS:
            for line in _report(part, arguments):
                print(line, flush=True)
    except MismatchError as error:
        raise UsageError(error) from error


def _report(part: str, arguments: argparse.Namespace) -> Iterator[str]:
    if part == "cpu":
        from fedcomp_simulations.benchmarks.speed import on_cpu

        yield from on_cpu.report(arguments.cpu_values)
    elif part == "server":
        from fedcomp_simulations.benchmarks.speed import on_server

        yield from on_server.report(arguments.server_values)
    elif not all(map(importlib.util.find_spec, ["torch", "triton"])):
        yield f"Skipping '{part}': it needs the 'triton' extra"
    elif not importlib.import_module("torch").cuda.is_available():
        yield f"Skipping '{part}': torch finds no GPU"
    else:
        from fedcomp_simulations.benchmarks.speed import on_gpu

        if part == "gpu":
            yield from on_gpu.kernels_report(arguments.gpu_values)
        else:
            yield from on_gpu.model_report(arguments.layers)
            # Here the server runs in this process too, so the model is smaller.
            yield from on_gpu.mod_report(max(1, arguments.layers // 11))
