"""The lab's federation, with NumPyClients and Flower's legacy server."""

import math
import random
from collections import defaultdict

from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import ServerApp

import fedcomp
from fedcomp.testing import Federation
from helpers import drift, small_model


def as_parameters(model):
    return ndarrays_to_parameters(list(model.values()))


def numbered(arrays):
    return {str(i): x for i, x in enumerate(arrays)}


def serve(grid, strategy, rounds, *, workflow=False, timeout=None):
    context, config = Context(1, 0, {}, RecordDict(), {}), ServerConfig(rounds, timeout)
    if workflow:
        DefaultWorkflow()(grid, LegacyContext(context, config, strategy))
    else:
        ServerApp(server_fn=lambda _: ServerAppComponents(strategy=strategy, config=config))(
            grid, context
        )


class LegacyLab:
    """As ``Lab``. ``failures`` has what the strategy was told in each round."""

    def __init__(self, train=drift, nodes=3, *, mods=(fedcomp.compression_mod,), raise_errors=True):
        self.seen, self.evaluated = defaultdict(list), defaultdict(list)
        lab = self

        class Trainer(NumPyClient):
            def __init__(self, client):
                self.client = client

            def get_parameters(self, config):
                return list(small_model().values())

            def fit(self, parameters, config):
                lab.seen[self.client].append(numbered(x.copy() for x in parameters))
                model = train(numbered(parameters), self.client, len(lab.seen[self.client]))
                trained = list(model.values())
                if norm := config.get("dpfedavg_clip_norm"):
                    update = [new - old for new, old in zip(trained, parameters, strict=True)]
                    share = min(1, norm / math.sqrt(sum(float((x * x).sum()) for x in update)))
                    trained = [old + share * x for old, x in zip(parameters, update, strict=True)]
                return trained, 1 + self.client, {"dpfedavg_norm_bit": True}

            def evaluate(self, parameters, config):
                lab.evaluated[self.client].append(numbered(parameters))
                return 0.0, 1, {}

        def client_fn(context):
            return Trainer(context.node_config["partition-id"]).to_client()

        app = ClientApp(client_fn, mods=list(mods))
        self.federation = Federation(app, nodes, raise_errors=raise_errors)

    def run(self, inner, rounds, options, *, grid=None, **how):
        """Return the last model. Results are aggregated in the order of their nodes."""
        aggregate, self.models, self.failures = inner.aggregate_fit, [], []

        def in_order(server_round, results, failures):
            results = sorted(results, key=lambda result: result[0].node_id)
            parameters, metrics = aggregate(server_round, results, failures)
            self.models.append(numbered(parameters_to_ndarrays(parameters)))
            self.failures.append(failures)
            return parameters, metrics

        inner.aggregate_fit = in_order
        self.strategy = inner if options is None else fedcomp.CompressedStrategy(inner, **options)
        random.seed(0)
        serve(grid or self.federation, self.strategy, rounds, **how)
        return self.models[-1]
