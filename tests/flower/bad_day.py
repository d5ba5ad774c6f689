"""A seeded run in which everything goes wrong: python tests/flower/bad_day.py CLIENT_ROUNDS"""

import contextlib
import copy
import itertools
import logging
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

sys.path.insert(0, str(Path(__file__).parents[1]))

import fedcomp
from fedcomp._flower import records
from fedcomp.testing import Federation
from helpers import assert_same_model, normal, tamper
from lab import last_publication

NODES, COHORT, PACE = 12, 5, 0.002
FAULTS = [
    "lose",
    "roll_back",
    "foreign",
    "rename",
    "raise",
    "drop_message",
    "drop_reply",
    "late",
    "flip_down",
    "flip_up",
    "forge",
]
# After these, the exchange must still end with a good reply.
MENDED = {None, "lose", "roll_back", "foreign", "rename", "flip_down"}
SETTINGS = [
    {"uplink": "raw", "aggregation": "mean"},
    {"uplink": "raw", "downlink": "quantize(bits=3)"},
    {"uplink": "feedback(inner=topk(0.7))", "preset": "max"},
    {"aggregation": "mean"},
    {"aggregation": "mean", "preset": "max"},
    {},
    {"aggregation": "mean", "state_dir": True},
    {"uplink": "feedback(inner=topk(0.7))", "downlink": "quantize(bits=3)", "state_dir": True},
]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(operations):
    """The server dies in this many more operations on files, and can then do no more."""
    left = itertools.count(operations, -1)

    def mortal(method):
        def call(path, *arguments, **named):
            if (count := next(left)) > 0:
                return method(path, *arguments, **named)
            if count == 0 and method.__name__ == "write_bytes":
                method(path, arguments[0][: len(arguments[0]) // 2])
            raise Killed

        return call

    names = "touch", "write_bytes", "replace", "unlink"
    with mock.patch.multiple(Path, **{name: mortal(getattr(Path, name)) for name in names}):
        yield


class Unreliable(Federation):
    """Each node has at most one fault in an exchange, which strikes once."""

    def __init__(self, app, rng, nodes):
        super().__init__(app, nodes, raise_errors=False)
        self.rng, self.faults, self.held_back = rng, {}, set()

    def strikes(self, node, fault):
        return self.faults.get(node) == fault and bool(self.faults.pop(node))

    def push_messages(self, messages):
        ids = []
        for message in messages:
            node = message.metadata.dst_node_id
            if self.strikes(node, "drop_message"):
                ids.append(f"dropped {self.rng.random()}")
                continue
            ids += super().push_messages([message])
            if self.strikes(node, "drop_reply"):
                super().pull_messages(ids[-1:])
            elif self.strikes(node, "late"):
                self.held_back.add(ids[-1])
        return ids

    def pull_messages(self, message_ids):
        return super().pull_messages(id_ for id_ in message_ids if id_ not in self.held_back)


def update_of(number, node):
    return normal(30, 40, seed=[number, node], scale=PACE)


def simulate(client_rounds, options, seed):
    """Check every model that a client sees and every reply, and count what happened."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FEDCOMP_STATE_DIR=f"{folder}/nodes"),
    ):
        own = {"state_dir": Path(folder, "server")} if options.get("state_dir") else {}
        return _simulate(client_rounds, options | own, seed)


def _simulate(client_rounds, options, seed):
    rng, seen, counts = np.random.default_rng(seed), {}, Counter()

    def damage(content, change):
        for key, data in records.payloads(content).items():
            content[key] = records.pack(change(data))

    def flip(data):
        at = rng.integers(len(data))
        return data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :]

    def wire(message, context, call_next):
        if federation.strikes(context.node_id, "flip_down"):
            damage(message.content, flip)
        reply = call_next(message, context)
        if records.payloads(reply.content) and federation.strikes(context.node_id, "flip_up"):
            damage(reply.content, flip)
        if records.payloads(reply.content) and federation.strikes(context.node_id, "forge"):
            damage(reply.content, lambda data: tamper(data, lambda body: body[3].append(0)))
        return reply

    app = ClientApp(mods=[wire, fedcomp.compression_mod])

    @app.train()
    def train(message, context):
        assert context.node_id not in seen, "a client trained twice on one message"
        model = seen[context.node_id] = records.to_arrays(message.content["arrays"])
        if federation.strikes(context.node_id, "raise"):
            raise RuntimeError("out of memory")
        update = update_of(message.content["config"]["round"], context.node_id)
        trained = records.to_record({"w": model["w"] + update, "n": model["n"] + 1})
        return Message(RecordDict({"arrays": trained}), reply_to=message)

    federation = Unreliable(app, rng, NODES)
    grid, contexts = fedcomp.CompressedGrid(federation, **options), federation.contexts
    model = {"w": normal(30, 40, scale=0.1), "n": np.arange(3)}
    old_states, new_ids = [RecordDict()], itertools.count(1000)
    checkpoints = []

    def die_while_saving():
        """Return the Grid of a new run, and one of the last models, which the user had saved."""
        content = RecordDict({"arrays": records.to_record(model)})
        at_the_latest = mock.patch.object(federation, "push_messages", side_effect=Killed)
        with contextlib.suppress(Killed), killed_after(int(rng.integers(50))), at_the_latest:
            grid.push_messages([Message(content, next(iter(contexts)), "train")])
        is_damaged = rng.random() < 0.2
        if is_damaged:
            harmed = rng.choice(sorted(options["state_dir"].iterdir()))
            harmed.write_bytes(flip(harmed.read_bytes() or b"0"))
        for context in contexts.values():
            context.state, context.run_id = RecordDict(), context.run_id + 1
        new = fedcomp.CompressedGrid(federation, **options)
        assert new.traffic.rounds or is_damaged, "a kill left the folder unusable"
        counts["damaged folder" if is_damaged else "killed while saving"] += 1
        return new, checkpoints[-rng.integers(1, 4)]

    for number in range(client_rounds // COHORT):
        checkpoints.append(model)
        if options.get("state_dir") and len(grid.traffic.rounds) > 3 and rng.random() < 0.3:
            grid, model = die_while_saving()
        faults = {}
        for node in rng.choice(list(contexts), COHORT, replace=False).tolist():
            fault = str(rng.choice(FAULTS)) if rng.random() < 0.35 else None
            old_states.append(copy.deepcopy(contexts[node].state))
            if fault == "rename":
                context, node = contexts.pop(node), next(new_ids)
                context.node_id, context.state = node, RecordDict()
                contexts[node] = context
            elif fault == "lose":
                contexts[node].state = RecordDict()
            elif fault in ("roll_back", "foreign"):
                recent = old_states[-30:] if fault == "roll_back" else old_states
                contexts[node].state = copy.deepcopy(recent[rng.integers(len(recent))])
            faults[node] = fault
            counts[fault or "no fault"] += 1
        if rng.random() < 0.01:
            grid = fedcomp.CompressedGrid(federation, **options)
            counts["server restart"] += 1
        federation.faults = dict(faults)
        seen.clear()
        content = {"arrays": records.to_record(model), "config": ConfigRecord({"round": number})}
        ids = grid.push_messages(Message(RecordDict(content), node, "train") for node in faults)
        replies = [reply for _ in range(4) for reply in grid.pull_messages(ids)]
        for id_ in ids:
            if id_ in grid._open:
                grid._open.pop(id_).abandon()  # As a timeout does, without the wait.
        late, federation.held_back = federation.held_back, set()
        assert all(reply.has_error() for reply in grid.pull_messages(late))

        published = last_publication(grid)
        assert_same_model(published.exact, model)
        for received in seen.values():
            assert_same_model(received, {n: x.values() for n, x in published.version.items()})
        good = {r.metadata.src_node_id: r.content["arrays"] for r in replies if r.has_content()}
        assert set(good) == {node for node, fault in faults.items() if fault in MENDED}, faults
        for node, record in good.items():
            assert isinstance(record, ArrayRecord)
            assert (record["n"].numpy() == model["n"] + 1).all()
            # A reply is kept within the range of the true one.
            true, update = seen[node]["w"] + update_of(number, node), update_of(number, node)
            expected = (model["w"] + update).clip(true.min(), true.max())
            limit = 1e-6 if options.get("uplink") == "raw" else 25 * PACE
            found = record["w"].numpy()
            assert np.minimum(abs(found - expected), abs(found - true)).max() < limit
        if good:
            mean = np.mean([record["w"].numpy() for record in good.values()], axis=0)
            model = {"w": mean, "n": model["n"] + 1}
        counts["good replies"] += len(good)
    return counts


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    each = int(sys.argv[1]) // len(SETTINGS)
    print(sum((simulate(each, options, seed) for seed, options in enumerate(SETTINGS)), Counter()))
