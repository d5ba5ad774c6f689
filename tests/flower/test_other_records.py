"""Deltas, echoes, queries, and records that answer nothing: what is rounded, and what never is."""

import json

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from fedcomp.testing import Federation
from helpers import assert_same_model, drift, normal, relative_error, small_model
from lab import FIRST, Lab

WEIGHT = "layer.weight"


class Client:
    """One node, which gives ``answer(records, call)`` to any kind of message."""

    def __init__(self, answer, **options):
        self.seen, self.replied, app = [], [], ClientApp(mods=[fedcomp.compression_mod])

        def handle(message, context):
            self.seen.append({k: to_arrays(r) for k, r in message.content.array_records.items()})
            self.replied.append(answer(self.seen[-1], len(self.seen)))
            content = RecordDict({key: to_record(x) for key, x in self.replied[-1].items()})
            return Message(content, reply_to=message)

        for register in app.train, app.evaluate, app.query:
            register()(handle)
        self.grid = fedcomp.CompressedGrid(
            Federation(app, 1), seed=0, **{"aggregation": "mean"} | options
        )

    def ask(self, sent, kind="train"):
        content, before = RecordDict({k: to_record(x) for k, x in sent.items()}), self.bytes_up
        (reply,) = self.grid.send_and_receive([Message(content, FIRST, kind)])
        self.cost = self.bytes_up - before
        return {key: to_arrays(record) for key, record in reply.content.array_records.items()}

    @property
    def bytes_up(self):
        return self.grid.traffic.bytes_up


def network(seed=0, scale=0.1):
    return {name: normal(100, 120, seed=[seed, i], scale=scale) for i, name in enumerate("ab")}


def third_reply(extra, **options):
    """Return the record beside a trained model: as it arrived, and as the app made it."""
    client = Client(
        lambda sent, call: {"m": drift(sent["m"], 0, call), "extra": extra(sent["m"])}, **options
    )
    model = small_model()
    for _ in range(3):
        found = client.ask({"m": model})
        model = found["m"]
    return found["extra"], client.replied[-1]["extra"]


def test_a_record_with_no_counterpart_has_a_small_error_and_keeps_what_its_content_shows():
    odd = {
        "mask": (normal(90, 90) > 0).astype("f4"),
        "variance": np.exp(normal(90, 90, scale=4)),
        "ids": np.arange(9),
        "nan": np.full((30, 30), np.nan),
        "zeros": np.zeros((900, 800)),
    }
    found, sent = third_reply(lambda _: network(1) | odd)
    assert relative_error(found["a"], sent["a"]) > 0
    for name in "a", "variance":
        np.testing.assert_allclose(found[name], sent[name], rtol=2**-10)
    exact = odd.keys() - {"variance"}
    assert_same_model(*({name: x[name] for name in exact} for x in (found, sent)))


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        (lambda _: {"gram": (x := normal(90, 90)) + x.T}, {}),
        (lambda sent: {"copy": sent[WEIGHT] + normal(200, 250, scale=1e-4)}, {}),
        (lambda _: network(1), {"exact": "extra"}),
        (lambda _: network(1), {"exact": "a, b"}),
        (lambda _: network(1), {"preset": "lossless"}),
    ],
    ids=["symmetric", "a weight under another name", "by record", "by tensor", "lossless"],
)
def test_a_record_with_no_counterpart_that_must_be_exact_is(extra, options):
    assert_same_model(*third_reply(extra, **options))


def test_records_beside_a_model_that_was_not_trained_are_exact():
    client = Client(lambda sent, call: {"m": sent["m"], "sums": network(call)})
    for _ in range(3):
        assert_same_model(client.ask({"m": small_model()})["sums"], client.replied[-1]["sums"])


def test_trained_models_under_new_names_are_paired_by_content():
    client = Client(lambda s, call: {"x": drift(s["g"], 0, call), "y": drift(s["d"], 1, call)})
    sent = {"d": network(1), "g": network(2)}
    for call in range(1, 4):
        found = client.ask(sent)
        for key, name, node in ("g", "x", 0), ("d", "y", 1):
            wanted = drift(sent[key], node, call)["a"] - sent[key]["a"]
            assert relative_error(found[name]["a"] - sent[key]["a"], wanted) < 0.9
        sent = {"d": found["y"], "g": found["x"]}
    assert 8 * client.cost < 3 * 48_000


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_an_echo_is_the_servers_own_model_and_other_evaluation_records_are_exact(dtype):
    def answer(sent, call):
        return {"model": {n: x.astype(dtype) for n, x in sent["m"].items()}, "out": scores}

    scores = {"p": normal(40, 50)}
    client = Client(answer)
    for _ in range(2):
        found = client.ask({"m": small_model()}, "evaluate")
        assert_same_model(found["out"], scores)
        np.testing.assert_array_equal(found["model"][WEIGHT], small_model()[WEIGHT].astype(dtype))
    assert client.cost < scores["p"].nbytes + 200


