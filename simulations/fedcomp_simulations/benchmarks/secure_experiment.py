"""Trains a workload under Flower's SecAgg+, as it comes or compressed."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedcomp import CompressedSecAgg, compression_mod, secure_mod
from fedcomp.testing import Federation
from fedcomp_simulations.workloads.workload import Model, Workload

from .experiment import Examiner, Outcome


def run(workload: Workload, options: Mapping[str, Any] | None) -> Outcome:
    """Train with these options to CompressedSecAgg, or with None, without fedcomp.

    Bytes are whole serialised messages either way, so keys, shares and Flower's framing count.
    """
    schedule, examiner, start = workload.schedule, Examiner(workload), workload.initial_model()

    def named(arrays: NDArrays) -> Model:
        return {
            name: np.asarray(x, start[name].dtype) for name, x in zip(start, arrays, strict=True)
        }

    class Trainer(NumPyClient):
        def __init__(self, client: int) -> None:
            self._client = client

        def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, Any]:
            examiner.test_received(config["round"], model := named(parameters))
            trained = workload.train_client(model, self._client, config["round"])
            return list(trained.values()), len(workload.shards[self._client]), {}

    def client_fn(context: Context) -> Client:
        return Trainer(int(context.node_config["partition-id"])).to_client()

    mods: list[Any] = [secaggplus_mod] if options is None else [compression_mod, secure_mod]
    grid, outcome = Federation(ClientApp(client_fn, mods), schedule.clients), examiner.outcome

    def test(server_round: int, parameters: NDArrays, _: object) -> None:
        examiner.test(server_round, lambda: named(parameters))
        if server_round:
            outcome.bytes_up.append(grid.bytes_up - sum(outcome.bytes_up))
            outcome.bytes_down.append(grid.bytes_down - sum(outcome.bytes_down))

    strategy = FedAvg(
        fraction_fit=schedule.per_round / schedule.clients,
        min_fit_clients=schedule.per_round,
        min_available_clients=schedule.clients,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(list(start.values())),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        fit_metrics_aggregation_fn=lambda _: {},
        evaluate_fn=test,
    )
    stock = DefaultWorkflow(SecAggPlusWorkflow(1.0, 0.6, max_weight=max(map(len, workload.shards))))
    workflow = stock if options is None else CompressedSecAgg(stock, **options)
    random.seed(workload.seed)
    context = Context(1, 0, {}, RecordDict(), {})
    workflow(grid, LegacyContext(context, ServerConfig(schedule.rounds), strategy))
    return outcome
