"""One small real app of each kind. Run this file to print what each saves.

Each takes CompressedGrid's options, or None for the plain run. Bytes are whole Flower messages.
"""

import functools
import json
import logging
import random
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.serverapp import strategy as flower
from sklearn.datasets import load_digits
from sklearn.tree import DecisionTreeRegressor

import fedcomp
from fedcomp.testing import Federation

PIXELS, LABELS = load_digits(return_X_y=True)
PIXELS = (PIXELS / 8 - 0.6 + np.random.default_rng(0).normal(0, 0.3, PIXELS.shape)).astype("f4")
HELD_OUT = np.arange(1400, len(LABELS))
WIDTH, RATE = 1024, 0.05


class Outcome(NamedTuple):
    loss: float
    up: int
    down: int
    drift: float = 0

    @property
    def total(self):
        return self.up + self.down


def start():
    rng = np.random.default_rng(1)
    first, second = rng.normal(0, 0.12, (64, WIDTH)), rng.normal(0, 0.03, (WIDTH, 10))
    return [x.astype("f4") for x in (first, np.zeros(WIDTH), second, np.zeros(10))]


def chances(logits):
    e = np.exp(logits - logits.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def cross_entropy(logits, rows):
    return float(-np.log(chances(logits)[np.arange(len(rows)), LABELS[rows]]).mean())


def errors(logits, rows):
    return (chances(logits) - np.eye(10, dtype="f4")[LABELS[rows]]) / len(rows)


def loss(w):
    return cross_entropy(np.maximum(PIXELS[HELD_OUT] @ w[0] + w[1], 0) @ w[2] + w[3], HELD_OUT)


def gradient(w, rows):
    hidden = np.maximum(PIXELS[rows] @ w[0] + w[1], 0)
    top = errors(hidden @ w[2] + w[3], rows)
    back = top @ w[2].T * (hidden > 0)
    return [PIXELS[rows].T @ back, back.sum(0), hidden.T @ top, top.sum(0)]


@functools.cache
def shard(client):
    rng = np.random.default_rng(client)
    weights = rng.dirichlet([0.5] * 10)[LABELS[:1400]] + 1e-6
    return rng.choice(1400, 200, replace=False, p=weights / weights.sum())


def sgd(w, client, turn, steps=5, correction=(0, 0, 0, 0)):
    for rows in np.random.default_rng([client, turn]).choice(shard(client), (steps, 32)):
        w = [x - RATE * (g + c) for x, g, c in zip(w, gradient(w, rows), correction, strict=True)]
    return w


def minus(a, b):
    return [x - y for x, y in zip(a, b, strict=True)]


def plus(a, b, gain=1):
    return [x + np.float32(gain) * y for x, y in zip(a, b, strict=True)]


def mean(replies, key="arrays"):
    return [np.mean(x, axis=0) for x in zip(*(reply[key] for reply in replies), strict=True)]


def lists(content):
    return {key: record.to_numpy_ndarrays() for key, record in content.array_records.items()}


class Network:
    """``answer(lists, client, turn, state)`` gives a reply's lists of arrays by key."""

    def __init__(self, answer, clients, options, mods=()):
        def handle(message, context):
            turn = message.content["config"]["server-round"]
            client = context.node_config["partition-id"]
            kind = message.metadata.message_type
            found = answer[kind](lists(message.content), client, turn, context.state)
            records = {key: ArrayRecord(arrays) for key, arrays in found.items()}
            metrics = MetricRecord({"num-examples": 1})
            return Message(RecordDict({**records, "metrics": metrics}), reply_to=message)

        app = ClientApp(mods=[fedcomp.compression_mod, *mods])
        for register in app.train, app.evaluate, app.query:
            register()(handle)
        self.federation = self.grid = Federation(app, clients)
        if options is not None:
            self.grid = fedcomp.CompressedGrid(self.federation, **{"seed": 0} | options)

    def ask(self, sent, turn, kind="train"):
        """``sent`` has each client's lists by key. Return their replies in that order."""
        ids, config = self.federation.get_node_ids(), ConfigRecord({"server-round": turn})
        messages = [
            Message(
                RecordDict({key: ArrayRecord(x) for key, x in own.items()} | {"config": config}),
                ids[client],
                kind,
            )
            for client, own in sent.items()
        ]
        replies = {r.metadata.src_node_id: r for r in self.grid.send_and_receive(messages)}
        return [lists(replies[ids[client]].content) for client in sent]

    def outcome(self, found, drift=0):
        return Outcome(found, self.federation.bytes_up, self.federation.bytes_down, drift)


def train(sent, client, turn, state):
    return {"arrays": sgd(sent["arrays"], client, turn)}


def private(options, adaptive=False):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002 (Flower draws its noise from there)
    inner = flower.FedAvg(fraction_evaluate=0)
    if adaptive:
        strategy = flower.DifferentialPrivacyClientSideAdaptiveClipping(inner, 0.05, 4, 0.3)
    else:
        strategy = flower.DifferentialPrivacyClientSideFixedClipping(inner, 0.05, 0.5, 4)
    mod = adaptiveclipping_mod if adaptive else fixedclipping_mod
    network = Network({"train": train}, 4, None, [mod])
    if options is not None:
        strategy = fedcomp.CompressedStrategy(strategy, **{"seed": 0} | options)
    result = strategy.start(network.federation, ArrayRecord(start()), 20)
    return network.outcome(loss(result.arrays.to_numpy_ndarrays()))


def by_strategy(options, kind=flower.FedAvg):
    random.seed(0)  # Flower orders its clients with this generator.
    network, strategy = Network({"train": train}, 6, None), kind(fraction_evaluate=0)
    if options is not None:
        strategy = fedcomp.CompressedStrategy(strategy, **{"seed": 0} | options)
    result = strategy.start(network.federation, ArrayRecord(start()), 40)
    return network.outcome(loss(result.arrays.to_numpy_ndarrays()))


class Logging(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        logging.getLogger(__name__).debug("largest: %s", arrays["0"].numpy().max())
        return arrays, metrics


def averaged(options, replies="weights", evaluation=None, steps=5):
    """``replies`` are weights, changes or gradients. ``evaluation`` is metrics or echo."""
    gain = {"weights": 0, "changes": 1, "gradients": -RATE * steps}[replies]

    def answer(sent, client, turn, state):
        trained = sgd(sent["arrays"], client, turn, steps)
        return {"arrays": [x / gain for x in minus(trained, sent["arrays"])] if gain else trained}

    def evaluate(sent, *_):
        return sent if evaluation == "echo" else {}

    network, w = Network({"train": answer, "evaluate": evaluate}, 6, options), start()
    for turn in range(40):
        found = mean(network.ask({client: {"arrays": w} for client in range(6)}, turn))
        w = plus(w, found, gain) if gain else found
        if evaluation:
            network.ask({client: {"arrays": w} for client in range(6)}, turn, "evaluate")
    return network.outcome(loss(w))


def scaffold(options, key="dc"):
    def answer(sent, client, turn, state):
        x, c = sent["arrays"], sent["control"]
        own = state["own"].to_numpy_ndarrays() if "own" in state else minus(x, x)
        y = sgd(x, client, turn, correction=minus(c, own))
        change = minus([d / (5 * RATE) for d in minus(x, y)], c)
        state["own"] = ArrayRecord(plus(own, change))
        return {"arrays": y, key: change}

    network, x, rng = Network({"train": answer}, 12, options), start(), np.random.default_rng(0)
    c = minus(x, x)
    for turn in range(40):
        chosen = rng.choice(12, 4, replace=False)
        replies = network.ask({int(i): {"arrays": x, "control": c} for i in chosen}, turn)
        x, c = mean(replies), plus(c, mean(replies, key), 4 / 12)
    contexts = network.federation.contexts.values()
    true = np.mean([context.state["own"].to_numpy_ndarrays()[0] for context in contexts], axis=0)
    return network.outcome(loss(x), np.linalg.norm(c[0] - true) / np.linalg.norm(true))


def submodels(options):
    network, w = Network({"train": train}, 6, options), start()
    widths = [WIDTH // 2 ** (client % 3) for client in range(6)]
    cuts = [(np.s_[:, :n], np.s_[:n], np.s_[:n], np.s_[:]) for n in widths]
    for turn in range(25):
        sent = [[x[at].copy() for x, at in zip(w, cut, strict=True)] for cut in cuts]
        replies = network.ask({i: {"arrays": model} for i, model in enumerate(sent)}, turn)
        totals, counts = minus(w, w), minus(w, w)
        for reply, cut in zip(replies, cuts, strict=True):
            for total, count, x, at in zip(totals, counts, reply["arrays"], cut, strict=True):
                total[at] += x
                count[at] += 1
        w = [total / count for total, count in zip(totals, counts, strict=True)]
    return network.outcome(loss(w))


def personalised(options):
    """Each client's next model is its own, pulled a tenth of the way to the mean."""
    network, models = Network({"train": train}, 6, options), [start()] * 6
    for turn in range(25):
        replies = network.ask({i: {"arrays": model} for i, model in enumerate(models)}, turn)
        models = [plus(r["arrays"], minus(mean(replies), r["arrays"]), 0.1) for r in replies]
    return network.outcome(np.mean(list(map(loss, models))))


def trees(options, seen=None):
    """Bagging as XGBoost does it: JSON that grows in the middle, and whose header changes."""

    def written(forest):
        model = {"num_trees": len(forest), "ids": list(range(len(forest))), "trees": forest, "v": 2}
        data = json.dumps(model).encode()
        seen is None or seen.append(data)
        return {"arrays": [np.frombuffer(data, np.uint8)]}

    def answer(sent, client, turn, state):
        rows = np.random.default_rng([client, turn]).choice(1400, 700)
        tree = DecisionTreeRegressor(max_depth=8, random_state=0).fit(PIXELS[rows], LABELS[rows])
        fields = "children_left", "children_right", "feature", "threshold", "impurity"
        new = {name: getattr(tree.tree_, name).tolist() for name in fields}
        return written([new | {"after": len(json.loads(sent["arrays"][0].tobytes())["trees"])}])

    network, forest = Network({"train": answer}, 4, options), []
    for turn in range(12):
        for reply in network.ask({client: written(forest) for client in range(4)}, turn):
            forest += json.loads(reply["arrays"][0].tobytes())["trees"]
    return network.outcome(sum(tree["after"] + sum(tree["threshold"]) for tree in forest))


def vertical(options):
    """Each of two parties has half of the pixels and its own layer. The server has the labels."""

    def batch(turn):
        return np.random.default_rng(turn).choice(1400, 256) if turn else HELD_OUT

    def answer(sent, client, turn, state):
        own = state["w"].to_numpy_ndarrays()[0] if "w" in state else start()[0][client::2, :128]
        x = PIXELS[batch(turn), client::2]
        embedding = np.tanh(x @ own)
        if not sent:
            return {"embedding": [embedding]}
        state["w"] = ArrayRecord([own - 0.5 * x.T @ (sent["slope"][0] * (1 - embedding**2))])
        return {}

    network = Network({"query": answer}, 2, options and {"compress_queries": True, **options})
    top = start()[2][:256]
    for turn in [*range(1, 31), 0]:
        joined = np.hstack([r["embedding"][0] for r in network.ask({0: {}, 1: {}}, turn, "query")])
        if turn:
            found = errors(joined @ top, batch(turn))
            slopes, top = np.hsplit(found @ top.T, 2), top - 0.5 * joined.T @ found
            network.ask({i: {"slope": [x.copy()]} for i, x in enumerate(slopes)}, turn, "query")
    return network.outcome(cross_entropy(joined @ top, HELD_OUT))


# Each kind's app, and the aggregation that it declares.
KINDS = {
    "FedAvg": (by_strategy, None),
    "a subclass that logs": (functools.partial(by_strategy, kind=Logging), None),
    "undeclared mean": (averaged, None),
    "declared mean": (averaged, "mean"),
    "undeclared changes": (functools.partial(averaged, replies="changes"), None),
    "declared changes": (functools.partial(averaged, replies="changes"), "changes"),
    "weights of one step": (functools.partial(averaged, steps=1), "mean"),
    "gradients": (functools.partial(averaged, replies="gradients", steps=1), "changes"),
    "evaluation": (functools.partial(averaged, evaluation="metrics"), "mean"),
    "evaluation that returns the model": (functools.partial(averaged, evaluation="echo"), "mean"),
    "fixed clipping": (private, None),
    "adaptive clipping": (functools.partial(private, adaptive=True), None),
    "SCAFFOLD": (scaffold, "mean"),
    "three widths": (submodels, "mean"),
    "personalised": (personalised, None),
    "trees": (trees, None),
    "vertical": (vertical, None),
}


@functools.cache
def pair(kind, seed=0):
    app, declared = KINDS[kind]
    plain = pair(kind)[0] if seed else app(None)
    return plain, app({"aggregation": declared, "seed": seed})


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for kind in KINDS:
        plain, ours = pair(kind)
        ratios = (getattr(plain, key) / getattr(ours, key) for key in ("up", "down", "total"))
        cells = kind, *(f"{ratio:.1f}x" for ratio in ratios), f"{ours.loss / plain.loss - 1:+.1%}"
        print("|", " | ".join(cells), "|", f"drift {ours.drift:.1%}" if ours.drift else "")
