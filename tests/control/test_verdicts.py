"""Rules 1, 2, 6 and 7: which treatment a tensor gets, and how a verdict ends."""

from dataclasses import replace

import numpy as np
import pytest

from bare import FEDAVG, AppError, Bare
from fedcomp._control.traits import Aggregation
from fedcomp._session.messages import Task
from fedcomp._tuning import BALANCED, CONTENT, CONTROL, REPLY
from helpers import assert_same_model, drift, energy, normal, pulled, relative_error, small_model
from thresholds import guards

START = {"w": normal(100, 100, scale=0.1)}


def trained(train, rounds, start=START, **options):
    (run := Bare(train, **options)).run(start, rounds)
    return run


def test_each_tensor_has_its_reason():
    others = {
        "REQUESTED": normal(60, 70),
        "NOT_FLOATS": np.arange(900),
        "STRUCTURE": np.cov(normal(40, 90)),
        "TINY": normal(200),
        "DISCRETE": np.sign(normal(60, 70)),
        "FROZEN": normal(60, 70, seed=1),
        "ONE_SIGNED": 1 + abs(normal(60, 70)),
        "SMALL": normal(20, 30),
        "NOT_A_WEIGHT": normal(3000),
        "REPLACED": normal(60, 70, seed=2),
        "WEIGHT": normal(200, 250, scale=0.1),
    }

    def train(model, client, call):
        kept = {name: model[name] for name in ("NOT_FLOATS", "STRUCTURE", "DISCRETE", "FROZEN")}
        return drift(model, client, call) | kept | {"REPLACED": normal(60, 70, seed=[call, 9])}

    run = trained(train, 3, others, exact="REQUESTED")
    assert [run.reasons(name)[-1] for name in others] == list(others)


@pytest.mark.parametrize("aggregation", [None, Aggregation.OTHER])
def test_nothing_is_lossy_unless_it_is_known_to_go_into_a_mean(aggregation):
    traits = replace(FEDAVG, aggregation=aggregation)
    assert set(trained(drift, 3, traits=traits).reasons("w")) == {"NO_MEAN"}
    assert set(trained(drift, 3, traits=traits, aggregation="mean").reasons("w")) == {"WEIGHT"}


@guards(CONTENT, tiny_record=0)
def test_a_tiny_record_is_exact():
    run = trained(drift, 3, {"w": normal(30, 30), "b": normal(30, seed=1)})
    assert_same_model(run.seen[0][-1], run.models[-2])
    assert_same_model(run.decoded[0][-1], run.replied[0][-1])


@guards(BALANCED, tiny_values=0)
def test_a_tiny_tensor_is_exact_beside_a_weight():
    run = trained(drift, 3, small_model())
    assert (run.seen[0][-1]["layer.bias"] == run.models[-2]["layer.bias"]).all()
    assert (run.decoded[0][-1]["layer.bias"] == run.replied[0][-1]["layer.bias"]).all()


def test_a_reply_that_replaces_tensors_and_trains_none_is_exact():
    run = trained(lambda _, client, call: {"w": normal(100, 100, seed=[client, call])}, 3)
    for decoded, replied in zip(run.decoded[1], run.replied[1], strict=True):
        assert_same_model(decoded, replied)
    assert_same_model(run.seen[0][-1], run.models[-2])


@pytest.mark.parametrize("task", [Task.TRAIN, Task.EVALUATE])
def test_a_tensor_that_nobody_changes_arrives_exactly_the_second_time_and_then_for_nothing(task):
    start = {"frozen": normal(100, 100, seed=1), **START}
    run = trained(lambda m, *rest: drift(m, *rest) | {"frozen": m["frozen"]}, 1, start)
    run.exchange(run.models[-1], task=task)
    assert (run.seen[0][-1]["frozen"] == start["frozen"]).all()
    run.exchange(run.models[-1], task=task)
    assert len(run.downloads[0][-1]) < 100


@guards(CONTROL, rounds_to_freeze=1)
def test_layers_that_train_in_turns_are_not_frozen_in_between():
    def train(model, client, call):
        return drift(model, client, call) | {"ab"[call % 2]: model["ab"[call % 2]]}

    run = trained(train, 10, {"a": START["w"], "b": normal(100, 100, seed=1, scale=0.1)})
    assert run.bits("down", slice(4, None)) < 2


@guards(CONTROL, rounds_to_freeze=10**6)
def test_a_layer_that_is_frozen_late_becomes_exact():
    def train(model, client, call):
        return drift(model, client, call) | ({"late": model["late"]} if call > 2 else {})

    run = trained(train, 9, {**START, "late": normal(100, 100, seed=5, scale=0.1)})
    assert relative_error(run.seen[0][-1]["late"], run.models[-2]["late"]) < 1e-12


