"""Clients that already have the starting model, and layers that never change."""

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAdam

import fedcomp
from helpers import assert_same_model, drift, normal, relative_error
from lab import FIRST, Lab, exchange

BODY, HEAD = "body.weight", "head.weight"
FIRST_ERROR = {"balanced": 1e-3, "max": 1e-2, "lossless": 1e-20}


def pretrained():
    body = normal(1100, 1000, scale=0.05) * np.exp(normal(1100, 1, seed=1, scale=0.3))
    return {BODY: body, HEAD: normal(10, 1000, seed=2, scale=0.05)}


def head_only(model, *ids):
    return {**model, **drift({HEAD: model[HEAD]}, *ids)}


def lab_with(checkpoints, train=head_only):
    """Each client has its own checkpoint, or None. ``calls`` lists the messages that each gets."""
    calls = []

    def mod(message, context, call_next):
        calls.append(client := context.node_config["partition-id"])
        if checkpoints[client] is None:
            return fedcomp.compression_mod(message, context, call_next)
        chosen = fedcomp.compression_mod_with(checkpoint=lambda _: checkpoints[client])
        return chosen(message, context, call_next)

    return Lab(train, len(checkpoints), mods=[mod]), calls


def download_bytes(grid, model, client):
    before = grid.traffic.bytes_down
    assert list(exchange(grid, model, [client])[client]) == list(model)
    return grid.traffic.bytes_down - before


@pytest.mark.parametrize("preset", ["balanced", "max", "lossless"])
def test_only_what_the_checkpoint_lacks_is_downloaded(preset):
    model = pretrained()
    renamed = {"base.body": torch.tensor(model[BODY]), HEAD: normal(10, 1000), "n": np.array(3)}
    lab, _ = lab_with([renamed, None, {BODY: model[BODY] * 1.001}])
    grid = lab.grid(preset=preset)
    exchange(grid, model, range(3))
    clients = grid._run.ledger.clients
    with_it, without, with_another = (clients[FIRST + client].bytes_down for client in range(3))
    assert with_it < without / 50
    assert with_another == pytest.approx(without, abs=10)
    for client in 1, 2:
        assert_same_model(lab.seen[client][0], lab.seen[0][0])
    assert relative_error(lab.seen[0][0][BODY], model[BODY]) < FIRST_ERROR[preset]


def test_a_half_precision_checkpoint_matches_its_float32_copy():
    half = torch.tensor(pretrained()[BODY]).bfloat16()
    lab, _ = lab_with([{BODY: half}])
    assert download_bytes(lab.grid(), pretrained() | {BODY: half.float().numpy()}, 0) < 20_000


@pytest.mark.recovers
def test_a_late_or_restarted_client_gets_the_difference_from_its_checkpoint():
    lab, _ = lab_with([pretrained(), pretrained(), None], drift)
    grid, model = lab.grid(), pretrained()
    for _ in range(3):
        model = exchange(grid, model, [0])[0]
    lab.federation.contexts[FIRST].state.clear()
    restarted, late, without = (download_bytes(grid, model, client) for client in range(3))
    assert late < 0.6 * without
    assert restarted < without  # It was first sent a difference that it could not use.
    for client in 0, 1:
        assert_same_model(lab.seen[client][-1], lab.seen[2][-1])


def test_a_frozen_body_is_refined_from_the_checkpoint_for_nothing():
    lab, _ = lab_with([pretrained(), pretrained()])
    lab.run(pretrained(), 2, preset="max")
    assert relative_error(lab.seen[0][1][BODY], pretrained()[BODY]) < 1e-4
    assert lab.strategy.traffic.rounds[1].bytes_down < 20_000


def test_a_checkpoint_still_serves_once_the_strategy_has_widened_the_model():
    lab, _ = lab_with([pretrained(), pretrained()])
    final = lab.run(pretrained(), 2, FedAdam(eta=0.001, fraction_evaluate=0))
    assert final[BODY].dtype == np.float64
    assert relative_error(lab.seen[0][-1][BODY], pretrained()[BODY]) < 1e-4


@pytest.mark.recovers
def test_a_checkpoint_that_changes_after_it_was_named_is_not_used():
    versions = iter([pretrained(), {}, {}])
    lab = Lab(
        head_only, 1, mods=[fedcomp.compression_mod_with(checkpoint=lambda _: next(versions))]
    )
    assert download_bytes(lab.grid(), pretrained(), 0) > 700_000
    assert relative_error(lab.seen[0][0][BODY], pretrained()[BODY]) < FIRST_ERROR["balanced"]


def test_asking_stops_once_nobody_had_a_checkpoint():
    lab, calls = lab_with([None, None])
    grid = lab.grid()
    for client in 0, 0, 1:
        exchange(grid, pretrained(), [client])
    assert calls == [0, 0, 0, 1]


def test_nobody_is_asked_about_a_small_model():
    lab, calls = lab_with([None])
    exchange(lab.grid(), {HEAD: pretrained()[HEAD]}, [0])
    assert calls == [0]


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_clients_with_the_checkpoint_start_from_a_fine_model_for_nothing(preset):
    lab, _ = lab_with([pretrained()] * 2, drift)
    lab.run(pretrained(), 1, preset=preset)
    assert relative_error(lab.seen[0][0][BODY], pretrained()[BODY]) < 2e-5
    assert lab.strategy.traffic.bytes_down < 1000


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_hundreds_of_frozen_layers_cost_a_byte_each_after_the_first_message(preset):
    head = {HEAD: np.random.default_rng(0).laplace(size=(10, 1000)).astype(np.float32)}
    frozen = {f"{i}.weight": normal(20, seed=i) for i in range(300)}
    spent = []
    for model in head, frozen | head:
        lab = Lab(lambda sent, *ids: head_only(sent, *ids), 2)
        lab.run(model, 4, preset=preset, seed=0)
        spent.append(sum(t.bytes_up + t.bytes_down for t in lab.strategy.traffic.rounds[1:]))
    assert spent[1] - spent[0] < 3 * 2 * (300 + 40)


def test_a_checkpoint_must_be_a_function():
    with pytest.raises(TypeError, match="function from the Context"):
        fedcomp.compression_mod_with(checkpoint=pretrained())


def test_a_client_that_holds_the_model_does_not_load_its_checkpoint_to_save_a_few_bytes():
    """A small tensor that is set back to its first values is nearly free from the checkpoint."""
    model, loads = pretrained() | {"gate": normal(200, seed=3)}, []
    first = dict(model)

    def load(context):
        loads.append(context.node_id)
        return first

    grid = Lab(drift, 2, mods=[fedcomp.compression_mod_with(checkpoint=load)]).grid(exact="gate")
    for _ in range(8):
        model = exchange(grid, model, [0, 1])[0]
    loads.clear()
    model = exchange(grid, model, [0])[0]
    assert exchange(grid, model | {"gate": first["gate"]}, [1])[1].keys() == model.keys()
    assert not loads
