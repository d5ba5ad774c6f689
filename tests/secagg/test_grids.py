"""How the grids of a secure sum follow the controller's plan and the earlier sums."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from sums import Sums

import fedcomp
from fedcomp._compressors.base import RAW
from fedcomp._content.weights import examine
from fedcomp._control.plan import Conditions, Noise, Reason, RoundPlan, TensorPlan
from fedcomp._secagg import marks
from fedcomp._secagg.plan import read_plan, write_plan
from fedcomp._tuning import BALANCED, SECAGG
from fedcomp._wire.fields import PayloadError
from helpers import normal, relative_error
from thresholds import guards

SHAPE = 200, 250
MODEL = {"w": normal(*SHAPE)}


def earned(noise, model=MODEL, move=0.0, **options):
    """Return sums for a model whose matrices have earned this noise."""
    plans = {
        name: TensorPlan(
            Reason.FROZEN,
            Reason.WEIGHT if x.ndim > 1 else Reason.SMALL,
            examine(x),
            noise=Noise(most=noise),
            move_energy=move,
        )
        for name, x in model.items()
    }
    return Sums(model, RoundPlan(Conditions(reply_noise=noise), plans, 6), **options)


def updates(turn=0, scale=0.01, mask=1, clients=10):
    return [{"w": mask * normal(*SHAPE, seed=[turn, c], scale=scale)} for c in range(clients)]


def mean(found, weights=None):
    return np.average([update["w"] for update in found], 0, weights)


HALF = normal(*SHAPE, seed=5) > 0


@guards(SECAGG, headroom=1)
def test_a_coarse_grid_holds_a_change_that_is_half_as_large_again_as_the_last():
    sums = earned(0.5)
    for _ in range(2):
        sums.round([{"w": 0.01 * HALF}])
    assert 0.015 < sums.plan.norms[0] < 0.03


@guards(SECAGG, weight_memory=0)
def test_a_heavy_client_that_skips_rounds_still_fits_when_it_comes_back():
    sums = earned(0.5)
    for weight in 500, 1, 1, 1, 1, 1:
        sums.round(updates(clients=1), [weight])
    assert sums.plan.unit > 400


@guards(SECAGG, weight_memory=1)
def test_one_that_never_comes_back_is_forgotten():
    sums = earned(0.5, {"w": normal(9, 9)})
    for weight in 500, *[1] * 200:
        sums.round([{"w": normal(9, 9) / 100}], [weight])
    assert sums.plan.unit < 20


@guards(SECAGG, noise_of_8_bits=0, still_share=1)
@guards(BALANCED, summed_bits=8)
def test_a_masked_weight_keeps_its_still_entries_and_takes_more_bits_for_less_noise():
    bits = []
    for sums in map(earned, (3.5, 0.5, 0.001)):
        for turn in range(2):
            assert not sums.round(updates(turn, mask=HALF))["w"][~HALF].any()
        bits.append(round(sums.bits))
    assert bits == [2, 13, 21]


@guards(SECAGG, rounding_share=1)
@pytest.mark.parametrize(("noise", "bits"), [(3, 2.2), (1, 4.1), (10, 0.9)])
def test_a_mixed_mean_covers_every_value_without_bias_at_the_noise_that_was_earned(noise, bits):
    sums = earned(noise)
    for turn in range(4):
        found, true = sums.round(sent := updates(turn))["w"], mean(sent)
    assert np.count_nonzero(found) > 0.995 * found.size
    assert np.vdot(found, true) / np.vdot(true, true) == pytest.approx(1, abs=0.05)
    assert relative_error(found, true) == pytest.approx(noise, rel=0.1)
    assert sums.bits < bits


def test_updates_that_cancel_wrap_around_on_the_clients_and_not_in_the_sum():
    sums, large = earned(0.01), normal(*SHAPE, seed=99, scale=0.5)
    for turn in range(3):
        first, second = updates(turn, scale=1e-3, clients=2)
        found = sums.round([{"w": first["w"] + large}, {"w": second["w"] - large}])["w"]
    assert relative_error(found, mean([first, second])) < 0.015
    assert sums.bits < 9


def test_one_huge_entry_arrives():
    sums, sent = earned(0.1), updates(1)
    sums.round(updates())
    sent[0]["w"][7, 9] += 20
    assert sums.round(sent)["w"][7, 9] == pytest.approx(2, rel=0.05)


def test_a_node_that_is_far_heavier_than_the_last_rounds_is_expected():
    sums = earned(1)
    sums.round(updates(clients=4), [1000, 1, 1, 1])
    for nodes, weights in ([1, 2], [1, 1]), ([1, 3], [1, 1]), ([0, 1], [1000, 1]):
        found = sums.round(sent := updates(nodes[1], clients=2), weights, nodes)["w"]
        assert relative_error(found, mean(sent, weights)) < 1.3


@guards(SECAGG, reach=4)
def test_a_mean_that_triples_still_fits():
    sums = earned(3)
    for turn, scale in enumerate([0.01, 0.01, 0.03]):
        found, true = sums.round(sent := updates(turn, scale))["w"], mean(sent)
    assert np.vdot(found, true) / np.vdot(true, true) == pytest.approx(1, abs=0.03)


def test_one_that_does_not_fit_is_left_out_and_the_next_such_leap_arrives():
    sums, arrived = earned(3), []
    for turn, scale in enumerate([0.01, 0.01, 0.3, 0.01, 0.01, 0.3]):
        found, true = sums.round(sent := updates(turn, scale))["w"], mean(sent)
        arrived.append(round(np.vdot(found, true) / np.vdot(true, true), 1))
        assert sums.total.has_wrapped == (turn == 2) == (not found.any())
    assert arrived == [1, 1, 0, 1, 1, 1]


def test_rows_that_nobody_changes_stay_as_they_are_in_a_mixed_weight():
    sums = earned(3)
    for turn in range(3):
        rows = normal(200, 1, seed=[7, turn]) > 0
        found = sums.round(updates(turn, mask=rows))["w"]
        assert not found[~rows[:, 0]].any()
        assert found[rows[:, 0]].any(1).all()
    assert sums.plan.mixed


def test_a_few_pruned_zeros_survive():
    is_kept = normal(*SHAPE, seed=8) > -2
    sums = earned(3, {"w": MODEL["w"] * is_kept})
    for turn in range(3):
        assert not sums.round(updates(turn, mask=is_kept))["w"][~is_kept].any()


def test_marks_do_not_count_the_clients():
    """A row's total is uniform whether one client changed it or all did."""
    each = [marks.write(x["w"].reshape(-1), SHAPE, seed=0) for x in updates()]
    for totals in each[0], sum(each) % 2**marks.WIDTH:
        assert np.histogram(totals, 4, (0, 2**marks.WIDTH))[0].min() > len(totals) / 5


