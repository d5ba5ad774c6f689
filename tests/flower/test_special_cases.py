"""Tiny records, models that share a record's name, and replies that bypass the mod's upload."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvgM

import fedcomp
from fedcomp._flower.records import to_record
from fedcomp.testing import Federation
from helpers import assert_same_model, drift, normal, relative_error, small_model
from lab import Lab, exchange

WEIGHT = "layer.weight"


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_a_tiny_record_is_exact(preset):
    start = {"w": normal(30, 30), "b": normal(30, seed=1)}
    ours, plain = Lab(nodes=2), Lab(nodes=2)
    assert_same_model(ours.run(start, 4, preset=preset), plain.run(start, 4, plain=True))
    assert_same_model(ours.seen[0][-1], plain.seen[0][-1])


def test_a_reply_may_put_another_layer_in_the_same_position():
    model = {"0": normal(80, 80), "1": normal(80, 80, seed=1, scale=0.01)}
    lab = Lab(lambda sent, *_: {"0": sent["1"], "1": sent["0"]})
    reply = exchange(lab.grid(preset="max"), model, [0])[0]
    for name in reply:
        np.testing.assert_allclose(reply[name], lab.replied[0][0][name], rtol=1 / 32)


def test_a_layer_that_is_frozen_late_is_then_sent_finely():
    def train(model, client, call):
        return drift(model, client, call) | ({"late": model["late"]} if call > 3 else {})

    lab = Lab(train)
    start = {**small_model(), "late": normal(200, 250, seed=5, scale=0.1)}
    lab.run(start, 8, FedAvgM(fraction_evaluate=0), preset="max")  # This keeps it on the lattice.
    gaps = [relative_error(lab.seen[0][i]["late"], lab.models[i]["late"]) for i in (3, 7)]
    assert gaps[1] < 1e-4 < 0.01 < gaps[0]


def interleave(count, nodes_of, *, apart=1.0, rounds=6, key_of=lambda i: "arrays"):
    """Train several models in turn. Return their errors as received, by round, and late bytes."""
    models = [
        normal(90, 90, scale=0.1) + normal(90, 90, seed=1 + i, scale=0.1 * apart)
        for i in range(count)
    ]
    app, errors = ClientApp(mods=[fedcomp.compression_mod]), []
    for i in range(count):

        @app.train(f"m{i}")
        def _(message, context, i=i):
            (w,) = message.content[key_of(i)].to_numpy_ndarrays()
            errors.append(relative_error(w, models[i]) ** 0.5)
            w += normal(90, 90, seed=100 + len(errors), scale=0.001)
            return Message(RecordDict({key_of(i): ArrayRecord([w])}), reply_to=message)

    grid = fedcomp.CompressedGrid(Federation(app, max(count, 2)))
    for _ in range(rounds):
        before = grid.traffic.bytes_down
        for i in range(count):
            content = RecordDict({key_of(i): ArrayRecord([models[i]])})
            replies = grid.send_and_receive(
                Message(content, 101 + n, f"train.m{i}") for n in nodes_of(i)
            )
            models[i] = np.mean([r.content[key_of(i)].to_numpy_ndarrays()[0] for r in replies], 0)
    return np.reshape(errors, (rounds, -1)), grid.traffic.bytes_down - before


@pytest.mark.parametrize("nodes_of", [lambda i: [0, 1], lambda i: [i]], ids=["actions", "clusters"])
@pytest.mark.parametrize("apart", [1, 0.1])
def test_models_under_one_name_arrive_as_they_do_under_their_own(nodes_of, apart):
    shared, own = (
        interleave(3, nodes_of, apart=apart, key_of=key) for key in (lambda i: "arrays", str)
    )
    assert shared[0][2:].max() < 2 * own[0].max()
    assert shared[0][:2].max() < 0.04
    assert shared[1] < 1.6 * own[1]


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("swing", [1e-4, 0.02])
def test_a_model_that_swings_between_two_states_never_starts_roughly_again(preset, swing):
    centre, offset = normal(200, 250, scale=0.1), swing * normal(200, 250, seed=1, scale=0.1)
    lab = Lab(lambda sent, client, call: {"w": centre + (-1) ** call * offset})
    lab.run({"w": centre + offset}, 26, preset=preset, seed=0)
    errors = [relative_error(seen["w"], centre) ** 0.5 for seen in lab.seen[0][14:]]
    assert max(errors) < 3 * swing


def test_more_models_than_a_client_has_slots_for_still_arrive_finely():
    assert interleave(11, lambda i: [0], rounds=3)[0].max() < 0.035  # As a first download is.


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_a_record_that_never_changes_is_sent_finely_the_second_time(preset, kind):
    """A teacher does not, nor a body that clients only put their own heads on."""
    grid, model = (lab := Lab(lambda sent, *_: sent)).grid(preset=preset), small_model()
    for task in "train", kind, kind:
        exchange(grid, model, [0], task)
    first, second, third = (found[WEIGHT] for found in lab.seen[0] + lab.evaluated[0])
    assert relative_error(second, model[WEIGHT]) < 1e-4 < relative_error(first, model[WEIGHT])
    assert (second == third).all()


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_rounding_does_not_build_up_when_replies_bypass_the_upload(preset):
    """Under a new name in a new record, a tensor answers nothing, so it travels exactly."""
    start = small_model()[WEIGHT]
    pace = np.where(normal(200, 250, seed=1) > 0, 1e-3, 1e-5).astype(np.float32)
    app = ClientApp(mods=[fedcomp.compression_mod])

    @app.train()
    def train(message, context):
        trained = to_record({"w": message.content["arrays"][WEIGHT].numpy() + pace})
        return Message(RecordDict({"mine": trained, "more": ArrayRecord([pace])}), reply_to=message)

    grid, model = fedcomp.CompressedGrid(Federation(app, 1), preset=preset), start
    for _ in range(40):
        (reply,) = grid.send_and_receive(
            [Message(RecordDict({"arrays": to_record({WEIGHT: model})}), 101, "train")]
        )
        model = reply.content["mine"]["w"].numpy()
    assert np.mean((model - start)[pace < 1e-4]) == pytest.approx(40e-5, rel=0.05)
    assert abs(model - start - 40 * pace).max() < 1e-3


def test_a_stored_model_keeps_its_small_values(command, tmp_path):
    model = {
        "weight": normal(200, 300) * np.exp(normal(300, scale=4)),
        "var": np.exp(normal(9000, scale=9)),
        "table": np.where(normal(80, 80) > 0, normal(80, 80, seed=1), -1e9).astype(np.float32),
        "plain": normal(300, 300, seed=2),
    }
    np.savez(tmp_path / "model.npz", **model)
    said = command("encode", tmp_path / "model.npz", tmp_path / "model.fc").out
    command("decode", tmp_path / "model.fc", tmp_path / "back.npz")
    back = np.load(tmp_path / "back.npz")
    for name in "var", "table":
        np.testing.assert_allclose(back[name], model[name], rtol=1 / 64)
    for column, wanted in zip(back["weight"].T, model["weight"].T, strict=True):
        assert relative_error(column, wanted) < 1e-3
    errors = {name: relative_error(back[name], x) for name, x in model.items()}
    worst = max(errors, key=errors.get)
    assert f"The worst tensor is {worst!r}, with error {errors[worst]:.2g}" in said
    assert (tmp_path / "model.fc").stat().st_size < sum(x.nbytes for x in model.values()) / 3.3


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("spread", [0.1, 0.002])
def test_a_few_lines_far_from_zero_keep_their_detail_and_cost_little(axis, spread):
    """Language models' embeddings have such columns."""
    plain = normal(400, 400, scale=0.1)
    start = plain.copy()
    start[:, :3] = 0.3 + normal(400, 3, seed=1, scale=0.3 * spread)
    ours, even = Lab(), Lab()
    ours.run({"w": start if axis else start.T.copy()}, 5, seed=0)
    even.run({"w": plain}, 5, seed=0)
    seen = ours.seen[0][0]["w"] if axis else ours.seen[0][0]["w"].T
    assert np.std((seen - start)[:, :3]) < 0.02 * np.std(start[:, :3])
    assert 8 * ours.federation.bytes_up / (5 * 3 * start.size) < 1.5
    assert ours.federation.bytes_down < 2 * even.federation.bytes_down
