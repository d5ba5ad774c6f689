"""What a sketched reply must spare, though its noise is everywhere else."""

import numpy as np
import pytest

from helpers import normal, relative_error
from lab import Lab, exchange

SHAPE = 400, 500
UPDATE = normal(*SHAPE, seed=1, scale=0.002)


def reply_to(start, update, preset="balanced"):
    grid = Lab(lambda model, *_: {"w": model["w"] + update}).grid(preset=preset, seed=0)
    return exchange(grid, {"w": start}, [0, 1, 2])[0]["w"], grid.traffic.bytes_up / 3


def test_a_plain_weight_is_sketched_with_less_noise_than_sparse_rounding_gives():
    start = normal(*SHAPE, scale=0.1)
    reply, size = reply_to(start, UPDATE)
    grid = Lab(lambda model, *_: {"w": model["w"] + UPDATE}).grid(
        uplink=f"entropy(bits={8 * size / UPDATE.size})"
    )
    sparse = exchange(grid, {"w": start}, [0])[0]["w"]
    assert relative_error(reply - start, UPDATE) < relative_error(sparse - start, UPDATE) / 2


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("frozen", [0.01, 0.3, 0.99])
def test_entries_under_a_mask_do_not_move(preset, frozen):
    start, moves = normal(*SHAPE, scale=0.1), np.random.default_rng(5).random(SHAPE) > frozen
    reply, _ = reply_to(start, UPDATE * moves, preset)
    assert (reply == start)[~moves].all()


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_even_a_few_zeros_stay_zero(preset):
    """A matrix of interactions may have none on its diagonal."""
    moves = np.ones(SHAPE, bool)
    moves[np.arange(50), np.arange(50)] = False
    reply, _ = reply_to(normal(*SHAPE, scale=0.1) * moves, UPDATE * moves, preset)
    assert not reply[~moves].any()


def test_untouched_rows_and_columns_cost_nothing_and_do_not_move():
    start, moves = normal(*SHAPE, scale=0.1), (normal(400, 1) > -1) & (normal(500, seed=3) > -1)
    reply, size = reply_to(start, UPDATE * moves)
    assert (reply != start)[moves].mean() > 0.8
    assert (reply == start)[~moves].all()
    assert size < reply_to(start, UPDATE)[1]
