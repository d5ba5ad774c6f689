"""The server's peak memory under FedAvg, with two clients that train a bfloat16 model.

python -m fedcomp_simulations.benchmarks.speed.large_model VALUES [DEVICE]
"""

import logging
import sys
import time
import tracemalloc
from collections.abc import Iterable

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp.testing import Federation

from . import checks

_SHAPE, _ROUNDS, _CLIENTS, _STEP = (2048, 4096), 3, 2, 2**-9


class _Watched(Federation):
    """Leaves what clients allocate while they work out of the peak."""

    peak = 0

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self.note_peak()
        ids = super().push_messages(messages)
        tracemalloc.reset_peak()
        return ids

    def note_peak(self) -> None:
        self.peak = max(self.peak, tracemalloc.get_traced_memory()[1])


def main(values: float, device: str = "cpu") -> None:
    def drawn(scale: float) -> torch.Tensor:
        return scale * torch.randn(_SHAPE, dtype=torch.bfloat16, device=device)

    model = {str(i): drawn(0.05) for i in range(round(values / _SHAPE[0] / _SHAPE[1]))}
    size, drift, first = len(model) * model["0"].numel(), drawn(_STEP), model["0"].clone()
    app = ClientApp(mods=[fedcomp.compression_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        received = fedcomp.to_state_dict(message.content.array_records["arrays"], device)
        for name, x in model.items():
            x.copy_(received.pop(name)).add_(drift + drawn(_STEP))
        arrays, metrics = fedcomp.from_state_dict(model), MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    logging.disable(logging.WARNING)
    grid, started = _Watched(app, _CLIENTS), time.perf_counter()
    strategy = fedcomp.CompressedStrategy(FedAvg(fraction_evaluate=0))
    tracemalloc.start()

    def show(server_round: int, arrays: object) -> None:
        grid.note_peak()
        seconds, models = time.perf_counter() - started, grid.peak / 4 / size
        line = f"{size:,} values, round {server_round}: {seconds:.0f} s"
        print(f"{line}, {models:.2f} float32 models", flush=True)

    result = strategy.start(grid, fedcomp.from_state_dict(model), _ROUNDS, evaluate_fn=show)
    move = torch.tensor(result.arrays["0"].numpy(), device=device) - first
    found = float((move * drift).sum() / drift.float().square().sum()) / _ROUNDS
    checks.require(abs(found - 1) < 0.05, "the large model")
    print(f"{strategy.traffic.ratio:.1f}x against float32")


if __name__ == "__main__":
    main(float(sys.argv[1]), *sys.argv[2:])
