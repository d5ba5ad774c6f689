"""Check outputs, then time a whole round beside a plain one, and kernels beside other libraries."""

import argparse
import importlib
import importlib.util
from collections.abc import Iterator

from fedcomp_kernels import parallel

from .errors import UsageError, positive

_PARTS = "model", "adapters", "shared", "start", "round", "client", "cpu", "server", "gpu"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--only",
        choices=_PARTS,
        action="append",
        help="run this part: a round of a small language model, or of its adapters; that model's "
        "clients sharing a GPU; their clients as new processes; a round of a synthetic model on "
        "one core, or with a GPU client; the CPU's kernels; the server's memory; the GPU's "
        "kernels. May be repeated",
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
    from fedcomp_simulations.benchmarks.speed import (
        new_process,
        on_cpu,
        on_server,
        shapes,
        whole_round,
    )

    device = "cpu" if why_no_gpu() else "cuda"
    if part == "model":
        yield from whole_round.report("SmolLM2-135M", shapes.language_model(), 4, device)
    elif part == "adapters":
        with parallel.one_thread():
            yield from whole_round.report("LoRA adapters", shapes.adapters(), 2)
        if not why_no_gpu():
            yield from whole_round.report("LoRA adapters", shapes.adapters(), 2, "cuda")
    elif part == "start":
        yield from new_process.report("SmolLM2-135M", shapes.language_model(), device)
        yield from new_process.report("LoRA adapters", shapes.adapters(), device)
    elif part == "round":
        with parallel.one_thread():
            yield from whole_round.report("Llama's layers", shapes.llama(arguments.round_values), 8)
    elif part == "cpu":
        yield from on_cpu.report(arguments.cpu_values)
    elif part == "server":
        yield from on_server.report(arguments.server_values)
    elif reason := why_no_gpu():
        yield f"Skipping '{part}': {reason}"
    elif part == "shared":
        from fedcomp_simulations.benchmarks.speed import shared_gpu

        yield from shared_gpu.report("SmolLM2-135M", shapes.language_model())
    elif part == "client":
        layers = shapes.llama(arguments.layers * shapes.VALUES_IN_A_WIDE_LAYER)
        yield from whole_round.report("Llama's layers", layers, 4, "cuda")
    else:
        from fedcomp_simulations.benchmarks.speed import on_gpu

        yield from on_gpu.kernels_report(arguments.gpu_values)


def why_no_gpu() -> str | None:
    if not all(map(importlib.util.find_spec, ["torch", "triton"])):
        return "it needs the 'triton' extra"
    return None if importlib.import_module("torch").cuda.is_available() else "torch finds no GPU"
