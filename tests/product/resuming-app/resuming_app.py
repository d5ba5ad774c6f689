"""Descends a bowl with noisy gradients, and resumes from the checkpoint in its folder."""

import json
import os
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import fedcomp

ROUNDS, SHAPE = 8, (1500, 1500)
client = ClientApp(mods=[fedcomp.compression_mod])
server = ServerApp()


def normal(*seed):
    return np.random.default_rng(seed).standard_normal(SHAPE, np.float32)


@client.train()
def train(message, context):
    config, node = message.content["config"], context.node_config["partition-id"]
    number = config["done"] + config["server-round"]
    if number == context.run_config["pause-in"] and not node:
        (sign := Path(context.run_config["folder"], "paused")).touch()
        while sign.exists():
            time.sleep(0.1)
    (w,) = message.content["arrays"].to_numpy_ndarrays()
    w -= 0.002 * (w - normal(1) + 3 * normal(2, number, node))
    content = {"arrays": ArrayRecord([w]), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid, context):
    folder, losses = Path(context.run_config["folder"]), []
    (folder / "pid").write_text(str(os.getpid()))
    done, model = 0, normal(0)
    if (checkpoint := folder / "model.npz").exists():
        done, model = np.load(checkpoint).values()

    def save(server_round, arrays):
        (w,) = arrays.to_numpy_ndarrays()
        np.savez(checkpoint, done + server_round, w)
        losses.append(float(np.mean((w - normal(1)) ** 2)))

    def log(number, figures):
        with (folder / "rounds.jsonl").open("a") as file:
            print(json.dumps({"round": number, "loss": losses[-1], **figures}), file=file)

    inner = FedAvg(fraction_evaluate=0)
    strategy = fedcomp.CompressedStrategy(inner, state_dir=folder / "state", on_round=log)
    config = ConfigRecord({"done": int(done)})
    strategy.start(grid, ArrayRecord([model]), ROUNDS - done, train_config=config, evaluate_fn=save)
    (folder / "done").touch()
