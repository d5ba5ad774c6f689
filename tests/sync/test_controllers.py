"""The rate controllers, on made-up statistics."""

import pytest

from fedcomp._rate.presets import BALANCED, MAX, PresetController
from fedcomp._rate.ratio import RatioController
from fedcomp._rate.statistics import DownloadStats, RoundStats, UpdateStats
from fedcomp._rate.traffic import Traffic

VALUES = 10**6


def tensor(update=1e-3, weight=0.1, values=VALUES):
    return UpdateStats(values, weight * values, update * values, update * values)


def plan_after(rounds=5, cohort=10, preset=BALANCED, downloads=(), **tensors):
    controller = PresetController(preset)
    for _ in range(rounds):
        controller.observe(RoundStats(cohort, tensors or {"w": tensor()}, downloads))
    return controller.plan()


def test_max_plans_fewer_bits_in_both_directions():
    balanced, most = plan_after(), plan_after(preset=MAX)
    assert most.uplink.bits < balanced.uplink.bits / 4
    assert most.downlink.bits < balanced.downlink.bits / 4


def test_more_clients_need_fewer_bits_each():
    assert plan_after(cohort=16).uplink.bits == pytest.approx(plan_after(cohort=4).uplink.bits / 2)


def test_a_model_that_moves_fast_for_its_size_needs_more_at_any_scale():
    fast = plan_after(w=tensor(update=0.05))
    assert fast.uplink.bits > 2 * plan_after().uplink.bits
    assert plan_after(w=tensor(update=5e4, weight=1e5)).uplink == fast.uplink


def test_a_few_statistics_that_move_far_do_not_set_the_rate():
    assert plan_after(w=tensor(), mean=tensor(update=50, values=99)) == plan_after()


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
