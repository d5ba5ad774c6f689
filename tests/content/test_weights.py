"""The one test for a weight, and what must stay exact."""

import numpy as np
import pytest

from fedcomp._content.exactness import has_structure, is_discrete
from fedcomp._content.movement import barely_differs, was_nudged
from fedcomp._content.weights import examine
from fedcomp._tuning import CONTENT
from helpers import normal
from thresholds import guards

PLAIN = normal(80, 90)
WEIGHTS = {
    "matrix": PLAIN,
    "kernel": normal(16, 24, 3, 3),
    "pruned": PLAIN * (abs(PLAIN) > 1),
    "rows in their own units": PLAIN * np.exp(normal(80, 1, seed=1, scale=4)),
    "columns in their own units": PLAIN * np.exp(normal(90, seed=1, scale=4)),
    "half precision": PLAIN.astype(np.float16),
}
OTHERS = {
    "vector": normal(5000),
    "row": normal(1, 5000),
    "variances": PLAIN**2,
    "zeros": 0 * PLAIN,
    "far from zero": PLAIN + 20,
}


@pytest.mark.parametrize("scale", [1e-3, 1])
@pytest.mark.parametrize("kind", [*WEIGHTS, *OTHERS])
def test_a_weight_is_a_matrix_of_even_scale_about_zero(kind, scale):
    assert examine((WEIGHTS | OTHERS)[kind] * scale).is_weight == (kind in WEIGHTS)


@guards(CONTENT, smallest_weight=0)
def test_a_small_matrix_is_no_weight():
    assert not examine(normal(25, 25)).is_weight


@guards(CONTENT, unevenness=1e9)
def test_large_constants_among_the_values_make_it_no_weight():
    assert not examine(np.where(normal(80, 90, seed=1) > 1, 1e4 * np.sign(PLAIN), PLAIN)).is_weight


@guards(CONTENT, small_share=1 / 2)
def test_nor_is_it_one_if_most_of_its_values_are_such_constants():
    assert not examine(np.where(normal(80, 90, seed=1) > -1, 1e4 * np.sign(PLAIN), PLAIN)).is_weight


@guards(CONTENT, one_signed_lines=1)
def test_variances_packed_beside_means_are_no_weight():
    assert not examine(np.hstack([PLAIN, 0.1 + PLAIN**2])).is_weight


@guards(CONTENT, one_signed_lines=0)
def test_an_embedding_may_have_a_few_columns_of_one_sign():
    assert examine(PLAIN + 5 * (np.arange(90) < 2).astype(np.float32)).is_weight


@guards(CONTENT, shortest_line=1)
def test_short_rows_may_have_one_sign_by_chance():
    assert examine(normal(900, 3)).is_weight


def test_scales_even_out_the_lines_and_are_kept_while_they_fit():
    x = WEIGHTS["rows in their own units"]
    scales = examine(x).scales
    sizes = abs(scales.divide(x)).reshape(x.shape).mean(axis=1)
    assert sizes.min() > np.sqrt(np.mean(sizes**2)) / 8
    assert examine(x * np.float32(1.01), scales).scales is scales
    assert examine(PLAIN).scales is None


@guards(CONTENT, nudge=1e9)
def test_a_nudge_is_told_from_a_replacement():
    assert was_nudged(PLAIN + normal(80, 90, seed=1, scale=0.3), PLAIN)
    assert not was_nudged(normal(80, 90, seed=1), PLAIN)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_averaging_copies_is_no_move_but_a_few_last_bits_more_are(dtype):
    x = PLAIN.astype(dtype)
    assert barely_differs(np.average([x] * 3, 0, [1, 3, 7]).astype(dtype), x)
    assert not barely_differs(x * dtype(1 + 64 * np.finfo(dtype).eps), x)


def test_whole_numbers_and_two_values_are_discrete_to_the_last_entry():
    for x in np.rint(9 * PLAIN), np.where(PLAIN > 0, 0.3, -1.1):
        assert is_discrete(x)
        x[-1, -1] = 0.5
        assert not is_discrete(x)


def test_symmetry_and_equal_sums_are_structure():
    shares = abs(PLAIN) / abs(PLAIN).sum(axis=1, keepdims=True)
    assert all(map(has_structure, [PLAIN @ PLAIN.T, shares, shares.T, shares / 80]))
    square, balanced = PLAIN[:, :80], PLAIN - PLAIN.mean(axis=0)
    assert all(map(has_structure, [square - square.T, 7 * shares, balanced]))
    assert not has_structure(balanced, began_at_zero=True)
    assert not any(map(has_structure, [square, 0 * square, normal(9, 90_000, dtype=np.float16)]))
