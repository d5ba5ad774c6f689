"""What a download costs as values waver, steps change, and clients fall behind."""

import numpy as np
import pytest

from bare import Bare
from fedcomp._content.weights import examine
from fedcomp._control.levels import _settled
from fedcomp._control.plan import Conditions, Reason, RoundPlan, TensorPlan
from fedcomp._downlink.changes import cost
from fedcomp._downlink.checkpoints import Checkpoint
from fedcomp._downlink.publication import Inventory
from fedcomp._downlink.publisher import Publisher
from fedcomp._tuning import CONTENT, CONTROL
from helpers import drift, energy, normal, pulled, relative_error
from thresholds import guards

START = normal(300, 300, scale=0.1) * np.exp(normal(300, 1, seed=1, scale=0.2))


def walk(steps, pace):
    publisher, x, found = Publisher(), START, []
    for index, step in enumerate(steps):
        x = x + normal(*x.shape, seed=index + 2, scale=pace)
        plan = TensorPlan(Reason.WEIGHT, Reason.WEIGHT, examine(x), step)
        found.append(publisher.publish({"w": x}, RoundPlan(Conditions(), {"w": plan}, 10), {}))
    return found


def bits(publication, held=None):
    (route,) = publication.route(Inventory(held and held.digest)).tensors
    return 8 * sum(map(cost, route)) / START.size


def test_a_coarser_step_costs_little():
    *_, before, usual, coarser = walk([2**-7] * 3 + [2**-6], 0.001)
    assert bits(coarser, usual) < bits(usual, before)


@pytest.mark.parametrize("steps", [[0.2, 0.05] * 6, [0.01, 0.3, 0.01, 0.24], [0.24] * 30])
def test_a_stale_client_never_pays_more_than_a_new_one(steps):
    *earlier, last = walk(steps, 0.02)
    assert max(bits(last, held) for held in earlier) <= bits(last)


@guards(CONTROL, lag_in_moves=0, lag_in_steps=0)
def test_values_that_waver_are_not_sent_again_and_again():
    (run := Bare(pulled({"w": START}, 0, 0.002))).run({"w": START}, 12)
    step = run.plans[-1].tensors["w"].step
    assert run.bits("down") < 0.5
    assert energy(run.seen[0][-1]["w"] - run.models[-2]["w"]) < 1.15 * step**2 / 12


@guards(CONTROL, movement_memory=0)
def test_the_step_holds_while_the_movement_wavers():
    def train(model, client, call):
        return pulled({"w": START}, 0.02, 0.001 * (1 if call % 6 else 3))(model, client, call)

    (run := Bare(train)).run({"w": START}, 18)
    assert len({plan.tensors["w"].step for plan in run.plans[6:]}) == 1


def test_the_step_follows_a_falling_learning_rate():
    def train(model, client, call):
        return pulled({"w": START}, 0, 0.002 * 0.6**call)(model, client, call)

    (run := Bare(train)).run({"w": START}, 12)
    move = energy(run.models[-1]["w"] - run.models[-2]["w"])
    assert energy(run.seen[0][-1]["w"] - run.models[-2]["w"]) < 400 * move


@guards(CONTENT, harmless_step=1)
def test_a_first_download_from_a_checkpoint_is_free_and_close():
    start = {"w": normal(1024, 1024, scale=0.1)}
    run = Bare(drift, nodes=1)
    run.checkpoint = Checkpoint(lambda: start)
    run.run(start, 1)
    assert run.traffic.bytes_down < 300
    assert relative_error(run.seen[0][0]["w"], start["w"]) < 2e-5


@guards(CONTROL, step_slack=1)
def test_a_step_that_is_off_by_half_stays():
    assert _settled(1.5 * 2**-7, 2**-7) == _settled(2**-7 / 1.5, 2**-7) == 2**-7
    assert _settled(3.5 * 2**-7, 2**-7) == 2**-5


@guards(CONTROL, forced_step=100)
def test_however_low_a_fixed_rate_is_the_model_arrives_recognisably():
    (run := Bare(downlink="entropy(bits=0.01)")).run({"w": START}, 4)
    assert relative_error(run.seen[0][-1]["w"], run.models[-2]["w"]) < 0.4
