"""The response: how it is measured, pooled and remembered."""

import numpy as np
import pytest

from bare import Bare
from fedcomp._control.response import Estimate, Probe, measure, pooled
from fedcomp._tuning import CONTROL
from helpers import normal, pulled
from thresholds import guards

ERROR = normal(40_000, scale=0.01)


@pytest.mark.parametrize("response", [0, 0.01, 0.3, -1])
def test_the_standard_error_is_honest(response):
    moves = (normal(40_000, seed=seed, scale=0.01) - response * ERROR for seed in range(1, 201))
    found = [measure(Probe(ERROR, ERROR, move), None) for move in moves]
    scores = [(mean - response) / error for mean, error in found]
    assert abs(np.mean(scores)) < 0.2
    assert 0.85 < np.std(scores) < 1.15


def test_a_repeated_error_or_a_few_values_are_no_evidence():
    probe = Probe(ERROR, ERROR, -ERROR)
    assert measure(probe, probe) == Estimate()
    assert measure(Probe(*(x[:20] for x in probe)), None) == Estimate()
    assert Estimate().at_most == 1


@pytest.mark.parametrize("stiffness", [0.01, 0.03, 0.15, -0.03])
def test_a_run_finds_the_response_of_either_sign(stiffness):
    start = {"w": normal(300, 300, scale=0.1)}
    (run := Bare(pulled(start, stiffness))).run(start, 8)
    assert run.plans[-1].tensors["w"].response == pytest.approx(abs(stiffness), rel=0.2)


@guards(CONTROL, significance=0)
def test_a_tensor_takes_the_pool_unless_it_differs_from_it():
    pool = pooled([Estimate(0.001, 0.001), Estimate(0.02, 0.01)])
    assert Estimate(0.02, 0.01).beside(pool) == pool
    assert Estimate(0.5, 0.01).beside(pool).at_most > 0.4


@guards(CONTROL, response_memory=1)
def test_old_evidence_fades():
    found = Estimate(0, 0.001)
    for _ in range(60):
        found = found.followed_by(Estimate(0.02, 0.01))
    assert found.mean > 0.018


@guards(CONTROL, response_memory=1e-9)
def test_evidence_adds_up_until_a_round_contradicts_it():
    found = Estimate()
    for _ in range(20):
        found = found.followed_by(Estimate(0, 0.01))
    assert found.at_most < 0.004
    assert found.followed_by(Estimate(0.2, 0.01)) == pytest.approx((0.2, 0.01))


def test_one_round_cannot_clear_a_large_response():
    assert Estimate(0.1, 0.002).followed_by(Estimate(0, 0.01)).mean == pytest.approx(0.05)