@pytest.mark.parametrize("option", [False, True, "true", " False"])
def test_queries_are_rounded_only_on_request(option):
    client = Client(lambda sent, call: {"out": network(call)}, compress_queries=option)
    for sent in {}, {"in": network(7)}, {"in": network(8)}:
        found = client.ask(sent, "query")
        assert client.seen[-1].keys() == sent.keys()
        pairs = [(found["out"], client.replied[-1]["out"])]
        for actual, expected in pairs + [(client.seen[-1][key], sent[key]) for key in sent]:
            error = relative_error(actual["a"], expected["a"])
            assert 0 < error < 1e-4 if option in (True, "true") else error == 0
    assert len(client.grid.traffic.rounds) == (3 if option in (True, "true") else 1)


def test_replies_that_replace_their_tensors_are_exact_unless_they_are_declared_changes():
    client, model = Client(lambda sent, call: {"m": network(call, 0.1**call / 10)}), network()
    for _ in range(4):
        model = client.ask({"m": model})["m"]
        assert_same_model(model, client.replied[-1]["m"])


def test_a_variate_beside_declared_changes_stays_precise():
    def answer(sent, call):
        variate = normal(100, 120, seed=call, scale=1)
        return {"m": network(call, 1e-3) | {"c": variate - sent["m"]["c"]}}

    client = Client(answer, aggregation="changes")
    model = network() | {"c": np.zeros((100, 120), "f4")}
    for _ in range(5):
        found = client.ask({"m": model})["m"]
        model = {name: x + found[name] for name, x in model.items()}
    assert relative_error(found["c"], client.replied[-1]["m"]["c"]) < 1e-3
    assert relative_error(found["a"], client.replied[-1]["m"]["a"]) > 0.01


def test_masks_hold_in_declared_changes():
    mask = normal(100, 120, seed=9) > 0

    def answer(sent, call):
        deltas = network(call, 1e-3) | {"frozen": 0 * sent["m"]["frozen"]}
        return {"m": deltas | {"a": deltas["a"] * mask}}

    client, model = Client(answer, aggregation="changes"), network() | {"frozen": normal(50, 50)}
    for _ in range(3):
        found = client.ask({"m": model})["m"]
        assert not found["a"][~mask].any()
        assert not found["frozen"].any()
        model = {name: x + found[name] for name, x in model.items()}
    assert 8 * client.cost < 2 * 24_000


def advice_after(lab, model, tmp_path, caplog, rounds=3, **options):
    caplog.set_level("INFO", "flwr")
    lab.run(model, rounds, **options)
    fedcomp.write_report(lab.strategy, tmp_path / "r.json")
    found = json.loads((tmp_path / "r.json").read_text())["advice"]
    assert caplog.text.count("could save more") == bool(found)
    assert (found or "") in caplog.text
    return found


def test_advice_names_the_largest_cause(tmp_path, caplog):
    def advice(*arguments, **options):
        caplog.clear()
        return advice_after(*arguments, tmp_path, caplog, **options)

    trained = {WEIGHT: normal(400, 400) * np.exp(normal(400, 1, scale=0.4)) / 10}
    assert "first downloads" in advice(Lab(), trained, rounds=2)
    assert "framing" in advice(Lab(), {"w": normal(10, 10)})
    assert "exactly: 'head'" in advice(Lab(), trained | {"head": normal(400, 400)}, exact="head")
    assert advice(Lab(), trained, rounds=25) is None
    assert advice(Lab(), trained, preset="off") is None


@pytest.mark.recovers
def test_advice_names_clients_without_the_mod(tmp_path, caplog):
    lab = Lab(mods=[], raise_errors=False)
    assert "without the mod" in advice_after(lab, small_model(), tmp_path, caplog)


def test_a_hand_written_loop_is_told_of_its_queries(caplog):
    caplog.set_level("INFO", "flwr")
    client = Client(lambda sent, call: sent or {"out": network(call)})
    for _ in range(7):
        client.ask({"m": small_model()})
        client.ask({}, "query")
    assert caplog.text.count("compress_queries=True") == 1
