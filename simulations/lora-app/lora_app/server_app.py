"""An ordinary ServerApp, with its strategy wrapped. It tests the model on held-out text."""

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
    model = task.model(name, int(config["rank"]))

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        if server_round % 5 and server_round != rounds:
            return None
        set_peft_model_state_dict(model, arrays.to_torch_state_dict())
        return MetricRecord({"loss": task.loss(model, task.windows(name)[1])})

    inner = BudgetedFedAvg(
        int(config["clients-per-round"]),
        rounds,
        float(config["learning-rate"]),
        float(config["budget-megabytes"]),
    )
    strategy = CompressedStrategy(inner, preset=str(config["preset"]))
    adapters = ArrayRecord(get_peft_model_state_dict(model))
    strategy.start(grid, adapters, rounds, evaluate_fn=evaluate)
    if config["report-file"]:
        write_report(strategy, str(config["report-file"]))
