"""Versions, recovery and the Grid interface."""

import copy
import pickle

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.clientapp import ClientApp

import fedcomp
from fedcomp._downlink import publisher
from fedcomp._flower import records
from fedcomp.testing import Federation
from helpers import (
    assert_identical,
    assert_same_model,
    drift,
    normal,
    relative_error,
    small_model,
    tamper,
)
from lab import FIRST, Lab, exchange, last_publication, messages

WEIGHT = "layer.weight"
DOWNLINKS = pytest.mark.parametrize("downlink", [None, "raw", "quantize(bits=2)"])


def walk(rounds):
    model = small_model()
    for step in range(rounds):
        yield (model := drift(model, 0, 1000 + step))


def bytes_down(grid, model, clients, kind="train"):
    before = grid.traffic.bytes_down
    exchange(grid, model, clients, kind)
    return grid.traffic.bytes_down - before


@DOWNLINKS
def test_current_stale_and_new_clients_all_get_the_same_model(downlink):
    lab = Lab()
    grid = lab.grid(downlink=downlink)
    *earlier, last = walk(8)
    for step, model in enumerate(earlier):
        exchange(grid, model, [0, 1] if step < 4 else [0])
    current, stale, new = (bytes_down(grid, last, [client]) for client in range(3))
    assert current < stale < new
    for client in 1, 2:
        assert_same_model(lab.seen[client][-1], lab.seen[0][-1])
    assert relative_error(lab.seen[0][-1][WEIGHT], last[WEIGHT]) < 0.01


@DOWNLINKS
def test_a_model_already_held_is_not_sent_again(downlink):
    lab = Lab()
    grid = lab.grid(downlink=downlink)
    for model in walk(3):
        assert bytes_down(grid, model, [0], "evaluate") > 1000
        # A model that is only evaluated is fine. Once it proves to be trained, it may be lossy.
        assert bytes_down(grid, model, [0]) < (110 if len(lab.seen[0]) > 1 else 500)
    assert_same_model(lab.seen[0][-1], lab.evaluated[0][-1])


def test_names_and_shapes_travel_once():
    wire = []

    def spy(message, context, call_next):
        wire.append(records.payloads(message.content)["arrays"])
        reply = call_next(message, context)
        wire.append(records.payloads(reply.content)["arrays"])
        return reply

    grid = Lab(mods=[spy, fedcomp.compression_mod]).grid()
    for model in walk(2):
        exchange(grid, model, [0])
    assert [WEIGHT.encode() in payload for payload in wire] == [True, False, False, False]


def test_history_is_capped_and_a_client_older_than_it_gets_everything(monkeypatch):
    monkeypatch.setattr(publisher.Publisher.__init__, "__defaults__", (0, 0))
    lab = Lab()
    grid = lab.grid(downlink="entropy(bits=6)")
    for step, model in enumerate(walk(14)):
        exchange(grid, model, [0, 1] if step == 0 else [0])
    assert bytes_down(grid, model, [1], "evaluate") == pytest.approx(
        bytes_down(grid, model, [2], "evaluate"), rel=0.01
    )
    assert_same_model(lab.evaluated[1][-1], lab.seen[0][-1])
    assert len(last_publication(grid).history) < 8


@pytest.mark.parametrize("fault", ["lost", "rolled back", "damaged", "foreign"])
@pytest.mark.recovers
def test_bad_client_state_is_mended_within_the_exchange(fault):
    lab = Lab()
    grid, contexts = lab.grid(), lab.federation.contexts
    *earlier, last = walk(5)
    saved = []
    for model in earlier:
        exchange(grid, model, [0, 1])
        saved.append(copy.deepcopy(contexts[FIRST + 1].state))
    if fault == "foreign":
        exchange(lab.grid(), {WEIGHT: normal(200, 250, seed=9)}, [1])
    else:
        contexts[FIRST + 1].state = {
            "lost": RecordDict(),
            "rolled back": saved[1],
            "damaged": RecordDict(
                {"fedcomp": ConfigRecord({"arrays": saved[-1]["fedcomp"]["arrays"][:-1]})}
            ),
        }[fault]
    calls, sent = len(lab.seen[1]), messages(last, [0, 1])
    replies = grid.send_and_receive(sent)
    assert [r.metadata.reply_to_message_id for r in replies] == [
        m.metadata.message_id for m in sent
    ]
    assert not any(reply.has_error() for reply in replies)
    assert len(lab.seen[1]) == calls + 1
    assert_same_model(lab.seen[1][-1], lab.seen[0][-1])


