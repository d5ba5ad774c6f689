"""The sketch's passes on both back ends, each over many operands at once, against NumPy."""

import numpy as np
import pytest

from backends import LONGEST, assert_same, back, operands, there
from fedcomp_kernels import cpu, reference, sketching
from fedcomp_kernels.operands import Centres, Difference
from helpers import normal


def updates():
    """A third of the entries of each Difference do not move, and some of those are zero."""
    found = [x for x in operands() if not isinstance(x, Centres)]
    for x in found:
        if isinstance(x, Difference):
            base = x.sign * reference.rounded_to(reference.materialize(x.base), x.via)
            x.values[::3], x.values[1::50] = base[::3], 0
    return found


def assert_sums(found, expected):
    assert found[:4] + found[5:8] == expected[:4] + expected[5:8]
    for name in "spread", "mass", "energy", "masses", "energies":
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-4)


def test_sums_over_replies(kernel):
    xs = updates()
    widths = [(1, 2500, 33, 256, 130)[i % 5] for i in range(len(xs))]
    widths = [max(width, len(x) // 5000) for width, x in zip(widths, xs, strict=True)]
    for found, *own in zip(kernel("reply_sums", xs, widths), xs, widths, strict=True):
        assert_sums(found, sketching.reply_sums(*own))


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_sums_hold_values_of_any_size_and_far_from_zero(kernel, size):
    x = (normal(3000) + 1000) * np.float32(size)
    update = Difference(x, np.roll(x, 1), 1, None, x.shape)
    assert_sums(kernel("reply_sums", [update], [70])[0], sketching.reply_sums(update, 70))


def test_a_reply_that_is_not_finite_shows_in_its_peak(kernel):
    xs = [np.insert(normal(300), at, x) for x in (np.nan, -np.nan, -np.inf) for at in (0, 150)]
    with np.errstate(invalid="ignore"):
        assert not np.isfinite([x.peak for x in kernel("reply_sums", xs, [20] * 6)]).any()


def test_finding_zeros(kernel):
    xs = updates()
    for found, x in zip(kernel("find_zeros", xs), xs, strict=True):
        assert_same(found, sketching.find_zeros(x))


def test_scaling_by_lines(kernel):
    xs = updates()
    columns = [normal((3, 64, 301)[i % 3], seed=i) for i in range(len(xs))]
    rows = [normal(len(x) // len(y) + 1).clip(0) for x, y in zip(xs, columns, strict=True)]
    results = kernel("scale_lines", xs, rows=rows, columns=columns)
    for found, *own in zip(results, xs, rows, columns, strict=True):
        values, peak, energy = sketching.scale_lines(*own)
        assert_same(found.values, values)
        assert found[1:] == (peak, pytest.approx(energy))


@pytest.mark.parametrize("on_device", [False, True])
def test_outliers_are_taken_out_in_place(request, on_device):
    xs, kernels = [normal(size, seed=size) for size in (5, 2048, 100, LONGEST)], cpu
    limits, steps, given = [0.1, 2.1, 9, 1.3], [0.07, 1, 5, 0.7], [x.copy() for x in xs]
    if on_device:
        given = there(given, request.getfixturevalue("device"))
        kernels = pytest.importorskip("fedcomp_kernels.gpu")
    found = kernels.take_outliers(given, limits, steps)
    for (listed, taken), left, x, *own in zip(found, back(given), xs, limits, steps, strict=True):
        expected, energy = sketching.take_outliers(x, *own)
        assert_same((*listed, left), (*expected, x))
        assert taken == pytest.approx(energy)


def test_folding_and_rounding_at_once_equals_one_after_the_other(kernel):
    # Whole numbers give sums that are multiples of an eighth, so a factor of 1 meets many ties.
    cases = [(64, 1, 77.7), (1000, 3, 1e-9), (20_001, 313, 1), (30_000, 215, 0.3)]
    if LONGEST > 10**6:
        cases.append((5_100_000, 79_688, 0.3))
    sizes, columns, factors = zip(*cases, strict=True)
    xs, seeds = (
        [np.rint(normal(size, scale=2)) for size in sizes],
        [5, 2**63 + 1, 0, 7, 8][: len(cases)],
    )
    results = kernel("fold_and_round", xs, columns, seeds, factors, 4096)
    for (found, overlap), *own in zip(results, xs, columns, seeds, factors, strict=True):
        segments, expected = sketching.fold_and_round(*own, 4096)
        for pair in zip(found, segments, strict=True):
            assert_same(*pair)
        assert overlap == pytest.approx(expected)


def test_the_tasks_of_a_long_tensor_are_merged():
    x, arguments = np.rint(normal(1_100_000, scale=2)), (17_188, 5, 0.3)
    (((found,), _),) = cpu.fold_and_round([x], *([y] for y in arguments), 2**22)
    assert_same(found, sketching.fold_and_round(x, *arguments, 2**22)[0][0])


def test_arrays_cross_to_a_device_and_back_in_pieces(device, monkeypatch):
    gpu = pytest.importorskip("fedcomp_kernels.gpu")
    monkeypatch.setattr("fedcomp_kernels.gpu.transfer._PIECE", 256)
    kinds = np.int8, np.float64, np.bool_, np.int16, np.float32
    sizes = 0, 1, 255, 256, 3, 1000, 16, 17, 240, 0, 64
    xs = [normal(n, seed=n, scale=9).astype(kinds[i % 5]) for i, n in enumerate(sizes)]
    placed = gpu.place(xs, device)
    assert_same(tuple(back(placed)), tuple(xs))
    assert [x.tobytes() for x in gpu.fetch(placed)] == [x.tobytes() for x in xs]
