"""Trains a workload under Flower's SecAgg+ or differential privacy, as it comes or compressed."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import Client, NumPyClient
from flwr.client.mod import fixedclipping_mod, secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
)
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

from fedcomp import CompressedSecAgg, CompressedStrategy, compression_mod, secure_mod
from fedcomp.testing import Federation
from fedcomp_simulations.workloads.workload import Model, Workload

from .experiment import Examiner, Outcome

# Over 10 clients, this is the noise that a multiplier of 1 gives over 200.
_NOISE_MULTIPLIER, _CLIPPING_NORM = 0.05, 0.5


def run(workload: Workload, privacy: str, options: Mapping[str, Any] | None) -> Outcome:
    """Train with these options to fedcomp's wrapper, or with None, without fedcomp.

    ``privacy`` is one of ``methods.PRIVACY``. Its noise follows from the workload's seed. Under
    clipping all clients count alike, as Flower's noise assumes.

    Bytes are whole serialised messages either way, so keys, shares and Flower's framing count.
    """
    schedule, examiner, start = workload.schedule, Examiner(workload), workload.initial_model()

    is_secure, clips = "secagg" in privacy, "clip" in privacy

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
            return list(trained.values()), 1 if clips else len(workload.shards[self._client]), {}

    def client_fn(context: Context) -> Client:
        return Trainer(int(context.node_config["partition-id"])).to_client()

    mods: list[Any] = [] if options is None else [compression_mod]
    mods += [secaggplus_mod if options is None else secure_mod] * is_secure
    mods += [fixedclipping_mod] * (clips and privacy != "serverclip")
    grid, outcome = Federation(ClientApp(client_fn, mods), schedule.clients), examiner.outcome

    def test(server_round: int, parameters: NDArrays, _: object) -> None:
        examiner.test(server_round, lambda: named(parameters))
        if server_round:
            outcome.bytes_up.append(grid.bytes_up - sum(outcome.bytes_up))
            outcome.bytes_down.append(grid.bytes_down - sum(outcome.bytes_down))

    def seed_the_noise(_: object) -> dict[str, Any]:
        """Flower draws it from NumPy's global generator, just after it has called this."""
        np.random.seed([workload.seed, len(outcome.bytes_up)])  # noqa: NPY002
        return {}

    strategy: Any = FedAvg(
        fraction_fit=schedule.per_round / schedule.clients,
        min_fit_clients=schedule.per_round,
        min_available_clients=schedule.clients,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(list(start.values())),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        fit_metrics_aggregation_fn=seed_the_noise,
        evaluate_fn=test,
    )
    if clips:
        on_server = privacy == "serverclip"
        wrapper: Any = (
            DifferentialPrivacyServerSideFixedClipping
            if on_server
            else DifferentialPrivacyClientSideFixedClipping
        )
        strategy = wrapper(strategy, _NOISE_MULTIPLIER, _CLIPPING_NORM, schedule.per_round)
    secagg = SecAggPlusWorkflow(1.0, 0.6, max_weight=1 if clips else max(map(len, workload.shards)))
    workflow: Any = DefaultWorkflow(secagg if is_secure else None)
    if options is not None and is_secure:
        workflow = CompressedSecAgg(workflow, **options)
    elif options is not None:
        strategy = CompressedStrategy(strategy, **options)
    random.seed(workload.seed)
    context = Context(1, 0, {}, RecordDict(), {})
    workflow(grid, LegacyContext(context, ServerConfig(schedule.rounds), strategy))
    return outcome
