"""Runs FedAvg, and writes a line of JSON after each round."""

import json
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from fedcomp import CompressedStrategy

_LAYER = 1000, 250

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config, rng = context.run_config, np.random.default_rng(0)
    layers = max(1, round(float(config["megabytes"])))
    model = ArrayRecord([0.05 * rng.standard_normal(_LAYER, np.float32) for _ in range(layers)])
    remembered: list[object] = []

    def note_replies(replies: list[RecordDict], weighted_by: str) -> MetricRecord:
        remembered.extend(reply.metric_records["metrics"]["remembered"] for reply in replies)
        return MetricRecord()

    def write_line(server_round: int, arrays: ArrayRecord) -> None:
        line: dict[str, object] = {"remembered": list(remembered)}
        remembered.clear()
        if isinstance(strategy, CompressedStrategy) and server_round:
            line |= vars(strategy.traffic.rounds[-1])
        if config["result-file"]:
            with Path(str(config["result-file"])).open("a") as file:
                print(json.dumps(line), file=file)

    fedavg = FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=note_replies)
    preset = str(config["preset"])
    strategy = fedavg if preset == "plain" else CompressedStrategy(fedavg, preset=preset)
    strategy.start(grid, model, int(config["rounds"]), evaluate_fn=write_line)
