"""An ordinary SecAgg+ ServerApp, with its workflow wrapped."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import (
    DifferentialPrivacyClientSideAdaptiveClipping,
    DifferentialPrivacyClientSideFixedClipping,
    FedAvg,
    Strategy,
)
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from fedcomp import CompressedSecAgg
from secagg_app import task

app = ServerApp()


def _private(strategy: Strategy, context: Context) -> Strategy:
    config, clients = context.run_config, int(context.run_config["num-clients"])
    noise, norm = float(config["noise-multiplier"]), float(config["clipping-norm"])
    if config["clipping"] == "fixed":
        return DifferentialPrivacyClientSideFixedClipping(strategy, noise, norm, clients)
    if config["clipping"] == "adaptive":
        return DifferentialPrivacyClientSideAdaptiveClipping(strategy, noise, clients, norm)
    raise ValueError(f'clipping is "", "fixed" or "adaptive", not {config["clipping"]!r}')


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, digits = context.run_config, task.digits(context)
    strategy: Strategy = FedAvg(
        min_fit_clients=digits.schedule.clients,
        min_available_clients=digits.schedule.clients,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(list(digits.initial_model().values())),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        fit_metrics_aggregation_fn=lambda replies: {"clients": len(replies)},
        evaluate_fn=lambda _, arrays, __: (
            0,
            {"accuracy": digits.quality(task.named(digits, arrays))},
        ),
    )
    secagg = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.6)
    if config["clipping"]:
        strategy = _private(strategy, context)
        secagg.max_weight = 1  # The noise is sized for clients that count alike.
    workflow = CompressedSecAgg(DefaultWorkflow(fit_workflow=secagg), preset=str(config["preset"]))
    legacy = LegacyContext(context, ServerConfig(digits.schedule.rounds), strategy)
    workflow(grid, legacy)

    if config["result-file"]:
        summary = {
            "accuracy": legacy.history.metrics_centralized["accuracy"][-1][1],
            "clients": [count for _, count in legacy.history.metrics_distributed_fit["clients"]],
            "bytes_up": workflow.traffic.bytes_up,
            "float32_up": workflow.traffic.float32_up,
            "ratio": workflow.traffic.ratio,
        }
        Path(str(config["result-file"])).write_text(json.dumps(summary, indent=2))
