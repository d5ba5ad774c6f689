"""Compile the kernels ahead of time, as in a Dockerfile, so that no run has to."""

import argparse
import itertools
import os
import subprocess
import sys

from fedcomp._tuning import PRESETS

from .bench import why_no_gpu
from .errors import UsageError

# A matrix that is sketched on the device, and one that is fetched with the other small ones.
_SHAPES = (1024, 1024), (64, 64)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "They are kept under $NUMBA_CACHE_DIR, $XDG_CACHE_HOME or ~/.cache."


def run(arguments: argparse.Namespace) -> None:
    """An image is often built on another processor than it runs on, so this compiles twice."""
    from fedcomp_kernels import cache

    cache.folder().mkdir(parents=True, exist_ok=True)
    if not os.access(cache.folder(), os.W_OK):
        raise UsageError(f"cannot write to {cache.folder()}: set NUMBA_CACHE_DIR to a folder")
    name, features = cache.PORTABLE
    portable = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    targets = [{}, portable] if cache.runs_portable_code() else [{}]
    command = [sys.executable, "-m", "fedcomp_kernels.warming"]
    jobs = [subprocess.Popen(command, env=os.environ | target) for target in targets]
    if any([job.wait() for job in jobs]):  # noqa: C419 (it must wait for all)
        raise UsageError("the kernels could not be compiled")
    print(f"The CPU's kernels are in {cache.folder()}")
    if not why_no_gpu():
        warm_device("cuda")
        print("The GPU's kernels are in Triton's cache: $TRITON_CACHE_DIR, or ~/.triton")


def warm_device(device: str, shapes: tuple[tuple[int, int], ...] = _SHAPES) -> None:
    """Answer a download of each float type from tensors on the device."""
    import torch
    from flwr.app import ArrayRecord, Context, Message, RecordDict
    from flwr.clientapp import ClientApp

    import fedcomp

    app = ClientApp(mods=[fedcomp.compression_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        sent = fedcomp.to_state_dict(message.content.array_records["arrays"], device)
        trained = {name: (x + torch.randn_like(x) / 10).to(dtype) for name, x in sent.items()}
        return Message(RecordDict({"arrays": fedcomp.from_state_dict(trained)}), reply_to=message)

    model = ArrayRecord({str(shape): torch.randn(shape) for shape in shapes})
    for preset, dtype in itertools.product(PRESETS, (torch.float32, torch.bfloat16, torch.float16)):  # noqa: B007
        grid = fedcomp.CompressedGrid(
            fedcomp.testing.Federation(app, 1), preset=preset, aggregation="mean"
        )
        (node,) = grid.get_node_ids()
        grid.send_and_receive([Message(RecordDict({"arrays": model}), node, "train")])