@pytest.mark.recovers
def test_a_timed_out_client_carries_on_and_its_late_reply_is_an_error(monkeypatch):
    lab = Lab()
    grid = lab.grid()
    first, second, third = walk(3)
    exchange(grid, first, [0, 1])
    with monkeypatch.context() as patch:
        patch.setattr(lab.federation, "pull_messages", lambda ids: [])
        (late,) = messages(second, [1])
        assert grid.send_and_receive([late], timeout=0.01) == []
    assert grid.pull_messages([late.metadata.message_id])[0].has_error()
    assert set(exchange(grid, third, [0, 1])) == {0, 1}
    assert_same_model(lab.seen[1][-1], lab.seen[0][-1])


def test_an_app_that_raises_gives_an_error_reply_and_recovers():
    def flaky(model, client, call):
        if (client, call) == (1, 2):
            raise RuntimeError("out of memory")
        return drift(model, client, call)

    lab = Lab(flaky, raise_errors=False)
    grid = lab.grid()
    replies = [exchange(grid, model, [0, 1]) for model in walk(3)]
    assert "out of memory" in replies[1][1].reason
    assert list(replies[2][1]) == list(replies[2][0])
    assert_same_model(lab.seen[1][-1], lab.seen[0][-1])


def altering(direction, change):
    """A mod that alters node 1's payloads on the way."""

    def alter(message):
        for key, data in records.payloads(message.content).items():
            message.content[key] = records.pack(change(data))
        return message

    def mod(message, context, call_next):
        if context.node_config["partition-id"] != 1:
            return call_next(message, context)
        if direction == "down":
            return call_next(alter(message), context)
        return alter(call_next(message, context))

    return mod


def edit(change):
    return lambda data: tamper(data, change)


@pytest.mark.parametrize(
    ("direction", "change", "cause"),
    [
        ("up", lambda data: data[:-1], "checksum"),
        ("up", edit(lambda body: body.__setitem__(0, bytes(8))), "another model"),
        (
            "up",
            edit(lambda body: body.__setitem__(1, [[WEIGHT, 0, [2**15, 2**15]], 1])),
            "would expand",
        ),
        ("up", edit(lambda body: body[3][0].__setitem__(-1, b"\xff" * 9)), WEIGHT),
        ("down", lambda data: data[:-1], "checksum"),
        (
            "down",
            edit(lambda body: body[1][4][0][1].__setitem__(1, 0x3F80)),
            "did not give the version",
        ),
        (
            "down",
            edit(lambda body: body[2] and body[2][1].__setitem__(2, "homemade")),
            "fedcomp.register",
        ),
    ],
)
@pytest.mark.recovers
def test_a_bad_payload_becomes_that_clients_error_reply(direction, change, cause):
    lab = Lab(mods=[altering(direction, change), fedcomp.compression_mod])
    replies = exchange(lab.grid(uplink="entropy"), small_model(), [0, 1])
    assert isinstance(replies[0], dict)
    assert isinstance(replies[1], Error)
    assert cause in replies[1].reason
    assert len(lab.seen[1]) == (direction == "up")


def test_push_and_pull_with_generators_and_rounds_in_flight_together():
    lab = Lab()
    grid = lab.grid(uplink="raw")
    models = list(walk(3))
    ids = [id_ for model in models for id_ in grid.push_messages(m for m in messages(model, [0]))]
    replies = {}
    while len(replies) < 3:
        for reply in grid.pull_messages(id_ for id_ in reversed(ids) if id_ not in replies):
            replies[reply.metadata.reply_to_message_id] = reply.content["arrays"][WEIGHT].numpy()
    for call, (id_, model) in enumerate(zip(ids, models, strict=True)):
        update = lab.replied[0][call][WEIGHT] - lab.seen[0][call][WEIGHT]
        is_own = replies[id_] == lab.replied[0][call][WEIGHT]  # As a value below its change is.
        assert is_own.mean() < 0.1
        assert (abs(replies[id_] - model[WEIGHT] - update) < 1e-7)[~is_own].all()