@guards(CONTROL, solved_response=10, exact_rounds=0)
def test_a_tensor_that_clients_solve_becomes_exact():
    run = trained(pulled(START, 1), 5)
    assert_same_model(run.seen[0][-1], run.models[-2])


@guards(CONTROL, exact_rounds=10**6)
def test_it_earns_its_noise_again_once_it_is_trained():
    solve = pulled(START, 1)
    run = trained(lambda m, node, call: (solve if call < 6 else drift)(m, node, call), 36)
    assert "SOLVED" in run.reasons("w")
    assert run.bits("up") + run.bits("down") < 4


@guards(CONTROL, telling_error=0)
def test_undoing_an_error_that_is_far_below_the_move_is_not_taken_for_solving():
    def train(model, client, call):
        step = normal(300, 300, seed=call, scale=0.002)
        return {"w": model["w"] + step - (model["w"] - run.models[-1]["w"])}

    run = Bare(train, traits=replace(FEDAVG, aggregation=Aggregation.OTHER))
    run.run({"w": normal(300, 300, scale=0.1)}, 10)
    assert "SOLVED" not in run.reasons("w")


def test_a_sum_of_what_clients_are_sent_does_not_keep_the_first_downloads_error():
    """Each client's variate adds up the differences between its goal and the models it gets."""
    goal, sums = START["w"] + normal(100, 100, seed=1, scale=0.01), {}

    def train(model, client, call):
        before, sums[client] = sums.get(client, 0), model["w"] - goal
        return {"w": model["w"] - np.float32(0.1) * sums[client] + 0.8 * (sums[client] - before)}

    run = trained(train, 60)
    assert relative_error(run.models[-1]["w"], goal) < 1e-6


@guards(REPLY, undoing=1e9)
def test_undoing_the_first_downloads_error_leaves_the_model_as_it_was():
    run = trained(lambda *_: {"w": START["w"] + np.float32(1e-6)}, 1)
    assert energy(run.models[-1]["w"] - START["w"]) < 1e-11


@pytest.mark.parametrize("fails_by", ["error", "no change"])
def test_an_app_that_needs_the_exact_model_gets_it_and_loses_no_round(fails_by, caplog):
    def train(model, client, call):
        if (model["w"] == run.models[-1]["w"]).all():
            return drift(model, client, call)
        if fails_by == "error":
            raise AppError("wrong hash")
        return model

    (run := Bare(train)).run(START, 6)
    assert all(energy(x) > 1e-6 for x in np.diff([model["w"] for model in run.models], axis=0))
    assert len(run.seen[0]) == 6 + 2
    assert caplog.text.count("travels exactly from now on") == 1


def test_a_strategy_that_rejects_every_reply_gets_an_exact_round():
    run = Bare()
    for _ in range(2):
        run.exchange(START)
    assert_same_model(run.decoded[0][1], run.replied[0][1])


def test_once_rounding_has_worked_an_error_is_the_apps_own():
    def train(model, client, call):
        if call == 3:
            raise AppError("out of memory")
        return drift(model, client, call)

    assert len(trained(train, 4).seen[0]) == 4


UPSETS = {
    "a round that changes nothing": lambda m, node, call: m if call == 6 else drift(m, node, call),
    "a first round of errors": lambda m, node, call: fail() if call == 1 else drift(m, node, call),
    "a warm-up from zero": lambda m, node, call: {
        "w": m["w"] + min((call - 1) / 4, 1) * (drift(m, node, call)["w"] - m["w"])
    },
    "one wild reply": lambda m, node, call: drift(
        {"w": m["w"] + (node == 0 and call == 6) * normal(200, 250, seed=7, scale=0.3)}, node, call
    ),
}


def fail():
    raise AppError("no data yet")


@pytest.mark.parametrize("upset", UPSETS)
def test_the_rate_returns_a_few_rounds_after_an_upset(upset):
    start = {"w": normal(200, 250, scale=0.1)}
    usual, run = (trained(train, 20, start) for train in (drift, UPSETS[upset]))
    for way in "up", "down":  # Steps are powers of two apart, so two runs may settle differently.
        assert run.bits(way, slice(-6, None)) < 1.6 * usual.bits(way, slice(-6, None))


def test_a_tensor_that_clients_reshape_becomes_exact():
    def train(model, client, call):
        grown = {"w": np.vstack([model["w"], normal(call, 100, scale=1e-4)])}
        return drift(grown, client, call)

    run = trained(train, 4)
    assert run.reasons("w") == ["WEIGHT", *["SOLVED"] * 3]
