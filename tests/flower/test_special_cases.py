"""Tensors that change places or swing, stored models, and replies that bypass the mod's upload."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

import fedcomp
from fedcomp._flower.records import to_record
from fedcomp.testing import Federation
from helpers import normal, relative_error, small_model
from lab import Lab, exchange

WEIGHT = "layer.weight"


def test_a_reply_may_put_another_layer_in_the_same_position():
    model = {"0": normal(80, 80), "1": normal(80, 80, seed=1, scale=0.01)}
    lab = Lab(lambda sent, *_: {"0": sent["1"], "1": sent["0"]})
    reply = exchange(lab.grid(preset="max"), model, [0])[0]
    for name in reply:
        np.testing.assert_allclose(reply[name], lab.replied[0][0][name], rtol=1 / 32)


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("swing", [1e-4, 0.02])
def test_a_model_that_swings_between_two_states_never_starts_roughly_again(preset, swing):
    centre, offset = normal(200, 250, scale=0.1), swing * normal(200, 250, seed=1, scale=0.1)
    lab = Lab(lambda sent, client, call: {"w": centre + (-1) ** call * offset})
    lab.run({"w": centre + offset}, 26, preset=preset, seed=0)
    errors = [relative_error(seen["w"], centre) ** 0.5 for seen in lab.seen[0][14:]]
    assert max(errors) < 3 * swing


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
