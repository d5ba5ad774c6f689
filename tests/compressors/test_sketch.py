"""The dense coders: noise for their bits, and no bias whatever the values are like."""

import numpy as np
import pytest

import fedcomp
from fedcomp._compressors.parts import normal_rounding
from fedcomp._compressors.sketch import Sketch
from fedcomp_kernels import cpu
from fedcomp_kernels.coders import rangecoder, ricecoder
from fedcomp_kernels.operands import Sketched
from helpers import normal, relative_error, round_trip

SPECS = ["sketch(bits=2)", "sketch(bits=0.3)", "sketch(bits=0.05)", "fold(1)", "fold(16)"]


@pytest.mark.parametrize(("bits", "noise"), [(1, 0.54), (0.313, 2.9), (0.109, 10.3), (0.03, 40)])
def test_noise_and_rate_are_those_of_rounding_normal_values(bits, noise):
    x = normal(1000, 1000)
    data = fedcomp.encode({"x": x}, f"sketch(bits={bits})", seed=0)
    assert 8 * len(data) / x.size == pytest.approx(bits, rel=0.04)
    assert relative_error(fedcomp.decode(data)["x"], x) == pytest.approx(noise, rel=0.05)
    assert normal_rounding.noise_at(bits) == pytest.approx(noise, rel=0.03)


@pytest.mark.parametrize("times", [1, 4, 64])
def test_a_fold_has_the_noise_of_its_signs(times):
    x = normal(512, 1024)
    error = relative_error(round_trip(f"fold({times})", x, seed=0), x)
    assert error == pytest.approx(times * np.pi / 2 - 1, rel=0.03)


def heavy_tails():
    return np.random.default_rng(0).standard_t(2, (64, 128)).astype(np.float32)


def one_spike():
    x = normal(64, 128, scale=1e-3)
    x[3, 5] = 1
    return x


@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.parametrize("make", [heavy_tails, one_spike, lambda: np.ones((64, 128), np.float32)])
def test_large_and_small_values_are_both_kept_on_average(spec, make):
    x = make()
    found = np.array([round_trip(spec, x, seed=seed) for seed in range(150)])
    is_large = abs(x) >= np.quantile(abs(x), 0.99)
    for part in is_large, ~is_large:
        if part.any():
            gains = found[:, part] @ x[part] / np.vdot(x[part], x[part])
            assert gains.mean() == pytest.approx(1, abs=0.04 + 3 * float(gains.std()) / 150**0.5)


@pytest.mark.parametrize("spec", SPECS)
def test_zero_lines_stay_zero_and_small_ones_are_not_drowned(spec):
    x = normal(200, 300)
    x[:5], x[:, :7] = 0, 0
    x[5:9] *= 1e-6
    y = round_trip(spec, x, seed=0)
    assert not y[:5].any()
    assert not y[:, :7].any()
    assert relative_error(y[5:9], x[5:9]) < 12 * relative_error(y, x)


def test_scales_by_line_lower_the_noise_at_one_rate():
    even = normal(1000, 1000)
    uneven = even * np.exp(normal(1000, 1, seed=1, scale=0.5))
    errors = [relative_error(round_trip("sketch(0.3)", x, seed=0), x) for x in (even, uneven)]
    assert errors[1] < 0.85 * errors[0]


@pytest.mark.parametrize("bits", [0.1, 0.5, 1])
@pytest.mark.parametrize("shape", [(301, 257), (70_001,), (64, 33, 5, 5)])
def test_adding_a_sketch_to_a_sum_adds_its_values(shape, bits):
    x = normal(*shape) * np.exp(normal(shape[0], *[1] * (len(shape) - 1), seed=1, scale=0.3))
    x[1] = 0
    sketched = Sketch().read(Sketch(bits).compress_array(x, 0), shape)
    outliers, before = np.array([0, 700, x.size - 1]), normal(x.size, seed=2)
    sketched.outliers = outliers, np.array([3, -200, 9]), 0.5
    sketched.offset, sketched.zeros = 0.25, np.array([0, 699, x.size // 2])
    cpu.add_sketched(total := before.copy(), sketched, 3)
    expected = before + 3 * cpu.expand(sketched)
    np.testing.assert_allclose(total[outliers], expected[outliers], 1e-5, 1e-4)
    np.testing.assert_array_equal(np.delete(total, outliers), np.delete(expected, outliers))
    np.testing.assert_array_equal(total[sketched.zeros], before[sketched.zeros])


@pytest.mark.parametrize(
    ("gain", "level", "step", "code"),
    [(3e38, 1, 1, 0), (3e38, 1, 1, -60), (1e30, 1, 1, 60), (1, 2**40, 1e30, 0), (1, 9, 1e38, -60)],
)
def test_a_sketch_that_overflows_is_refused_however_little_it_counts(gain, level, step, code):
    lines = np.arange(128), np.full(128, code), np.zeros(0, int)
    outliers = np.array([5]), np.array([level]), step
    sketched = Sketched(4096, 64, 64, np.ones(4096, np.int8), 0, gain, outliers, lines)
    with pytest.raises(ValueError, match="not finite"):
        cpu.add_sketched(np.zeros(4096, np.float32), sketched, 2.0**-20)


def test_sums_beyond_a_byte_decode_alike_in_either_coder():
    at = np.arange(0, 4096, 3)
    decoded = [
        Sketch().decompress_array([0, 64, 0x3F80, None, None, coder.encode(at, at + 1)], (64, 64))
        for coder in (ricecoder, rangecoder)
    ]
    np.testing.assert_array_equal(*decoded)
