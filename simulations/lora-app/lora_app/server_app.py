"""An ordinary ServerApp, with its strategy wrapped. It tests the model on held-out text.

Given a ``run-dir``, it saves its adapters there after each round, and a later run resumes.
"""

import json
import logging
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from fedcomp import CompressedStrategy, write_report
from lora_app import task
from lora_app.strategy import BudgetedFedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    name, rounds = str(config["model"]), int(config["num-server-rounds"])
    folder = Path(str(config["run-dir"])) if config["run-dir"] else None
    model = task.model(name, int(config["rank"]))
    done, adapters = 0, get_peft_model_state_dict(model)
    if folder and (folder / "adapters.pt").exists():
        done, adapters = torch.load(folder / "adapters.pt")

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        number, state = done + server_round, arrays.to_torch_state_dict()
        if folder:  # A run that is killed as it saves must leave the last checkpoint whole.
            folder.mkdir(parents=True, exist_ok=True)
            torch.save((number, state), folder / "adapters.part")
            (folder / "adapters.part").replace(folder / "adapters.pt")
        if number % 5 and number != rounds:
            return None
        set_peft_model_state_dict(model, state)
        return MetricRecord({"loss": task.loss(model, task.windows(name)[1])})

    def log_round(number: int, figures: dict[str, float]) -> None:
        """``wandb.log(figures, step=number)`` would go here."""
        logging.getLogger("flwr").info("round %d: %s", number, json.dumps(figures))
        if config["report-file"]:
            write_report(strategy, str(config["report-file"]))

    inner = BudgetedFedAvg(
        int(config["clients-per-round"]),
        range(done, rounds),
        float(config["learning-rate"]),
        float(config["budget-megabytes"]),
    )
    strategy = CompressedStrategy(
        inner,
        preset=str(config["preset"]),
        state_dir=folder and folder / "fedcomp",
        on_round=log_round,
    )
    strategy.start(grid, ArrayRecord(adapters), max(rounds - done, 0), evaluate_fn=evaluate)
