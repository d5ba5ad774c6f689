"""A client that is a new process for each message, as in a deployment, and one that lives on."""

import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcomp.testing import Federation

from . import checks, one_message
from .checks import row
from .shapes import Shapes
from .synthetic import SyntheticClient
from .whole_round import federate

# The rounds in this process come first, and fill the caches on disk.
_WARM_UP, _IN_THIS_PROCESS, _IN_NEW_ONES = 3, 1, 3


def report(title: str, shapes: Shapes, device: str) -> Iterator[str]:
    app, spent, starts = ClientApp(), list[float](), list[float]()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        if len(spent) < _WARM_UP + _IN_THIS_PROCESS:
            reply, seconds = one_message.answer(message, context, device)
        else:
            reply, seconds, start = _in_a_new_process(message, context, device)
            starts.append(start)
        if "metrics" in reply.content:  # Otherwise it has said what it holds.
            spent.append(seconds)
        return reply

    rounds = _WARM_UP + _IN_THIS_PROCESS + _IN_NEW_ONES
    federate(Federation(app, 1), SyntheticClient(shapes, "cpu").restart(), rounds, compressed=True)
    checks.require(len(starts) == _IN_NEW_ONES, "a new process, which lost its model")
    start, new = statistics.median(starts), statistics.median(spent[-_IN_NEW_ONES:])
    yield f"A client of {title} on {device}, in a new process for each message"
    yield row("Python, Flower and any CUDA start in", f"{start:.2f} s")
    yield row("fedcomp then takes, and over that start", f"{new:.2f} s", f"{new / start:.2f}x")
    yield row("in a process that lives on, it takes", f"{spent[_WARM_UP]:.2f} s")


def _in_a_new_process(
    message: Message, context: Context, device: str
) -> tuple[Message, float, float]:
    """Return the reply, fedcomp's seconds, and those before it began."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "message")).write_bytes(pickle.dumps((message, context)))
        began = time.time()
        subprocess.run([sys.executable, "-P", one_message.__file__, path, device], check=True)
        reply, seconds, context.state, ready = pickle.loads(path.read_bytes())
    return reply, seconds, ready - began
