"""Several models under one record's name, and one model that only looks like several."""

import numpy as np
import pytest

from bare import Bare, mean
from fedcomp._tuning import MATCH
from helpers import drift, normal, relative_error
from thresholds import guards

SHAPE = 120, 120


def in_turn(count, nodes_of, action_of=lambda i: "", *, apart=1.0, rounds=8):
    """Train several models in turn. Return their worst error as received, and the late bits."""
    base = normal(*SHAPE, scale=0.1)
    models = [{"w": base + normal(*SHAPE, seed=1 + i, scale=0.1 * apart)} for i in range(count)]
    run, errors = Bare(nodes=max(count, 2)), []
    for _ in range(rounds):
        for i, model in enumerate(models):
            replies = run.exchange(model, nodes_of(i), handler=f"train.{action_of(i)}")
            errors.append(relative_error(run.seen[nodes_of(i)[0]][-1]["w"], model["w"]) ** 0.5)
            models[i] = mean(list(replies.values()))
    return run, max(errors), run.bits("down", slice(-count, None))


@pytest.mark.parametrize("nodes_of", [lambda i: [0, 1], lambda i: [i]], ids=["shared", "clusters"])
@pytest.mark.parametrize("apart", [1, 0.3])
def test_models_that_take_turns_each_come_to_cost_what_one_does(nodes_of, apart):
    _, error, bits = in_turn(3, nodes_of, apart=apart)
    assert error < 0.08
    assert bits < 2


@guards(MATCH, nearer=1e9)
def test_a_model_that_comes_back_gets_a_slot_of_its_own():
    assert len(in_turn(2, lambda i: [0, 1], rounds=3)[0].storages[0]) == 2


@guards(MATCH, far=2)
def test_a_far_model_under_a_new_action_is_its_own_from_the_start():
    run, _, _ = in_turn(2, lambda i: [0, 1], str, apart=9, rounds=2)
    assert set(run.reasons("w")) == {"WEIGHT"}


def test_more_models_than_a_client_has_slots_for_still_arrive_closely():
    assert in_turn(11, lambda i: [0], rounds=3)[1] < 0.08


@guards(MATCH, same=0)
def test_a_model_that_wavers_at_its_optimum_stays_one_model():
    centre, offset = normal(*SHAPE, scale=0.1), normal(*SHAPE, seed=1, scale=1e-5)
    run = Bare(drift)
    for index in range(12):
        run.exchange({"w": centre + np.float32((-1) ** index) * offset})
    assert len(run.storages[0]) == 1
