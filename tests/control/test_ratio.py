"""The budget behind ``ratio=``, on made-up traffic."""

import pytest

from fedcomp._control.ratio import RatioBudget
from fedcomp._traffic import Traffic

VALUES = 10**6


@pytest.mark.parametrize("ratio", [10, 100, 400])
@pytest.mark.parametrize("markup", [0.7, 2])
def test_a_ratio_is_met_though_downloads_do_not_cost_what_was_planned(ratio, markup):
    budget, rounds = RatioBudget(ratio, 100), []
    for index in range(100):
        budget.observe(rounds)
        down = budget.downlink_bits * markup if index else 2
        sizes = (int(VALUES * bits / 8) for bits in (budget.uplink_bits, down, 32, 32))
        rounds.append(Traffic(*sizes))
    spent = sum(r.bytes_up + r.bytes_down for r in rounds)
    assert 8 * VALUES * 100 / spent == pytest.approx(ratio, rel=0.03)


def test_rounds_may_be_observed_one_by_one_or_all_at_once():
    rounds = [Traffic(9000 + i, 20_000, VALUES, VALUES) for i in range(9)]
    early, late, fresh = (RatioBudget(50, None) for _ in range(3))
    for count in range(10):
        early.observe(rounds[:count])
    late.observe(rounds)
    assert early.uplink_bits == late.uplink_bits != fresh.uplink_bits
    assert early.downlink_bits == late.downlink_bits != fresh.downlink_bits
