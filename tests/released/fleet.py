"""A federation whose server and clients may run different releases, each in its own process.

Both processes run this file, so it uses nothing of fedcomp but the public API.
"""

import logging
import random
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, serde
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp.testing import Federation

NODES, ROUNDS = 3, 5
ROWS = np.logspace(-5, -1, 20, dtype=np.float32)[:, None]


def normal(shape, *seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def start():
    """A weight, a bias, a variance, a counter, a moment, and a weight with uneven rows."""
    plain = [0.1 * normal((90, 120), 0), 0.1 * normal(90, 1), np.exp(normal(90, 2)), np.array(0)]
    return [*plain, normal((20, 20), 3), ROWS * normal((20, 20), 4)]


def train(arrays, client, server_round):
    weight, bias, variance, count, _, uneven = arrays

    def step(x):
        return 0.002 * normal(x.shape, server_round) + 0.001 * normal(x.shape, server_round, client)

    plain = [weight + step(weight), bias + step(bias), variance * 0.9, np.array(int(count) + 1)]
    return [*plain, normal((20, 20), client, server_round, 1) / 100, uneven + ROWS * step(uneven)]


@dataclass
class Trace:
    """What one run gave. Payloads and received models are listed for each client."""

    models: list = field(default_factory=list)
    received: dict = field(default_factory=lambda: defaultdict(list))
    payloads: dict = field(default_factory=lambda: defaultdict(list))
    errors: list = field(default_factory=list)
    ratio: float = 1


def client_app(api, received):
    if api == "message":
        app = ClientApp(mods=[fedcomp.compression_mod])

        @app.train()
        def _(message, context):
            received.append(arrays := message.content["arrays"].to_numpy_ndarrays())
            ids = context.node_config["partition-id"], message.content["config"]["server-round"]
            metrics = MetricRecord({"num-examples": 1})
            content = {"arrays": ArrayRecord(train(arrays, *ids)), "metrics": metrics}
            return Message(RecordDict(content), reply_to=message)

        @app.evaluate()
        def _(message, context):
            return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)

        return app

    class Trainer(NumPyClient):
        def __init__(self, client):
            self.client = client

        def fit(self, parameters, config):
            received.append(parameters)
            return train(parameters, self.client, config["round"]), 1, {}

        def evaluate(self, parameters, config):
            return 0.0, 1, {}

    mods = [fedcomp.compression_mod, *[fedcomp.secure_mod] * (api == "secagg")]
    return ClientApp(lambda context: Trainer(context.node_config["partition-id"]).to_client(), mods)


def run_client(api, message, context):
    """Handle one serialised message. Return the reply, the context, and the models trained on."""
    message, context = serde.message_from_proto(message), serde.context_from_proto(context)
    reply = client_app(api, received := [])(message, context)
    return serde.message_to_proto(reply), serde.context_to_proto(context), received


def payloads_in(message):
    records = message.content.array_records.values() if message.has_content() else ()
    return [x.data for record in records for x in record.values() if x.stype.startswith("fedcomp")]


def run_server(api, options, remote_rounds, forgetful, peer, cap=None):
    """``remote_rounds[client]`` has the rounds in which that client runs the peer's release.

    Client 0 loses its state before each round in ``forgetful``. None for ``options`` runs plain.
    """
    trace, forgetful = Trace(), set(forgetful)

    def dispatch(message, context, _):
        client, server_round = context.node_config["partition-id"], len(trace.models)
        if client == 0 and server_round in forgetful:
            forgetful.remove(server_round)
            context.state.pop("fedcomp")
        request = api, serde.message_to_proto(message), serde.context_to_proto(context)
        is_remote = server_round in remote_rounds.get(client, ())
        reply, after, received = (
            peer.call("run_client", *request) if is_remote else run_client(*request)
        )
        reply, context.state = (
            serde.message_from_proto(reply),
            serde.context_from_proto(after).state,
        )
        trace.received[client] += received
        trace.payloads[client] += payloads_in(message) + payloads_in(reply)
        trace.errors += [reply.error.reason] if reply.has_error() else []
        return reply

    app = ClientApp(mods=[dispatch])
    app.train()(lambda message, context: None)
    app.evaluate()(lambda message, context: None)
    grid = Federation(app, NODES)
    if cap:
        next(iter(grid.contexts.values())).node_config["fedcomp-max-upload-bytes"] = cap
    random.seed(0)
    if api == "message":
        run = FedAvg() if options is None else fedcomp.CompressedStrategy(FedAvg(), **options)
        run.start(
            grid,
            ArrayRecord(start()),
            ROUNDS,
            evaluate_fn=lambda _, record: trace.models.append(record.to_numpy_ndarrays()),
        )
    else:
        strategy = legacy.FedAvg(
            initial_parameters=ndarrays_to_parameters(start()),
            inplace=False,  # In place, Flower truncates an integer counter to zero.
            on_fit_config_fn=lambda server_round: {"round": server_round},
            evaluate_fn=lambda _, arrays, config: trace.models.append(arrays),
        )
        if api == "secagg":
            stock = DefaultWorkflow(SecAggPlusWorkflow(1.0, 2, max_weight=1))
            run = workflow = fedcomp.CompressedSecAgg(stock, **options)
        else:
            workflow = DefaultWorkflow()
            run = strategy = fedcomp.CompressedStrategy(strategy, **options)
        context = Context(1, 0, {}, RecordDict(), {})
        workflow(grid, LegacyContext(context, ServerConfig(ROUNDS), strategy))
    trace.ratio = 1 if options is None else run.traffic.ratio
    return {**vars(trace), "received": dict(trace.received), "payloads": dict(trace.payloads)}


class Peer:
    """The other process. While a call is out, the calls that it makes back are answered."""

    def __init__(self, connection):
        self.connection = connection

    def call(self, name, *arguments):
        self.connection.send((name, arguments))
        return self.answer_calls()

    def answer_calls(self):
        while (request := self.connection.recv())[0] != "result":
            name, arguments = request
            result = (
                run_client(*arguments) if name == "run_client" else run_server(*arguments, self)
            )
            self.connection.send(("result", result))
        return request[1]


if __name__ == "__main__":
    logging.disable(logging.INFO)
    Federation(ClientApp(), 1)  # This lets the process build messages.
    (connection := Connection(int(sys.argv[1]))).send(fedcomp.__file__)
    Peer(connection).answer_calls()
