"""What a download costs as values waver, steps change, and clients fall behind."""

import numpy as np
import pytest
from fedcomp._rate.controller import DownlinkTarget, TensorLimits
from fedcomp._wire.versions import VERSION

from fedcomp._downlink.changes import cost
from fedcomp._downlink.publisher import Publisher
from helpers import normal

START = normal(300, 300, scale=0.1) * np.exp(normal(300, 1, seed=1, scale=0.2))


def target(step, *, may_lag=True, undone=1):
    """Its limit on the error gives this step."""
    limits = {"w": TensorLimits(1, step / 12**0.5, step / 12**0.5, undone)}
    return DownlinkTarget(0.3, 3, min_bytes=0, tensors=limits, first_step=1 / 8, may_lag=may_lag)


def walk(steps, pace, **options):
    publisher, x = Publisher(), START
    found = [publisher.publish({"w": x}, target(steps[0], **options))]
    for index, step in enumerate(steps):
        x = x + normal(*x.shape, seed=index + 2, scale=pace)
        found.append(publisher.publish({"w": x}, target(step, **options)))
    return found


def bits(publication, held=None):
    (route,) = publication.route(held and held.digest, (), VERSION).tensors
    return 8 * sum(map(cost, route)) / START.size


def error(publication):
    return np.std(publication.version["w"].values() - publication.exact["w"])


def test_values_that_waver_cost_less_for_hardly_more_error():
    lazy, eager = (walk([0.01] * 12, 0.001, may_lag=may_lag) for may_lag in (True, False))
    assert bits(lazy[-1], lazy[-2]) < 0.7 * bits(eager[-1], eager[-2])
    assert error(lazy[-1]) < 1.05 * error(eager[-1])


def test_a_coarser_step_costs_little():
    *_, before, after = walk([0.01] * 3 + [0.02], 0.001)
    assert after.version["w"].plain_step > 1.9 * before.version["w"].plain_step
    assert bits(after, before) < 0.35


def test_a_small_learning_rate_keeps_the_first_step_until_the_error_could_matter():
    first, *_, early = walk([1e-4] * 3, 2e-4, undone=0.001)
    assert early.version["w"].plain_step == first.version["w"].plain_step
    assert bits(first) < 5.6
    assert walk([1e-4] * 3, 2e-4)[-1].version["w"].plain_step < 2e-4


@pytest.mark.parametrize("steps", [[0.2, 0.05] * 6, [0.01, 0.3, 0.01, 0.24], [0.24] * 30])
def test_a_stale_client_never_pays_more_than_a_new_one(steps):
    *earlier, last = walk(steps, 0.02)
    assert max(bits(last, held) for held in earlier) <= bits(last)
