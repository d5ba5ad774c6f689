"""A small real federation whose clients and messages tests can script and watch."""

from collections import defaultdict

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from fedcomp.testing import Federation
from helpers import drift

FIRST = 101  # The id of node 0.


class Lab:
    """``train(model, client, call)`` gives a reply. ``seen`` has what each app received."""

    def __init__(self, train=drift, nodes=3, *, mods=(fedcomp.compression_mod,), raise_errors=True):
        self.seen = defaultdict(list)
        self.replied = defaultdict(list)
        self.evaluated = defaultdict(list)
        self.app = ClientApp(mods=list(mods))

        @self.app.train()
        def _(message, context):
            client = context.node_config["partition-id"]
            model = {name: array.numpy() for name, array in message.content["arrays"].items()}
            self.seen[client].append({name: x.copy() for name, x in model.items()})
            trained = train(model, client, len(self.seen[client]))
            self.replied[client].append({name: np.asarray(x) for name, x in trained.items()})
            content = {"arrays": to_record(self.replied[client][-1]), "metrics": one_example()}
            return Message(RecordDict(content), reply_to=message)

        @self.app.evaluate()
        def _(message, context):
            self.evaluated[context.node_config["partition-id"]].append(
                to_arrays(message.content["arrays"])
            )
            return Message(RecordDict({"metrics": one_example()}), reply_to=message)

        self.federation = Federation(self.app, nodes, raise_errors=raise_errors)

    def run(self, model, rounds, inner=None, *, plain=False, **options):
        """Run a strategy, and return its last model. ``models`` has the one after each round."""
        self.strategy = inner or FedAvg(fraction_evaluate=0)
        if not plain:
            self.strategy = fedcomp.CompressedStrategy(self.strategy, **options)
        self.models = []
        self.strategy.start(
            self.federation,
            to_record(model),
            rounds,
            evaluate_fn=lambda _, record: self.models.append(to_arrays(record)),
        )
        return self.models[-1]

    def grid(self, **options):
        return fedcomp.CompressedGrid(self.federation, **{"aggregation": "mean"} | options)


def one_example():
    return MetricRecord({"num-examples": 1})


def messages(model, clients, kind="train"):
    content = RecordDict({"arrays": model if isinstance(model, ArrayRecord) else to_record(model)})
    return [Message(content, FIRST + client, kind) for client in clients]


def exchange(grid, model, clients, kind="train", timeout=60):
    """Send a model, and return each client's reply as arrays, or its Error."""
    replies = grid.send_and_receive(messages(model, clients, kind), timeout=timeout)
    return {
        reply.metadata.src_node_id - FIRST: reply.error
        if reply.has_error()
        else to_arrays(reply.content.get("arrays", ArrayRecord()))
        for reply in replies
    }


def last_publication(grid):
    *_, model = grid._run.session._matchers["arrays"]._uses
    return model._publisher.last
