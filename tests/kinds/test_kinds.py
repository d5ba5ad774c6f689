"""What each kind of app saves, in whole messages and against its plain run."""

import pytest
import zstandard

import kinds
from kinds import pair

pytestmark = pytest.mark.xdist_group("kinds")


def saving(kind, direction="total"):
    plain, ours = pair(kind)
    assert ours.loss < 1.015 * plain.loss
    return getattr(plain, direction) / getattr(ours, direction)


@pytest.mark.parametrize(
    ("kind", "direction", "least"),
    [
        ("fixed clipping", "total", 10),
        pytest.param("adaptive clipping", "total", 10, marks=pytest.mark.long),
        ("SCAFFOLD", "total", 6),
        pytest.param("three widths", "down", 15, marks=pytest.mark.long),
        ("personalised", "down", 15),
        ("vertical", "total", 4),
    ],
)
def test_it_saves_at_plain_quality(kind, direction, least):
    assert saving(kind, direction) > least


@pytest.mark.parametrize(
    ("kind", "twin"), [("changes", "weights"), ("gradients", "weights of one step")]
)
@pytest.mark.long
def test_deltas_go_up_as_cheaply_as_weights(kind, twin):
    assert saving(kind, "up") > 0.9 * saving(twin, "up")
    assert saving(kind) > 0.9 * saving(twin)


@pytest.mark.long
def test_a_model_in_an_evaluate_reply_is_next_to_free():
    assert pair("evaluation that returns the model")[1].total < pair("evaluation")[1].total / 0.9


@pytest.mark.parametrize("key", ["dc", pytest.param("control", marks=pytest.mark.long)])
def test_scaffolds_variate_stays_the_mean_of_the_clients(key):
    ours = pair("SCAFFOLD")[1] if key == "dc" else kinds.scaffold({}, key)
    assert ours.drift < 0.1


def test_trees_arrive_exactly_in_fewer_bytes_than_zstandard_gives():
    plain = kinds.trees(None, sent := [])
    ours = kinds.trees({})
    assert ours.loss == plain.loss
    assert ours.total < sum(len(zstandard.compress(data)) for data in sent) / 3
