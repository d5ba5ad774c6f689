"""A whole federation through the two sessions, with dicts for a network and for storage."""

from collections import defaultdict

import numpy as np

from fedcomp._control.traits import Aggregation, StrategyTraits
from fedcomp._session.client import ClientSession, Missed, Resumed
from fedcomp._session.client_state import ClientState
from fedcomp._session.config import Config
from fedcomp._session.loop import ExchangeLoop
from fedcomp._session.messages import Done, ErrorReply, Instruction, Record, Reply, Task
from fedcomp._session.server import ServerSession
from helpers import drift

FEDAVG = StrategyTraits(Aggregation.MEAN)


class AppError(Exception):
    """What a client's training raises, to give an error reply."""


class DictStorage(dict):
    def read(self, section, name):
        return self.get((section, name))

    def find(self, resume_key, digests):
        return None

    def write(self, section, name, pieces, label=None):
        self[section, name] = b"".join(pieces)

    def remove(self, section, name):
        self.pop((section, name), None)


def values_of(version):
    return {name: held.values() for name, held in version.items()}


def mean(replies, weights=None):
    found = {n: np.average([r[n] for r in replies], 0, weights) for n in replies[0]}
    return {name: np.asarray(x, replies[0][name].dtype) for name, x in found.items()}


class Bare:
    """It is its own transport. ``train(model, node, call)`` gives a reply.

    Each node has a list of what it has ``seen`` and ``replied``, of how its replies were
    ``decoded``, and of its ``downloads``. The next reply of each node in ``lost`` never arrives.
    """

    def __init__(self, train=drift, nodes=3, traits=FEDAVG, *, weights=None, **options):
        self.session = ServerSession(Config.build(traits, **{"seed": 0} | options))
        self.traffic, self.train = self.session.ledger.traffic, train
        self.weights, self.storages = weights or [1] * nodes, defaultdict(DictStorage)
        self.seen, self.replied, self.decoded, self.downloads = (defaultdict(list) for _ in "1234")
        self.lost, self.checkpoint, self.plans, self._replies = set(), None, [], {}

    def run(self, model, rounds):
        """Average for some rounds. ``models`` has the first model, and the one after each."""
        self.models = [model]
        for _ in range(rounds):
            replies = self.exchange(self.models[-1])
            weights = [self.weights[node] for node in replies]
            averaged = replies and mean(list(replies.values()), weights)
            self.models.append(averaged or self.models[-1])
        return self.models[-1]

    def exchange(self, model, nodes=None, task=Task.TRAIN, handler="train"):
        """Return the decoded reply of each node that gave one."""
        records = {"m": Record.of(model)}
        nodes = range(len(self.weights)) if nodes is None else nodes
        exchanges = self.session.open([Instruction(n, task, records, None, handler) for n in nodes])
        loop = ExchangeLoop(self.session, self)
        loop.start(exchanges)
        found = {e.instruction.node: x for e, x in loop.finish(exchanges, None).items() if x}
        self.plans.append(exchanges[0].broadcasts["m"].publication.plan)
        for node, reply in found.items():
            self.decoded[node].append(reply)
        return dict(sorted(found.items()))

    def bits(self, way, rounds=slice(-1, None)):
        """Return the bits a value, "up" or "down", in some rounds."""
        found = [vars(tally) for tally in self.traffic.rounds[rounds]]
        return 32 * sum(x[f"bytes_{way}"] for x in found) / sum(x[f"float32_{way}"] for x in found)

    def reasons(self, name):
        """Return the reason for a tensor's download in each round."""
        return [plan.tensors[name].download_reason.name for plan in self.plans]

    def send(self, attempts):
        for exchange, attempt in attempts:
            node = exchange.instruction.node
            self.downloads[node] += attempt.payloads.values()
            self._replies[exchange] = self.answer(node, attempt.payloads, exchange.instruction.task)
        return [True] * len(attempts)

    def answer(self, node, payloads, task):
        state = ClientState(self.storages[node], run_id=1)
        client = ClientSession(state, node, self.checkpoint, partition=node)
        received = client.receive(payloads)
        if isinstance(received, Missed):
            return Reply(miss=received.payload)
        if isinstance(received, Resumed):
            return Reply(client.reply({"m": values_of(received.reply["m"])}, {}))
        self.seen[node].append(values_of(received.models["m"]))
        if task is not Task.TRAIN:
            return Reply(client.reply({}, {}))
        try:
            trained = self.train(values_of(received.models["m"]), node, len(self.seen[node]))
        except AppError as error:
            return ErrorReply(str(error), from_app=True)
        self.replied[node].append(trained)
        return Reply(client.reply({"m": trained}, {}), weight=self.weights[node])

    def receive(self, exchanges):
        for exchange in exchanges:
            reply = self._replies.pop(exchange)
            if exchange.instruction.node in self.lost:
                self.lost.remove(exchange.instruction.node)
                exchange.abandon()  # As a timeout does, without the wait.
            else:
                yield exchange, reply

    def wait(self, seconds):
        raise AssertionError("every reply has come")

    def deliver(self, exchange, outcome):
        found = outcome.records.get("m", {}) if isinstance(outcome, Done) else {}
        return {name: tensor.decode() for name, tensor in found.items()}
