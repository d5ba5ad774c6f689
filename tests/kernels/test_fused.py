"""The CPU's fused passes against plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

from fedcomp_kernels import cpu
from fedcomp_kernels.operands import Centres, WhiteningRule
from helpers import assert_identical, normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_over_a_tensor_and_its_lines(dtype):
    x = (normal(37, 301) * (normal(37, 301, seed=1) > 0)).astype(dtype)
    x[3], x[:, 7], x[5] = 0, abs(x[:, 7]), -abs(x[5])
    found, wide = cpu.content_sums(x.reshape(-1), 301, 18, 1, (1.0, 1.0)), x.astype(float)
    expected = x.min(), x.max(), wide.sum(), np.sum(wide**2), np.count_nonzero(x)
    assert found[:5] == pytest.approx(expected)
    for axis, lines in (1, found.rows), (0, found.columns):
        counts = (x != 0).sum(axis)
        sizes, is_long = abs(wide).sum(axis) / counts.clip(1), counts >= 18
        one_signed = is_long & ((x >= 0).all(axis) | (x <= 0).all(axis))
        np.testing.assert_allclose(lines.sizes, sizes)
        used = sizes[sizes > 0]
        expected = used.min(), np.sqrt(np.mean(used**2)), is_long.sum(), one_signed.sum()
        assert lines[1:] == pytest.approx(expected)


@pytest.mark.parametrize("stride", [1, 7])
def test_counting_a_samples_small_magnitudes(stride):
    x = normal(5001) * (normal(5001, seed=1) > 0)
    sizes = abs(x[::stride][x[::stride] != 0]).astype(float)
    counts = tuple(np.sum(sizes <= share * np.sqrt(np.mean(sizes**2))) for share in (0.5, 0.01))
    found = cpu.content_sums(x, 256, 1, stride, (0.5, 0.01)).sample
    assert found == (len(sizes), pytest.approx(sizes.mean()), counts)


def test_restoring_lines():
    x, codes = normal(37, 301), np.zeros(338)
    codes[[1, 40, 337]] = -60, 3, 8
    scales = np.exp2(codes / 2).astype(np.float32) * (np.arange(338) != 3)
    expected = (x * scales[:37, None] * scales[37:] + np.float32(0.5)).reshape(-1)
    listed = np.flatnonzero(codes), codes[codes != 0], np.array([3])
    assert cpu.restore_lines(x.reshape(-1), 37, 301, listed, 0.5) == abs(expected).max()
    assert_identical(x.reshape(-1), expected)


def test_a_kernel_changes_no_array_that_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        cpu.add_at(np.frombuffer(bytes(2), np.int8), np.int32([1]), np.int32([1]))


@pytest.mark.parametrize("has_zeros", [False, True])
def test_cells_and_their_centres(has_zeros):
    x = np.float32([*normal(5001), -1e-44, 1e-44, 0.5, -0.5, *[0] * has_zeros])
    integers = cpu.cells(x, 0.25, has_zeros)
    np.testing.assert_array_equal(integers, np.floor(4 * x) + (x > 0) * has_zeros)
    centres = (np.floor(4 * x) + 0.5) / 4 * (x != 0)
    expected = np.select([centres <= -1.125, centres >= 2.125], [-7, 9], centres)
    found = cpu.materialize(Centres(integers, 0.25, has_zeros, (-1.125, 2.125, -7, 9)))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("lag", [0, 0.25])
def test_a_value_lags_unless_it_changes_its_sign_or_reaches_an_end(lag):
    held = np.rint(normal(5001, scale=5)).astype(np.int8)
    x, moved = (held + normal(5001, seed=1, scale=0.6)) / 4, held.copy()
    assert cpu.add_at(moved, *cpu.cell_moves(x, held, 0.25, False, lag, np.int32([-8, 9])))
    cells = np.floor(4 * x)
    may_stay = ((x < 0) == (held < 0)) & (cells > -8) & (cells < 9)
    stays = may_stay & (abs(4 * x - held - 0.5) < 0.5 + lag)
    np.testing.assert_array_equal(moved, np.where(stays, held, cells))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_adding_an_update(dtype):
    x, update = normal(5001, dtype=dtype), normal(5001, seed=1) * (normal(5001, seed=2) > 0)
    expected = np.where(update == 0, x, (x + update).clip(-1, 2))
    assert_identical(cpu.add_within(x, update, -1, 2), expected)
    cpu.add_weighted(total := normal(5001), update, 4)
    assert_identical(total, normal(5001) + 4 * update)


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64])
@pytest.mark.parametrize("step", [1e-42, 0.3, 3e38])
def test_multiples_are_numpys_to_the_bit(dtype, step):
    """Clients of every release must decode the same values."""
    limits = np.iinfo(dtype)
    integers = np.random.default_rng(0).integers(limits.min, limits.max, 1001, dtype, endpoint=True)
    with np.errstate(over="ignore"):
        expected = np.multiply(integers, np.float32(step), dtype=np.float32)
    assert_identical(cpu.multiples(integers, step), expected)


def test_a_sum_that_wraps_is_reported():
    assert not cpu.add_at(np.int8([0, 127]), np.int32([1]), np.int32([1]))


@pytest.mark.parametrize(
    ("size", "codes"), [(1, [0, 0, 0, -5, 17, 0]), (10**6, [-1, 0, 1, -5, 17, 0])]
)
def test_line_codes_scale_far_lines_or_all_if_that_pays(size, codes):
    energies = 3 * np.array([1 / 4, 0, 4, 2.0**-8, 2.0**20, 1])
    rule = WhiteningRule(3.5, 1.5, 2.0, 1e9, np.array([-30, 60, 60.0, 0]))
    found = cpu.line_codes(np.append(energies, [5, 5]), 6, size, 1, rule)
    assert [found.where.tolist(), found.still.tolist()] == [np.flatnonzero(codes).tolist(), [1]]
    assert found.codes.tolist() == [code for code in codes if code]
    np.testing.assert_allclose(found.factors, np.exp2(np.array([*codes, 0, 0]) / -2), rtol=1e-6)
    assert found[4:] == pytest.approx((np.exp2(codes) @ (energies > 0) / 6, 5 / 6))


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("within", [(-1.3, 0.9), (0.0, 0.01), (-1e-50, 0.0), (-1e300, 1e300)])
def test_the_ends_of_a_range_are_its_cells_and_their_centres(within, has_zeros):
    largest = np.finfo(np.float32).max
    cells = cpu.cells(np.clip(within, -float(largest), float(largest)).astype("f"), 0.25, has_zeros)
    centres = cpu.materialize(Centres(cells, 0.25, has_zeros, (-np.inf, np.inf) * 2))
    expected = tuple(cells), tuple(centres.astype(float).clip(*within))
    assert cpu.cell_ends(*within, 0.25, has_zeros) == expected


@pytest.mark.parametrize("axis", range(3))
def test_a_common_total_is_found_along_its_own_axis_only(axis):
    x = abs(normal(3, 4, 5))
    x *= 2 / x.sum(axis, keepdims=True)
    x[tuple(slice(None) if i == axis else 0 for i in range(3))] = 0
    lines = [(3, 20), (4, 5), (5, 1)]
    found = [cpu.common_total(x.reshape(-1), *line, 1e-5) for line in lines]
    assert found == [pytest.approx(2) if i == axis else None for i in range(3)]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("stride", [1, 7])
def test_a_samples_errors_and_its_move(dtype, stride):
    old, new = normal(5001).astype(dtype), normal(5001, seed=1)
    start = old[::stride].astype(float)
    sent = (start + 0.125).astype(np.float32)
    expected = [(np.floor(start * 4) + 0.5) / 4 - start, sent - start, new[::stride] - start]
    found = cpu.errors_and_move(old, new, stride, sent, 0.25, 2.0)
    assert_identical(found, np.float32(expected) / 2)


def test_a_regression_is_that_of_least_squares():
    instrument, error, move = (normal(5000, seed=seed) for seed in range(3))
    found = cpu.regress([instrument, error, move - instrument], None)
    unit = instrument / np.linalg.norm(instrument)
    slope = unit @ (move - instrument)
    spread = np.linalg.norm((move - instrument - slope * unit) * unit)
    assert found == pytest.approx((1, np.sum(unit**4), unit @ error, slope, spread), rel=1e-4)


def test_a_regression_leaves_out_what_the_earlier_round_explains():
    earlier = [normal(5001, seed=seed).astype(float) for seed in range(3)]
    given = [normal(5001, seed=3 + i) + earlier[i] / 2 + earlier[2] / 3 for i in range(3)]
    (instrument, error, move), (first, before, second) = given, earlier
    for known in first, second:
        instrument = instrument - instrument @ known / (known @ known) * known
    persistence = move @ second / (second @ second)
    unit = instrument / np.linalg.norm(instrument)
    error, move = error - persistence * before, move - persistence * second
    spread = np.linalg.norm((move - unit @ move * unit) * unit)
    kept = instrument @ instrument / (given[0] @ given[0])
    expected = kept, np.sum(unit**4), unit @ error, unit @ move, spread
    assert cpu.regress(given, earlier) == pytest.approx(expected, rel=1e-4)
