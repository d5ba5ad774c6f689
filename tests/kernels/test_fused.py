"""The CPU's fused passes against plain NumPy."""

import numpy as np
import pytest

from fedcomp_kernels import cpu
from fedcomp_kernels.operands import Centres
from helpers import assert_identical, normal


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_line_sums(dtype):
    x = (normal(37, 301) * (normal(37, 301, seed=1) > 0)).astype(dtype)
    for axis, found in zip((1, 0), cpu.line_sums(x.reshape(-1), 301), strict=True):
        wide = x.astype(float)
        expected = [y.sum(axis) for y in (wide != 0, abs(wide), wide, wide**2, wide > 0)]
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_scaling_by_lines():
    x, rows, columns = normal(37, 301), normal(37, seed=1), normal(301, seed=2)
    rows[3] = 0
    expected = (x * rows[:, None] * columns + np.float32(0)).reshape(-1)
    assert cpu.scale_in_place(x.reshape(-1), rows, columns) == abs(expected).max()
    assert_identical(x.reshape(-1), expected)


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


def test_line_codes_scale_far_lines_or_all():
    energies = 3 * np.array([1, 0, 4, 2.0**-8, 2.0**20])
    codes, sums = cpu.line_codes(energies, 3, 3.5, 1.5)
    assert codes.tolist() == [[0, 0, 0, -5, 17], [0, 0, 1, -5, 17]]
    scales, moving = np.exp2(codes[:, energies > 0]), np.tile(energies[energies > 0] / 3, (2, 1))
    expected = [x.sum(axis=1) for x in (scales, moving, moving / scales, scales / moving)]
    np.testing.assert_allclose(np.transpose(sums), expected)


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


def test_a_regression_is_that_of_least_squares():
    instrument, error, move = (normal(5000, seed=seed) for seed in range(3))
    found = cpu.regress([instrument, error, move - instrument], None)
    unit = instrument / np.linalg.norm(instrument)
    slope = unit @ (move - instrument)
    spread = np.linalg.norm((move - instrument - slope * unit) * unit)
    assert found == pytest.approx((1, np.sum(unit**4), unit @ error, slope, spread), rel=1e-4)
