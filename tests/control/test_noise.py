"""Rule 3: the noise that a run really has follows its response, within the preset's limits."""

import math
from dataclasses import replace

import numpy as np
import pytest

from bare import FEDAVG, Bare, mean
from fedcomp._control.traits import Aggregation, Clipping
from fedcomp._tuning import BALANCED, CONTROL, MAX, REPLY
from helpers import drift, energy, normal, pulled
from thresholds import changed, guards

START = {"w": normal(300, 300, scale=0.1)}
PACE = 0.002


def trained(train, rounds=8, start=START, **options):
    (run := Bare(train, **options)).run(start, rounds)
    return run


def update_and_noise(run, index, node=0):
    update = run.replied[node][index]["w"] - run.seen[node][index]["w"]
    before = run.models[:-1][index]["w"]
    return update, run.decoded[node][index]["w"] - before - update


def reply_noise(run, index=-1):
    """Return one reply's noise over its energy."""
    update, noise = update_and_noise(run, index)
    return energy(noise) / energy(update)


def noise_in_move(run):
    """Return the last round's N / E for the uplink."""
    found = [update_and_noise(run, -1, node) for node in run.replied]
    update, noise = np.average(found, 0, run.weights)
    return energy(noise) / energy(update)


def download_error(run, index=-1):
    return energy(run.seen[0][index]["w"] - run.models[:-1][index]["w"])


@guards(BALANCED, uplink_undone=1, downlink_undone=1)
def test_a_stiff_model_keeps_its_undone_shares():
    run = trained(pulled(START, 0.05, PACE))
    assert 0.001 < 0.05 * noise_in_move(run) < 0.005
    assert 0.004 < 0.05 * download_error(run) / PACE**2 < 0.05  # A step may be 1.7 times off.


@guards(BALANCED, uplink_noise=100, downlink_noise=1e4)
def test_noise_is_limited_however_small_the_response():
    start = {"w": normal(700, 700, scale=0.1)}
    run = trained(pulled(start, 0, 1e-4), 6, start, nodes=1)
    assert 1.5 < noise_in_move(run) < 3.4
    assert 10 < download_error(run) / 1e-4**2 < 150


@guards(BALANCED, reply_noise=100)
def test_many_clients_do_not_drown_each_reply():
    assert 3 < reply_noise(trained(pulled(START, 0), 4, nodes=12)) < 4.5


@guards(BALANCED, trial_noise=1, first_step=1)
def test_the_first_round_is_careful():
    run = trained(drift, 1)
    assert reply_noise(run) == pytest.approx(1 / 16, rel=0.1)
    assert download_error(run) ** 0.5 < 0.035 * 0.1


@guards(BALANCED, largest_step=10)
def test_a_model_that_moves_fast_still_arrives_recognisably():
    assert download_error(trained(pulled(START, 0.002, 0.01), 6)) ** 0.5 < 0.09 * 0.1


@guards(MAX, soft_response=0)
def test_a_coarser_step_is_earned_by_a_response_near_zero():
    start = {"w": normal(700, 700, scale=0.1)}
    stiff, soft = (trained(pulled(start, s, 0.003), 6, start, preset="max") for s in (0.003, 0))
    assert download_error(soft) > 3 * download_error(stiff)


def test_a_large_model_earns_its_noise_sooner_than_a_small_one():
    small = {"w": normal(40, 40, scale=0.1)}
    assert reply_noise(trained(drift, 3)) > 3 * reply_noise(trained(drift, 3, small))


def test_max_has_more_noise_and_fewer_bytes_in_both_directions():
    balanced, most = (trained(pulled(START, 0.01), preset=name) for name in ("balanced", "max"))
    assert noise_in_move(most) > 2 * noise_in_move(balanced)
    assert most.bits("up") < 0.7 * balanced.bits("up")
    assert most.bits("down") < 0.8 * balanced.bits("down")


def test_the_number_of_clients_goes_by_their_weights():
    even, uneven = (
        trained(pulled(START, 0.02), nodes=8, weights=[first] + [1] * 7) for first in (1, 1000)
    )
    assert noise_in_move(uneven) == pytest.approx(noise_in_move(even), rel=0.25)
    assert reply_noise(even) > 6 * reply_noise(uneven)


