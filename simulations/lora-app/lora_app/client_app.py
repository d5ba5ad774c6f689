"""An ordinary ClientApp, plus one mod. Only the adapters travel."""

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict

from fedcomp import compression_mod, from_state_dict, to_state_dict
from lora_app import task

app = ClientApp(mods=[compression_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    config, node = context.run_config, context.node_config
    model = task.model(str(config["model"]), int(config["rank"]))
    adapters = to_state_dict(message.content.array_records["arrays"], task.DEVICE)
    set_peft_model_state_dict(model, adapters)

    shards = task.windows(str(config["model"]))[0].tensor_split(int(node["num-partitions"]))
    rows, rate = shards[int(node["partition-id"])], message.content.config_records["config"]["rate"]
    assert isinstance(rate, float)
    task.train(model, rows, int(config["local-steps"]), rate)

    arrays = from_state_dict(get_peft_model_state_dict(model))
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(rows)})})
    return Message(content, reply_to=message)
