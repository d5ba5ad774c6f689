"""A whole federation through the two sessions, with dicts for a network and for storage."""

import numpy as np

from fedcomp._session.client import ClientSession, Missed, Resumed
from fedcomp._session.client_state import ClientState
from fedcomp._session.config import Config
from fedcomp._session.loop import ExchangeLoop
from fedcomp._session.messages import Done, Instruction, Record, Reply, Task
from fedcomp._session.server import ServerSession
from helpers import normal


class DictStorage(dict):
    def read(self, shelf, name):
        return self.get((shelf, name))

    def write(self, shelf, name, pieces):
        self[shelf, name] = b"".join(pieces)

    def remove(self, shelf, name):
        self.pop((shelf, name), None)


def update_of(node, round_index):
    return normal(60, 70, seed=[node, round_index], scale=0.002)


class BareFederation:
    """It is its own transport. The next reply of each node in ``lossy`` never arrives."""

    def __init__(self, nodes=3, **options):
        self.session = ServerSession(Config.build(**options))
        self.storages = [DictStorage() for _ in range(nodes)]
        self.lossy, self.replies, self.seen, self.wire = set(), {}, {}, []

    def round(self, model):
        """Return the model that each client replied with."""
        record, self.seen = Record.of(model), {}
        asked = [Instruction(node, Task.TRAIN, {"m": record}) for node in range(len(self.storages))]
        loop, exchanges = ExchangeLoop(self.session, self), self.session.open(asked)
        loop.start(exchanges)
        return {e.instruction.node: found for e, found in loop.finish(exchanges, 0.05).items()}

    def send(self, attempts):
        for exchange, attempt in attempts:
            node = exchange.instruction.node
            reply = self.answer(node, attempt.payloads, exchange.round_index)
            self.wire += [*attempt.payloads.values(), *reply.payloads.values()]
            if node not in self.lossy:
                self.replies[exchange] = reply
            self.lossy.discard(node)
        return [True] * len(attempts)

    def answer(self, node, payloads, round_index):
        client = ClientSession(ClientState(self.storages[node], run_id=1), node)
        received = client.receive(payloads)
        if isinstance(received, Missed):
            return Reply(miss=received.payload)
        if isinstance(received, Resumed):
            return Reply(client.reply({"m": {"w": received.reply["m"]["w"].values()}}, {}))
        assert node not in self.seen, "a client trained twice in a round"
        self.seen[node] = received.models["m"]["w"].values()
        return Reply(client.reply({"m": {"w": self.seen[node] + update_of(node, round_index)}}, {}))

    def receive(self, exchanges):
        return [(e, self.replies.pop(e)) for e in exchanges if e in self.replies]

    def wait(self, seconds):
        pass

    def deliver(self, exchange, outcome):
        assert isinstance(outcome, Done), outcome
        return outcome.records["m"]["w"].decode()


def train_through_faults(**options):
    """Client 1 loses its state in the third round, and the reply of client 2 in the fourth."""
    federation, start = BareFederation(**options), normal(60, 70, scale=0.1)
    model, plain = start, start
    for index in range(6):
        if index == 2:
            federation.storages[1].clear()
        federation.lossy = {2} if index == 3 else set()
        replies = federation.round({"w": model})
        assert sorted(replies) == ([0, 1] if index == 3 else [0, 1, 2])
        assert all(np.array_equal(seen, federation.seen[0]) for seen in federation.seen.values())
        model = np.mean(list(replies.values()), axis=0)
        plain = plain + np.mean([update_of(node, index) for node in replies], axis=0)
    ledger = federation.session.ledger
    assert [event[:3] for event in ledger.events] == [
        (3, 1, "sent again"),
        (4, 2, "no reply"),
        (5, 2, "sent again"),
    ]
    assert len(ledger.traffic.rounds) == 6
    assert ledger.traffic.ratio > 3
    return np.sum((model - plain) ** 2) / np.sum((plain - start) ** 2)
