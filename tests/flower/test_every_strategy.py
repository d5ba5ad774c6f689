"""Each built-in strategy of both APIs, against its own run without fedcomp."""

import json
import random

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import Client
from flwr.client import mod as legacy_mods
from flwr.clientapp import ClientApp
from flwr.clientapp import mod as mods
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from fedcomp.testing import Federation
from helpers import assert_same_model, drift, normal, relative_error
from legacy_lab import LegacyLab, as_parameters, serve

NODES, ROUNDS = 7, 3
START = {"0": normal(60, 80, scale=0.1), "1": normal(60, scale=0.1, seed=1)}
ABSTRACT = {"Result", "Strategy"}
OPAQUE = {"FedAvgAndroid", "FedXgbBagging", "FedXgbCyclic"}
# FedXgbNnAvg expects a list where Flower sends Parameters, so it fails without fedcomp too.
BROKEN = {"FedXgbNnAvg"}
ARGUMENTS = {
    "Bulyan": {"num_malicious_nodes": 1},
    "FedAdagrad": {"eta": 0.005},
    "FedAdam": {"eta": 0.005},
    "FedAvgM": {"server_momentum": 0.5},
    "FedProx": {"proximal_mu": 0.1},
    "MultiKrum": {"num_nodes_to_select": 3},
    "QFedAvg": {"client_learning_rate": 0.1},
}
LEGACY_ARGUMENTS = ARGUMENTS | {
    "Bulyan": {"num_malicious_clients": 1, "to_keep": 0},
    "FedAdagrad": {"eta": 0.005, "tau": 1e-3},
    "FedAdam": {"eta": 0.005, "tau": 1e-3},
    "QFedAvg": {"evaluate_fn": lambda *_: (1.0, {})},
}


def build(api, name):
    """Privacy wrappers add no noise here, so that their runs can be compared."""
    if name.startswith("DPFedAvg"):
        options = {"clip_norm": 0.1} if name.endswith("Fixed") else {}
        return getattr(api, name)(build(api, "FedAvg"), NODES, noise_multiplier=0, **options)
    if name.startswith("Differential"):
        options = {"clipping_norm": 0.1} if "Fixed" in name else {"clipped_count_stddev": 1e-9}
        inner = build(api, "FedAvg")
        return getattr(api, name)(inner, 0, num_sampled_clients=NODES, **options)
    if api is flower:
        return getattr(api, name)(**ARGUMENTS.get(name, {}))
    return getattr(api, name)(
        initial_parameters=as_parameters(START), **LEGACY_ARGUMENTS.get(name, {})
    )


def clipping_mods(module, name):
    if "ClientSide" not in name:
        return []
    return [module.fixedclipping_mod if "Fixed" in name else module.adaptiveclipping_mod]


def trained(model, client, call):
    """Clients differ in how far they go, so that the strategies that choose have a clear choice."""
    moved = drift(model, client, call)
    return {name: x + (moved[name] - x) * (1 + client**2 / 13) for name, x in model.items()}


def evaluate(message, context):
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 1})}), reply_to=message)


def run_current(name, options):
    app = ClientApp(mods=[fedcomp.compression_mod])

    @app.train(mods=clipping_mods(mods, name))
    def train(message, context):
        ids = context.node_config["partition-id"], message.content["config"]["server-round"]
        arrays = to_record(trained(to_arrays(message.content["arrays"]), *ids))
        metrics = MetricRecord({"num-examples": 1 + ids[0], "train_loss": 1.0})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    app.evaluate()(evaluate)
    strategy = build(flower, name)
    strategy = strategy if options is None else fedcomp.CompressedStrategy(strategy, **options)
    random.seed(0)
    final = strategy.start(Federation(app, NODES), to_record(START), ROUNDS).arrays
    return to_arrays(final), strategy


def run_legacy(name, options):
    lab = LegacyLab(
        trained, NODES, mods=[fedcomp.compression_mod, *clipping_mods(legacy_mods, name)]
    )
    return lab.run(build(legacy, name), ROUNDS, options), lab.strategy


@pytest.mark.parametrize(
    ("run", "name"),
    [
        *((run_current, name) for name in sorted({*flower.__all__} - ABSTRACT - OPAQUE)),
        *((run_legacy, name) for name in sorted({*legacy.__all__} - ABSTRACT - OPAQUE - BROKEN)),
    ],
)
def test_lossless_gives_the_same_model_and_the_default_a_close_one(run, name):
    plain, _ = run(name, None)
    exact, _ = run(name, {"preset": "lossless"})
    if "Adaptive" in name:  # These draw noise for the count of clipped updates.
        assert relative_error(exact["0"], plain["0"]) < 1e-9
    else:
        assert_same_model(exact, plain)
    close, strategy = run(name, {})
    # Rounding adds noise, but the model must go as far, in the same direction.
    ours, theirs = close["0"] - START["0"], plain["0"] - START["0"]
    assert np.vdot(ours, theirs) / np.vdot(theirs, theirs) == pytest.approx(1, abs=0.1)
    assert relative_error(close["0"], plain["0"]) < 0.01
    assert strategy.traffic.ratio > 1.9  # Clipping clients upload exactly, some as float64.


def booster(tree):
    model = {
        "gbtree_model_param": {"num_trees": "1", "num_parallel_tree": "1"},
        "iteration_indptr": [0, 1],
        "trees": [{"id": 0, "leaf": "x" * tree}],
        "tree_info": [0],
    }
    return json.dumps({"learner": {"gradient_booster": {"model": model}}}).encode()


@pytest.mark.parametrize("name", ["FedXgbBagging", "FedXgbCyclic"])
def test_xgboost_bytes_of_changing_length_pass_exactly(name):
    def run(wrap):
        app, seen = ClientApp(mods=[fedcomp.compression_mod]), []

        @app.train()
        def train(message, context):
            seen.append(message.content["arrays"]["0"].numpy().tobytes())
            arrays = ArrayRecord([np.frombuffer(booster(len(seen) // 2), np.uint8)])
            content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
            return Message(RecordDict(content), reply_to=message)

        app.evaluate()(evaluate)
        random.seed(0)
        strategy = wrap(getattr(flower, name)(fraction_evaluate=0))
        result = strategy.start(Federation(app, 2), ArrayRecord([np.zeros(0, np.uint8)]), 4)
        return [*seen, result.arrays["0"].numpy().tobytes()]

    plain = run(lambda strategy: strategy)
    assert run(fedcomp.CompressedStrategy) == plain
    assert len(set(plain)) > 2


@pytest.mark.parametrize("name", sorted(OPAQUE))
def test_legacy_bytes_without_a_header_pass_exactly(name):
    is_android, seen = name == "FedAvgAndroid", []
    first = Parameters([normal(9).tobytes()], "numpy.nda") if is_android else Parameters([], "")

    class Opaque(Client):
        def fit(self, ins):
            seen.append(ins.parameters.tensors)
            data = normal(9, seed=1).tobytes() if is_android else booster(3)
            return FitRes(Status(Code.OK, ""), Parameters([data], first.tensor_type), 1, {})

        def evaluate(self, ins):
            return EvaluateRes(Status(Code.OK, ""), 0.0, 1, {})

    for wrap in (lambda strategy: strategy), fedcomp.CompressedStrategy:
        app = ClientApp(lambda context: Opaque(), mods=[fedcomp.compression_mod])
        serve(Federation(app, 2), wrap(getattr(legacy, name)(initial_parameters=first)), 3)
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert seen[0] != seen[-1]