def length(update):
    return np.sqrt(sum(np.sum(np.square(x, dtype=float)) for x in update.values()))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(("weight", "max_weight"), [(1, 1), (1, 1000), (600, 1000), (600, 1)])
@pytest.mark.parametrize("move", [0, 1])
def test_under_clipping_one_client_moves_the_sum_by_no_more_than_the_norm(
    dtype, weight, max_weight, move
):
    model = {"w": normal(60, 70).astype(dtype), "b": normal(70).astype(dtype)}

    def total(own):
        others = [{n: normal(*x.shape, seed=c) for n, x in model.items()} for c in (1, 2)]
        sums = earned(0.033, model, move, norm=0.5, max_weight=max_weight)
        sums.round([own, *others], [weight] * 3)
        return sums.total.model

    without = total({name: 0 * x for name, x in model.items()})
    for change in (
        lambda x: normal(*x.shape, seed=1),  # As another client's, so that the totals are largest.
        lambda x: normal(*x.shape, seed=9) * 0.5 / 4270**0.5,
        lambda x: 9.0 * (x == x.max()),
        lambda x: np.full(x.shape, 1e3) * (x.ndim == 1),
        lambda x: np.full(x.shape, 1e3) * (x.ndim == 2),
    ):
        found = total({name: change(x) for name, x in model.items()})
        assert 0.45 < 3 * length({name: found[name] - without[name] for name in model}) <= 0.5


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_under_clipping_the_mean_arrives_even_if_it_is_far_within_the_norm(scale):
    sent = updates(scale=0.01 * scale)
    sums = earned(0.033, MODEL, np.mean(mean(sent) ** 2), norm=2.3, max_weight=1)
    found, true = sums.round(sent, [1] * 10)["w"], mean(sent)
    assert np.vdot(found, true) / np.vdot(true, true) > 0.97
    assert relative_error(found, true) < 0.05
    assert sums.bits < (7.1 if scale == 1 else 18.1)


def test_a_client_refuses_a_plan_that_would_lengthen_its_clipped_update():
    sums = earned(3)
    for turn in range(2):
        sums.round(updates(turn))
    plan = dataclasses.replace(sums.plan, clipping_norm=1.0, watched=())
    with pytest.raises(PayloadError, match="lengthen"):
        read_plan(write_plan(plan, None), plan.shapes)


def summed(uplink, sent, weights, rounds):
    model = {name: normal(*x.shape, seed=77, scale=9) for name, x in sent[0].items()}
    sums = Sums(model, uplink=uplink and fedcomp.from_spec(uplink), downlink=RAW)
    found = [sums.round(sent, weights) for _ in range(rounds)]
    return {name: np.mean([update[name] for update in found], 0) for name in model}


@pytest.mark.parametrize("clients", [2, 9, 1000, 1100])
def test_no_cohort_overflows_even_when_every_integer_is_at_its_limit(clients):
    update = {"weight": np.sign(normal(32, 32)), "bias": np.float32([1e5, -1e5, 1e-5])}
    found = summed("qsgd_max_norm(3, norm=1)", [update] * clients, [1000] * clients, 2)
    for name in update:
        np.testing.assert_allclose(found[name], update[name], rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("uplink", "error"),
    [
        (None, 0.03),
        ("nuqsgd_max_norm", 0.01),
        ("qsgd_max_norm_biased", 0.01),
        ("qsgdbp_all_reduce(2)", 0.03),
        ("feedback(inner=global_rand_k_max_norm(4, k=256))", 0.01),
    ],
)
def test_summable_methods_give_the_weighted_mean(uplink, error):
    updates, weights = [{"weight": normal(32, 32, seed=c)} for c in range(4)], [10, 200, 0, 3000]
    expected = np.average([update["weight"] for update in updates], 0, weights)
    assert relative_error(summed(uplink, updates, weights, 60)["weight"], expected) < error
