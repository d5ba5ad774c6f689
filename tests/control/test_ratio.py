"""The rate controllers and what they measure, on made-up statistics."""

import numpy as np
import pytest
from fedcomp._rate.noise import NoiseMeter
from fedcomp._rate.preset_controller import PresetController
from fedcomp._rate.presets import BALANCED, MAX
from fedcomp._rate.ratio import RatioController
from fedcomp._rate.statistics import DownloadStats, NoiseCost, RoundStats, UpdateStats
from fedcomp._uplink.aggregation import MeanCheck

from fedcomp._traffic import Traffic

VALUES = 10**6
FREE = NoiseCost(stiffness=0, signal=1e-7, at_most=1e-6)
UNKNOWN = NoiseCost(stiffness=0, signal=1e-7)


def tensor(update=1e-3, weight=0.1, values=VALUES):
    energy = 2 * update**2
    return UpdateStats(values, 10, weight, 2 * weight**2, update, energy, energy, energy / 4)


def plan_after(rounds=5, cohort=10, preset=BALANCED, downloads=(), cost=FREE, drawn=(), **tensors):
    controller = PresetController(preset)
    for _ in range(rounds):
        controller.observe(
            RoundStats(cohort, tensors or {"w": tensor()}, downloads, (), {"w": cost}, drawn)
        )
    return controller.plan()


def test_max_plans_fewer_bits_in_both_directions():
    balanced, most = plan_after(), plan_after(preset=MAX)
    assert most.noise > 4 * balanced.noise
    assert most.uplink.bits < balanced.uplink.bits / 3
    assert most.downlink.bits < balanced.downlink.bits / 3


def test_more_clients_need_fewer_bits_each():
    few, many = (plan_after(cohort=cohort, cost=UNKNOWN) for cohort in (4, 16))
    assert many.noise == pytest.approx(4 * few.noise)
    assert many.uplink.bits < 0.6 * few.uplink.bits


@pytest.mark.parametrize("preset", [BALANCED, MAX])
def test_noise_rises_on_evidence_of_no_harm_and_falls_to_a_share_of_measured_harm(preset):
    assert (
        plan_after(4, 4, preset, cost=FREE).noise > 2 * plan_after(4, 4, preset, cost=UNKNOWN).noise
    )
    shares = []
    for stiffness in 0.002, 0.02:
        cost = NoiseCost(stiffness, 1e-7, stiffness)
        noise = plan_after(preset=preset, cost=cost).noise * tensor().energy / 10
        shares.append(cost.undone_share(noise))
    assert preset.trained.up / 2 < shares[0] == pytest.approx(shares[1])
    assert shares[0] <= preset.trained.up


def test_a_model_that_moves_fast_for_its_size_needs_more_at_any_scale():
    fast = plan_after(w=tensor(update=0.05))
    assert fast.uplink.bits > 2 * plan_after().uplink.bits
    assert plan_after(w=tensor(update=5e4, weight=1e5)).uplink == fast.uplink


def test_a_few_statistics_that_move_far_do_not_set_the_rate():
    assert plan_after(w=tensor(), mean=tensor(update=50, values=99)).uplink == plan_after().uplink


def test_only_a_tensor_whose_undone_share_is_too_high_is_refined_and_then_to_the_limit():
    assert not plan_after().noise_limits
    stiff = NoiseCost(stiffness=0.02, signal=1e-7)
    plan = plan_after(cost=stiff, w=tensor(), other=tensor())
    assert list(plan.noise_limits) == ["w"]
    noise = plan.noise_limits["w"] * tensor().energy / 10
    assert stiff.undone_share(noise) == pytest.approx(BALANCED.trained.up)
    error = plan.downlink.tensors["w"].error
    assert stiff.undone_share(error**2) == pytest.approx(BALANCED.trained.down)
    assert plan_after(cost=stiff, drawn=["w"]).noise_limits["w"] > 2 * plan.noise_limits["w"]


def test_a_run_that_has_converged_is_exact():
    plan = plan_after(cost=NoiseCost(stiffness=0.5, signal=0))
    assert plan.noise_limits["w"] == plan.downlink.tensors["w"].error == 0


def test_stiffness_counts_once_it_stands_out_and_lasts_until_it_is_ruled_out():
    meter = NoiseMeter()

    def after(rounds, stiffness, error):
        stats = tensor()._replace(stiffness=stiffness, stiffness_variance=error**2)
        return [meter.update({"w": stats})["w"].stiffness for _ in range(rounds)][-1]

    assert after(1, 0.01, error=0.005) == 0
    assert after(9, 0.01, error=0.005) == pytest.approx(0.01)
    assert after(100, 0, error=10) == pytest.approx(0.01, rel=0.1)
    assert after(30, 0, error=0.001) < 0.001


def test_a_move_that_is_no_mean_gets_one_fine_round_until_it_becomes_a_habit():
    controller, rates = PresetController(BALANCED), []
    for is_mean in True, False, True, False, True, False, True, True:
        controller.observe(RoundStats(10, {"w": tensor()._replace(is_mean=is_mean)}))
        rates.append(controller.plan().uplink.bits)
    assert [rate >= 4 for rate in rates] == [False, True, False, True, False, True, True, True]


def test_only_a_soft_random_start_may_be_published_roughly():
    soft, firmer = (MAX.shares(stiffness, is_drawn=True) for stiffness in (0.001, 0.02))
    trained = MAX.shares(0.001, is_drawn=False)
    assert soft.down > 10 * trained.down
    assert firmer.down == MAX.drawn.down
    assert firmer.up > trained.up


def test_stale_clients_get_coarser_steps():
    stale = plan_after(30, downloads=[DownloadStats(0.1, 10)]).downlink
    assert stale.stretch > 1.3 * plan_after(30, downloads=[DownloadStats(0.1, 1)]).downlink.stretch


@pytest.mark.parametrize("ratio", [10, 100, 400])
@pytest.mark.parametrize("markup", [0.7, 2])
def test_a_ratio_is_met_though_downloads_do_not_cost_what_was_planned(ratio, markup):
    controller, rounds = RatioController(ratio, 100), []
    for index in range(100):
        controller.observe(RoundStats(10, traffic=rounds))
        plan = controller.plan()
        down = plan.downlink.bits * markup if index else 2
        sizes = (int(VALUES * bits / 8) for bits in (plan.uplink.bits, down, 32, 32))
        rounds.append(Traffic(*sizes))
    assert 8 * VALUES * 100 / sum(r.bytes_up + r.bytes_down for r in rounds) == pytest.approx(
        ratio, rel=0.03
    )


def test_a_record_that_joins_late_gets_the_same_plan():
    rounds = [Traffic(9000 + i, 20_000, VALUES, VALUES) for i in range(9)]
    early, late = RatioController(50, None), RatioController(50, None)
    for count in range(10):
        early.observe(RoundStats(traffic=rounds[:count]))
    late.observe(RoundStats(traffic=rounds))
    assert early.plan() == late.plan() != RatioController(50, None).plan()


@pytest.mark.parametrize("replies", [2, 30, 150, 400])
def test_a_weighted_mean_is_told_from_a_vote_and_never_mistaken_for_one(replies):
    rng = np.random.default_rng(0)
    before, *updates = rng.standard_normal((1 + replies, 5000), np.float32)
    check, mean = MeanCheck(), np.average(updates, 0, rng.random(replies))
    for update in updates:
        check.add("w", update, may_watch=True)
    assert check.is_mean(before, mean, None, 4, replies)
    assert check.is_mean(before, np.sign(mean), None, 4, replies) == (replies > 256)
