"""The verdict of ``fedcomp try``, on simulated results whose true effect is known."""

import numpy as np
import pytest

from fedcomp.testing._paired import Tolerance, compare, direction, read_tolerances
from fedcomp.testing._verdicts import Verdict, judge

TOLERANCE = Tolerance(0.01)
SHAPES = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "heavy tails": lambda rng, n: rng.standard_t(2.5, n),
    "uniform": lambda rng, n: rng.uniform(-1, 1, n),
}


def verdict(name, plain, ours, start=5):
    series = ([[[0, start], [1, x]] for x in values] for values in (ours, plain))
    return judge({name: compare(name, *series, TOLERANCE)}, saving=20, slowdown=0.5, rounds=10)


def share_recommended(name, effect, spread, seeds=3, shape="normal", trials=1000):
    """Seeds differ from each other by far more than the effect, as real ones do."""
    rng, count = np.random.default_rng(0), 0
    for _ in range(trials):
        plain = rng.uniform(0.5, 1.5, seeds)
        ours = plain * (1 + TOLERANCE.amount * (effect + spread * SHAPES[shape](rng, seeds)))
        count += verdict(name, plain.tolist(), ours.tolist()).verdict is Verdict.USE
    return count / trials


@pytest.mark.parametrize("spread", [0, 1, 3, 10, 1000])
@pytest.mark.parametrize(
    ("name", "effect", "seeds", "shape"),
    [
        ("loss", 2, 3, "normal"),
        ("loss", 2, 2, "heavy tails"),
        ("accuracy", -2, 3, "uniform"),
        ("score", -2, 10, "normal"),
    ],
)
def test_twice_the_tolerance_is_seldom_recommended_however_erratic(
    name, effect, spread, seeds, shape
):
    assert share_recommended(name, effect, spread, seeds, shape) < 0.05


@pytest.mark.parametrize("name", ["loss", "accuracy", "score"])
def test_a_harmless_steady_method_is_mostly_recommended(name):
    assert share_recommended(name, effect=0, spread=0.25) > 0.8


def test_an_improvement_counts_against_a_method_only_where_the_direction_is_unknown():
    plain, lower = [1, 2, 3], [0.9, 1.8, 2.7]
    found = [verdict(name, plain, lower).verdict for name in ("val_loss", "accuracy", "score")]
    assert found == [Verdict.USE, Verdict.HARMFUL, Verdict.HARMFUL]


def test_a_metric_that_breaks_on_one_seed_is_harmful():
    assert verdict("loss", [1, 1, 1], [1, None, 1]).verdict is Verdict.HARMFUL


def test_the_seeds_that_are_asked_for_do_settle_it():
    changes = np.array([-0.01, 0, 0.01])
    word, reason = verdict("loss", [1] * 3, (1 + changes).tolist())
    assert (word, "About 7 seeds" in reason) == (Verdict.INCONCLUSIVE, True)
    seven = 1 + 0.01 * np.array([-1, -1, -1, 0, 1, 1, 1])
    assert verdict("loss", [1] * 7, seven.tolist()).verdict is Verdict.USE


def test_a_run_that_learns_less_than_the_tolerance_proves_nothing():
    word, reason = verdict("loss", [1, 1, 1], [1, 1, 1], start=1.004)
    assert (word, "About 75 rounds" in reason) == (Verdict.INCONCLUSIVE, True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("eval_acc (client evaluation)", "rise"),
        ("trainLoss", "fall"),
        ("macro-F1", "rise"),
        ("top5_error", "fall"),
        ("neg_log_loss", None),
        ("accuracy_loss", None),
        ("accumulated_steps", None),
    ],
)
def test_a_direction_is_read_only_from_a_plain_name(name, expected):
    assert direction(name) == expected


def test_tolerances_as_people_type_them():
    found = read_tolerances(["'2 %'", "accuracy = 0.005,time=any", "loss=0.5%"])
    assert list(map(str, found.values())) == ["2%", "0.005", "inf", "0.5%"]
    assert read_tolerances(["0.02"]) == read_tolerances(["2%"])
    with pytest.raises(ValueError, match="not '0,5%'"):
        read_tolerances(["0,5%"])
