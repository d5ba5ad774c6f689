"""An ordinary ServerApp, with its strategy wrapped."""

import json
from pathlib import Path

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits_app import task
from fedcomp import CompressedStrategy, write_report

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    strategy = CompressedStrategy(
        FedAvg(),
        preset=str(config["preset"]),
        uplink=str(config["uplink"]),
        downlink=str(config["downlink"]),
    )
    rounds = int(config["num-server-rounds"])
    result = strategy.start(grid, ArrayRecord(task.network().state_dict()), num_rounds=rounds)

    if config["report-file"]:
        write_report(strategy, str(config["report-file"]))
    if config["result-file"]:
        summary = {
            "accuracy": result.evaluate_metrics_clientapp[rounds]["accuracy"],
            "bytes_up": strategy.traffic.bytes_up,
            "bytes_down": strategy.traffic.bytes_down,
            "float32_up": strategy.traffic.float32_up,
            "ratio": strategy.traffic.ratio,
        }
        Path(str(config["result-file"])).write_text(json.dumps(summary, indent=2))
