"""Times fedcomp's part in a client's message. As a script, it is a deployed client's process.

python -P one_message.py FILE DEVICE

The file has a message and its context, and gets the answer. fedcomp is imported late, to be timed.
"""

import importlib
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Message, MetricRecord, RecordDict

_UPDATE = 1.7e-3


def answer(message: Message, context: Context, device: str) -> tuple[Message, float]:
    """Return the reply, and the seconds that it took but for training."""
    start = time.perf_counter()
    import fedcomp

    def train(message: Message, context: Context) -> Message:
        nonlocal start
        sent = message.content.array_records["arrays"]
        model: dict[str, Any]
        if device == "cpu":
            model = {name: array.numpy() for name, array in sent.items()}
        else:
            model = fedcomp.to_state_dict(sent, device)
        start += _seconds_to_train(model, device)
        arrays, metrics = fedcomp.from_state_dict(model), MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    reply = fedcomp.compression_mod(message, context, train)
    return reply, time.perf_counter() - start


def _seconds_to_train(model: dict[str, Any], device: str) -> float:
    start, rng = time.perf_counter(), np.random.default_rng()
    for x in model.values():
        if device == "cpu":
            x += _UPDATE * rng.standard_normal(x.shape, np.float32)
        else:
            x += _UPDATE * x.new_empty(x.shape).normal_()
    if device != "cpu":
        importlib.import_module("torch").cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    path, device = Path(sys.argv[1]), sys.argv[2]
    if device != "cpu":  # The app would start CUDA without fedcomp too.
        importlib.import_module("torch").ones(1, device=device).item()
    message, context = pickle.loads(path.read_bytes())  # The parent's own private file.
    ready = time.time()
    path.write_bytes(pickle.dumps((*answer(message, context, device), context.state, ready)))