@DOWNLINKS
def test_each_client_may_have_its_own_model(downlink):
    lab = Lab()
    grid = lab.grid(downlink=downlink)
    own = [{WEIGHT: normal(200, 250, seed=client)} for client in range(3)]
    for step in range(3):
        own = [drift(model, client, step) for client, model in enumerate(own)]
        grid.send_and_receive([messages(model, [client])[0] for client, model in enumerate(own)])
        for client, model in enumerate(own):
            assert relative_error(lab.seen[client][-1][WEIGHT], model[WEIGHT]) < 2e-3


def answering(answer):
    app = ClientApp(mods=[fedcomp.compression_mod])
    for register in app.train, app.query:
        register()(
            lambda message, _: Message(RecordDict(answer(message.content)), reply_to=message)
        )
    return fedcomp.CompressedGrid(Federation(app, 1), aggregation="mean")


def test_several_records_and_whatever_is_not_a_model():
    opaque = ArrayRecord(
        {"tree": Array("", (), "xgboost", b"abc"), "words": Array(np.array(["a"]))}
    )
    extra = ArrayRecord([normal(50)])
    grid = answering(lambda content: {**content, "extra": extra})
    content = {
        "config": ConfigRecord({"lr": 0.1}),
        "model": records.to_record(small_model()),
        "momentum": ArrayRecord([normal(99, 99)]),
        "opaque": opaque,
        "empty": ArrayRecord(),
    }
    (reply,) = grid.send_and_receive([Message(RecordDict(content), FIRST, "train")])
    assert list(reply.content) == [*content, "extra"]
    assert reply.content == RecordDict({**content, "extra": extra})
    assert grid.traffic.plain_up > 50 * grid.traffic.bytes_up


def test_a_reply_may_use_another_key_and_other_tensors():
    grid = answering(
        lambda content: {
            "mine": ArrayRecord({"new": Array(normal(9)), WEIGHT: content["arrays"][WEIGHT]})
        }
    )
    (reply,) = grid.send_and_receive(messages(small_model(), [0]))
    assert_same_model(
        records.to_arrays(reply.content["mine"]), {"new": normal(9), WEIGHT: small_model()[WEIGHT]}
    )
    assert grid.traffic.bytes_up < 150


def test_a_reply_of_gradients_is_not_mistaken_for_a_model():
    gradient = normal(200, 250, scale=1e-4, seed=5)
    lab = Lab(lambda *_: {WEIGHT: gradient})
    assert relative_error(exchange(lab.grid(), small_model(), [0])[0][WEIGHT], gradient) < 0.2


def test_replies_act_as_plain_arrays_and_queries_are_left_alone():
    grid = answering(dict)
    (reply,) = grid.send_and_receive(messages(small_model(), [0]))
    lazy, plain = reply.content["arrays"][WEIGHT], Array(small_model()[WEIGHT])
    assert lazy == plain == pickle.loads(pickle.dumps(lazy)) == copy.deepcopy(lazy)
    assert_same_model(exchange(grid, reply.content["arrays"], [0], "query")[0], small_model())
    lazy.data = Array(normal(200, 250)).data
    assert_identical(lazy.numpy(), normal(200, 250))


def test_the_users_own_state_is_kept():
    def counting(message, context, call_next):
        calls = context.state.get("mine", {"calls": 0})["calls"]
        context.state["mine"] = ConfigRecord({"calls": calls + 1})
        return call_next(message, context)

    lab = Lab(mods=[fedcomp.compression_mod, counting])
    lab.run(small_model(), 3)
    state = lab.federation.contexts[FIRST].state
    assert state["mine"]["calls"] == 3
    assert len(state["fedcomp"]["arrays"]) < 1.1 * 50_200
