"""What each kind of app saves, in whole messages and against its plain run."""

import statistics

import pytest
import zstandard

import kinds
from kinds import pair

pytestmark = pytest.mark.xdist_group("kinds")


def saving(kind, direction="total", seed=0):
    plain, ours = pair(kind, seed)
    assert ours.loss < 1.025 * plain.loss
    return getattr(plain, direction) / getattr(ours, direction)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("kind", "usual"),
    [
        ("FedAvg", 41),
        ("a subclass that logs", 34),
        long("declared mean", 47),
        ("declared changes", 40),
        ("undeclared mean", 3.7),
        long("undeclared changes", 2.7),
        ("fixed clipping", 16),
        long("adaptive clipping", 18),
        ("SCAFFOLD", 5.3),
        long("three widths", 33),
        ("personalised", 3.5),
        ("vertical", 3.3),
    ],
)
def test_it_saves_about_what_the_docs_say_at_plain_quality(kind, usual):
    assert saving(kind) > 0.83 * usual


@pytest.mark.parametrize(
    ("kind", "share"),
    [("a subclass that logs", 0.7), ("declared mean", 0.9), ("declared changes", 0.9)],
)
@pytest.mark.long
def test_it_saves_nearly_what_fedavg_does(kind, share):
    ours, stock = (sum(saving(x, seed=seed) for seed in range(4)) for x in (kind, "FedAvg"))
    assert ours > share * stock


@pytest.mark.long
def test_gradients_go_up_as_cheaply_as_weights():
    """In about one run of twelve, of either kind, chance makes the uplink far dearer."""
    gradients, weights = (
        statistics.median(saving(kind, "up", seed) for seed in range(3))
        for kind in ("gradients", "weights of one step")
    )
    assert gradients > 0.9 * weights


@pytest.mark.long
def test_a_model_in_an_evaluate_reply_is_next_to_free():
    assert pair("evaluation that returns the model")[1].total < pair("evaluation")[1].total / 0.9


@pytest.mark.parametrize("key", ["dc", pytest.param("control", marks=pytest.mark.long)])
def test_scaffolds_variate_stays_the_mean_of_the_clients(key):
    ours = pair("SCAFFOLD")[1] if key == "dc" else kinds.scaffold({"aggregation": "mean"}, key)
    assert ours.drift < 0.1


def test_trees_arrive_exactly_in_fewer_bytes_than_zstandard_gives():
    plain = kinds.trees(None, sent := [])
    ours = kinds.trees({})
    assert ours.loss == plain.loss
    assert ours.total < sum(len(zstandard.compress(data)) for data in sent) / 3