@guards(CONTROL, cancelling_noise=0)
def test_updates_that_cancel_do_not_make_replies_dear():
    def train(model, client, call):
        own = (-1) ** client * normal(300, 300, seed=[call, 1], scale=0.01)
        return {"w": model["w"] + own + normal(300, 300, seed=call, scale=1e-4)}

    assert trained(train, 8, nodes=4).bits("up", slice(3, None)) < 1.5


@guards(CONTROL, adaptive_share=1)
def test_an_adaptive_optimiser_gets_less_noise_over_each_update():
    momentum = replace(FEDAVG, has_momentum=True)
    plain, adaptive = (
        trained(pulled(START, 0.01), traits=replace(momentum, is_adaptive=x)) for x in (False, True)
    )
    assert reply_noise(plain) == pytest.approx(0.3, rel=0.25)
    assert reply_noise(adaptive) < reply_noise(plain) / 2


@guards(CONTROL, robust_noise=0.1)
def test_a_median_gets_four_bits():
    run = trained(drift, 4, traits=replace(FEDAVG, aggregation=Aggregation.ROBUST))
    assert 3.7 < run.bits("up") < 4.2
    assert reply_noise(run) < 0.007


@guards(BALANCED, clipped_noise=1)
def test_clipping_on_the_clients_would_shrink_an_update_by_under_two_percent():
    run = trained(drift, 4, traits=replace(FEDAVG, clipping=Clipping.CLIENTS))
    assert 1.01 < math.sqrt(1 + reply_noise(run)) < 1.02


@guards(REPLY, noise_over_variance=100)
def test_noise_is_never_so_large_that_the_range_would_cut_it_off():
    run = trained(pulled(START, 0, 0.07), 1, preset="max", nodes=1)
    assert energy(update_and_noise(run, 0)[1]) < 0.28 * run.replied[0][0]["w"].var()


@guards(REPLY, least_noise=0)
def test_a_reply_gets_no_more_noise_than_was_named_however_little_that_is():
    for noise in 2.0**-25, 2.0**-60:
        with changed(BALANCED, trial_noise=noise):
            assert reply_noise(trained(drift, 1, {"w": START["w"].astype(float)})) < 1.1 * noise


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_a_convex_problem_converges_as_without_compression(preset, rate):
    goals, weights = [normal(50, 60) + normal(50, 60, seed=1 + i) for i in range(3)], [1, 4, 7]

    def descend(model, client, call):
        return {"w": model["w"] - np.float32(rate) * (model["w"] - goals[client])}

    best = np.average(goals, 0, weights)
    plain = start = {"w": (best + normal(50, 60, seed=9, scale=0.1)).astype(np.float32)}
    for _ in range(rounds := round(6 / rate)):
        plain = mean([descend(plain, client, 0) for client in range(3)], weights)
    run = trained(descend, rounds, start, weights=weights, preset=preset)
    slack = {"balanced": 3, "max": 8}[preset]  # The first replies under max are rough.
    assert energy(run.models[-1]["w"] - best) < slack * energy(plain["w"] - best)


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("rate", [0.05, 0.3, 1])
def test_a_float64_model_that_starts_at_its_optimum_only_gets_nearer(preset, rate):
    best = normal(60, 70, dtype=np.float64)
    start = {"w": best + np.random.default_rng(1).uniform(-2e-8, 2e-8, best.shape)}

    def descend(model, client, call):
        return {"w": model["w"] - rate * (model["w"] - best)}

    run = trained(descend, 20, start, preset=preset)
    distances = [energy(model["w"] - best) ** 0.5 for model in run.models]
    assert max(distances) < 1.5 * distances[0]
    assert distances[-1] < max(2 * (1 - rate) ** 18, 1e-6) * distances[0]


def test_only_the_stiff_tensor_of_a_model_is_refined():
    start = {"w": START["w"], "soft": normal(300, 300, seed=1, scale=0.1)}
    stiff = pulled(start, 0.1)
    run = trained(lambda m, *rest: drift(m, *rest) | {"w": stiff(m, *rest)["w"]}, start=start)
    plans = run.plans[-1].tensors
    assert plans["soft"].step > 3 * plans["w"].step
    assert plans["soft"].noise.level > 2 * plans["w"].noise.level
