"""Small Flower apps that are not plain networks. Each sends a list of arrays, without names."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp.testing import Federation

APPS = []


class App:
    """``loss`` is for the whole federation. It may be ``tolerance`` above the plain run's.

    That is a share of what the plain run took off the first loss, or if ``is_relative``, of the
    plain run's own loss.
    """

    clients, rounds, tolerance, is_relative = 4, 20, 0.01, False
    saving = None  # What it gets under the default preset, against Flower's own arrays.
    aggregation = None  # What it declares.
    combine = None  # In place of FedAvg: a function of the model and the replies.

    def __init_subclass__(cls):
        APPS.append(cls)

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.setup()

    def normal(self, *shape):
        return self.rng.standard_normal(shape)

    def weight(self, client):
        return 1


def run(app, **options):
    """Return the first loss, the server's last, that of what clients then got, and the saving."""
    client_app, received = ClientApp(mods=[fedcomp.compression_mod]), []

    @client_app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        arrays = app.train(
            message.content["arrays"].to_numpy_ndarrays(),
            client,
            message.content["config"]["server-round"],
        )
        metrics = MetricRecord({"num-examples": app.weight(client), "client": client})
        content = {"arrays": ArrayRecord([np.asarray(x) for x in arrays]), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)

    @client_app.evaluate()
    def evaluate(message, context):
        received.append(message.content["arrays"].to_numpy_ndarrays())
        return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)

    class Strategy(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.model = arrays.to_numpy_ndarrays()
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            replies = sorted(replies, key=lambda reply: reply.content["metrics"]["client"])
            assert len(replies) == app.clients
            if not app.combine:
                return super().aggregate_train(server_round, replies)
            found = [reply.content["arrays"].to_numpy_ndarrays() for reply in replies]
            return ArrayRecord([np.asarray(x) for x in app.combine(self.model, found)]), None

        def configure_evaluate(self, server_round, *arguments):
            is_last = server_round == app.rounds
            return super().configure_evaluate(server_round, *arguments) if is_last else []

    strategy, start = Strategy(), app.start()
    if options:
        options = {"seed": 0, "aggregation": app.aggregation} | options
        strategy = fedcomp.CompressedStrategy(strategy, **options)
    result = strategy.start(Federation(client_app, app.clients), ArrayRecord(start), app.rounds)
    losses = [app.loss(model) for model in (start, result.arrays.to_numpy_ndarrays(), received[0])]
    return *losses, strategy.traffic.saving if options else 1


def mean(replies):
    return [np.mean(arrays, axis=0) for arrays in zip(*replies, strict=True)]


def softmax(z):
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)
