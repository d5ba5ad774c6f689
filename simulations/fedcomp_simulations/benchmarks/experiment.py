"""Trains a workload with Flower in one process, plain or compressed."""

import logging
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg

from fedcomp import CompressedStrategy, compression_mod, compression_mod_with, write_report
from fedcomp._flower.records import to_record
from fedcomp.testing import Federation
from fedcomp_simulations.workloads.workload import Model, Workload

_POINTS = 20  # Earlier rounds are tested only often enough to draw a curve.


@dataclass
class Outcome:
    """A run's bytes by round, and the test quality of the model after some of the rounds.

    ``quality`` is for the server's model, and ``received`` for that model as clients got it.
    """

    measures_loss: bool
    bytes_up: list[int] = field(default_factory=list)
    bytes_down: list[int] = field(default_factory=list)
    quality: dict[int, float] = field(default_factory=dict)
    received: dict[int, float] = field(default_factory=dict)
    judged_rounds: int = 10

    @property
    def final_quality(self) -> float:
        return float(np.mean(list(self.quality.values())[-self.judged_rounds :]))

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes_up) + sum(self.bytes_down)

    def change(self, plain: "Outcome", *, received: bool = False) -> float:
        """Compare the last rounds with a plain run's, in points of accuracy or percent of loss."""
        found = self.received if received else self.quality
        rounds = list(found)[-self.judged_rounds :]
        ours, theirs = (np.mean([run[r] for r in rounds]) for run in (found, plain.quality))
        return float(100 * (ours / theirs - 1 if self.measures_loss else ours - theirs))


class Examiner:
    """Tests a run's models in the rounds that its outcome needs."""

    def __init__(self, workload: Workload) -> None:
        self._workload, judged = workload, workload.schedule.judged_rounds
        self.outcome = Outcome(workload.measures_loss, judged_rounds=judged)
        self._first_of_last = workload.schedule.rounds - judged
        self._pace = -(-workload.schedule.rounds // _POINTS)

    def test(self, server_round: int, model: Callable[[], Model]) -> None:
        if server_round >= self._first_of_last or server_round % self._pace == 0:
            self.outcome.quality[server_round] = self._workload.quality(model())

    def test_received(self, server_round: int, received: Model) -> None:
        if server_round > self._first_of_last and server_round - 1 not in self.outcome.received:
            self.outcome.received[server_round - 1] = self._workload.quality(received)


def run(
    workload: Workload,
    options: Mapping[str, Any] | None,
    after_round: Callable[[], object],
    report: Path | None = None,
) -> Outcome:
    """Train with these options to CompressedStrategy, or with None, without fedcomp.

    Both see the same clients and batches. The plain run's bytes are its arrays as float32.
    """
    schedule, examiner = workload.schedule, Examiner(workload)
    model, outcome = workload.initial_model(), examiner.outcome

    def test(server_round: int, arrays: ArrayRecord) -> None:
        examiner.test(server_round, lambda: _model(arrays))
        if server_round:
            after_round()

    sampling: dict[str, Any] = {
        "fraction_train": schedule.per_round / schedule.clients,
        "min_train_nodes": schedule.per_round,
        "min_available_nodes": schedule.clients,
        "fraction_evaluate": 0,
    }
    inner = FedAdam(eta=0.01, **sampling) if schedule.server_adam else FedAvg(**sampling)
    strategy = inner if options is None else CompressedStrategy(inner, **options)
    app = _client_app(workload, None if options is None else examiner.test_received)
    random.seed(workload.seed)  # Flower samples clients with the global generator.
    strategy.start(
        Federation(app, schedule.clients), to_record(model), schedule.rounds, evaluate_fn=test
    )
    if isinstance(strategy, CompressedStrategy):
        outcome.bytes_up = [tally.bytes_up for tally in strategy.traffic.rounds]
        outcome.bytes_down = [tally.bytes_down for tally in strategy.traffic.rounds]
        if report:
            name = "test loss" if workload.measures_loss else "test accuracy"
            write_report(
                strategy, report, metrics={r: {name: q} for r, q in outcome.quality.items()}
            )
    else:
        each_round = schedule.per_round * 4 * sum(array.size for array in model.values())
        outcome.bytes_up = outcome.bytes_down = [each_round] * schedule.rounds
    return outcome


def is_worth_showing(record: logging.LogRecord) -> bool:
    """A filter for Flower's log, which would bury a progress bar."""
    return record.levelno >= logging.WARNING and "fraction_evaluate" not in str(record.msg)


def _client_app(workload: Workload, on_unpacked: Callable[[int, Model], None] | None) -> ClientApp:
    mod: Any = compression_mod
    if workload.schedule.has_checkpoint:
        mod = compression_mod_with(checkpoint=lambda _: workload.initial_model())
    app = ClientApp(mods=[mod] if on_unpacked else [])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client = int(context.node_config["partition-id"])
        server_round = message.content.config_records["config"]["server-round"]
        assert isinstance(server_round, int)
        model = _model(message.content.array_records["arrays"])
        if on_unpacked:
            on_unpacked(server_round, model)
        trained = workload.train_client(model, client, server_round)
        metrics = MetricRecord({"num-examples": len(workload.shards[client])})
        return Message(
            RecordDict({"arrays": to_record(trained), "metrics": metrics}), reply_to=message
        )

    return app


def _model(record: ArrayRecord) -> Model:
    return {name: array.numpy() for name, array in record.items()}
