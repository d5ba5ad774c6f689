"""The published methods that the curves compare with do what their papers say."""

import importlib.util

import numpy as np
import pytest

import fedcomp
from fedcomp_simulations.benchmarks import methods
from helpers import normal, relative_error, small_model
from lab import Lab


def sent(x, spec, **options):
    data = fedcomp.encode({"x": x}, spec, seed=0, **options)
    return fedcomp.decode(data)["x"], len(data)


def test_powersgd_is_close_to_the_best_approximation_of_its_rank():
    x = normal(60, 2) @ normal(2, 90, seed=1) + normal(60, 90, seed=2, scale=0.3)
    decoded, size = sent(x, "power_sgd(rank=2)")
    least = np.square(np.linalg.svd(x, compute_uv=False)[2:]).sum()
    assert np.square(decoded - x).sum() == pytest.approx(least, rel=1e-3)
    assert size < 4 * 2 * (60 + 90) + 100
    assert (sent(x[0], "power_sgd")[0] == x[0]).all()


def test_signsgd_sends_a_bit_a_value_and_the_mean_magnitude():
    decoded, size = sent(x := normal(8001), "scaled_sign")
    np.testing.assert_allclose(decoded, np.sign(x) * np.abs(x).mean(), rtol=1e-5)
    assert size < 1100


def test_sparseloco_keeps_the_top_64_of_each_4096_in_two_bits_and_decays_the_rest():
    x, state = normal(3, 4096) * np.float32([[1], [10], [100]]), {}
    uplink = methods.options("sparseloco")["uplink"]
    decoded, size = sent(x, uplink, state=state)
    assert ((decoded != 0) == (abs(x) >= np.sort(abs(x))[:, [-64]])).all()
    assert all(len(np.unique(row[row != 0])) <= 4 for row in decoded)
    assert size < 3 * 64 * 11 / 8 + 250
    second, _ = sent(0 * x, uplink, state=state)
    np.testing.assert_allclose(second + state["x"], 0.95 * (x - decoded), rtol=1e-5, atol=1e-4)


@pytest.mark.skipif(not importlib.util.find_spec("nncodec"), reason="NNCodec is not installed")
def test_nncodec_uses_the_last_message_as_context():
    x, state = normal(200, 200, scale=0.002), {}
    (first, first_size), (second, size) = (sent(x, "nncodec(-40)", state=state) for _ in range(2))
    assert (first == second).all()
    assert relative_error(second, x) < 0.2
    assert size < 0.8 * first_size
    assert np.mean(sent(x, "nncodec(-40, sparsity=0.9)")[0] == 0) > 0.89


@pytest.mark.parametrize("method", ["signsgd", "powersgd", "sparseloco"])
def test_each_trains_through_flower(method):
    start = small_model()
    plain = Lab().run(start, 4, plain=True)["layer.weight"] - start["layer.weight"]
    ours = (lab := Lab()).run(start, 4, **methods.options(method))["layer.weight"]
    assert np.corrcoef(plain.ravel(), (ours - start["layer.weight"]).ravel())[0, 1] > 0.2
    assert lab.strategy.traffic.plain_up > 20 * lab.strategy.traffic.bytes_up
