"""What a sketched reply must spare, though its noise is everywhere else."""

import numpy as np
import pytest

from bare import Bare
from helpers import normal, relative_error

SHAPE = 400, 500
START, UPDATE = normal(*SHAPE, scale=0.1), normal(*SHAPE, seed=1, scale=0.002)


def reply_to(start, update, **options):
    run = Bare(lambda model, *_: {"w": model["w"] + update}, nodes=1, **options)
    return run.exchange({"w": start})[0]["w"], run.bits("up")


def test_a_plain_weight_is_sketched_with_less_noise_than_sparse_rounding_gives():
    reply, bits = reply_to(START, UPDATE, preset="max")
    sparse, _ = reply_to(START, UPDATE, uplink=f"entropy(bits={bits})")
    assert relative_error(reply - START, UPDATE) < relative_error(sparse - START, UPDATE) / 2


def test_the_noise_cancels_in_a_mean():
    run = Bare(lambda model, *_: {"w": model["w"] + UPDATE}, nodes=16, preset="max")
    assert relative_error(run.run({"w": START}, 1)["w"] - START, UPDATE) == pytest.approx(
        relative_error(run.decoded[0][0]["w"] - START, UPDATE) / 16, rel=0.05
    )


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("frozen", [0.01, 0.3, 0.99])
def test_entries_under_a_mask_do_not_move(preset, frozen):
    moves = np.random.default_rng(5).random(SHAPE) > frozen
    reply, _ = reply_to(START, UPDATE * moves, preset=preset)
    assert (reply == START)[~moves].all()
    assert relative_error(reply - START, UPDATE * moves) < (0.08 if preset == "balanced" else 1.6)


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_even_a_few_zeros_stay_zero(preset):
    """A matrix of interactions may have none on its diagonal."""
    moves = np.ones(SHAPE, bool)
    moves[np.arange(50), np.arange(50)] = False
    reply, _ = reply_to(START * moves, UPDATE * moves, preset=preset)
    assert not reply[~moves].any()


def test_untouched_rows_and_columns_cost_nothing_and_do_not_move():
    moves = (normal(400, 1) > -1) & (normal(500, seed=3) > -1)
    reply, bits = reply_to(START, UPDATE * moves)
    assert (reply != START)[moves].mean() > 0.8
    assert (reply == START)[~moves].all()
    assert bits < 1.02 * moves.mean() * reply_to(START, UPDATE)[1]


def test_an_embedding_with_sparse_updates_is_a_weight():
    def train(model, client, call):
        rows = np.random.default_rng([client, call]).random((2000, 1)) < 0.03
        return {"w": model["w"] + rows * normal(2000, 32, seed=[call, client], scale=0.01)}

    (run := Bare(train)).run({"w": normal(2000, 32, scale=0.1)}, 12)
    assert set(run.reasons("w")) == {"WEIGHT"}
    assert run.bits("up") + run.bits("down") < 0.5


@pytest.mark.parametrize("axis", [0, 1])
def test_a_few_lines_far_from_zero_cost_little(axis):
    """Language models' embeddings have such columns."""
    start = START.copy()
    start[:, :3] = 0.3 + normal(400, 3, seed=1, scale=0.03)
    ours, even = Bare(), Bare()
    ours.run({"w": start if axis else start.T.copy()}, 4)
    even.run({"w": START}, 4)
    assert ours.traffic.ratio > 0.9 * even.traffic.ratio


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_a_clamp_holds_from_the_first_reply_though_the_first_model_is_beyond_it(preset):
    run = Bare(lambda model, *_: {"w": np.clip(model["w"] + UPDATE, -0.3, 0.3)}, preset=preset)
    assert abs(run.run({"w": START}, 1)["w"]).max() <= np.float32(0.3)
