"""Both directions folded under ``max``, and the ways in which that ends."""

import numpy as np
import pytest
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from helpers import assert_identical, assert_same_model, normal, relative_error
from lab import FIRST, Lab
from legacy_lab import LegacyLab, as_parameters

SHAPE, PACE = (200, 250), 0.005
DRIFT = normal(*SHAPE, seed=99, scale=PACE)


def start():
    return {"w": normal(*SHAPE, scale=0.1), "b": normal(200, seed=1, scale=0.1)}


def update(client, call):
    return DRIFT + normal(*SHAPE, seed=[client, call], scale=PACE)


def training(change=lambda u, client, call: u):
    def train(model, client, call):
        w, b = model.values()
        moved = w + change(update(client, call), client, call), b + DRIFT[:, 0]
        return {name: x.astype(np.float32) for name, x in zip(model, moved, strict=True)}

    return train


def run(train=None, rounds=8, inner=None, nodes=3, model=None, **options):
    lab = Lab(train or training(), nodes)
    lab.run(model or start(), rounds, inner, preset="max", seed=0, **options)
    return lab


def adopted_rounds(lab, client=0):
    """Whether the client got exactly the server's model, in each round that it trained."""
    models = {model["w"].tobytes() for model in lab.models}
    return [seen["w"].tobytes() in models for seen in lab.seen[client]]


def gain(moved, wanted):
    return np.vdot(moved, wanted) / np.vdot(wanted, wanted)


def test_the_server_adopts_what_clients_decode_at_a_sliver_of_a_bit():
    lab, results = Lab(training()), []
    strategy = fedcomp.CompressedStrategy(FedAvg(), preset="max", seed=0)
    result = strategy.start(
        lab.federation,
        to_record(start()),
        12,
        evaluate_fn=lambda _, x: results.append(to_arrays(x)),
    )
    for index in range(2, 12):
        assert_identical(lab.seen[1][index]["w"], results[index]["w"])
    assert_identical(lab.evaluated[2][-1]["w"], result.arrays["w"].numpy())
    last = strategy.traffic.rounds[-1]
    assert 8 * max(last.bytes_up, last.bytes_down) / 3 / DRIFT.size < 0.15
    assert gain(results[12]["w"] - results[2]["w"], 10 * DRIFT) == pytest.approx(1, abs=0.04)


def test_a_small_client_counts_for_its_weight_beside_a_large_one():
    class Weighted(FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in (replies := list(replies)):
                reply.content["metrics"]["num-examples"] = 1 + 3 * (
                    reply.metadata.src_node_id - FIRST
                )
            return super().aggregate_train(server_round, replies)

    train = training(lambda _, client, call: update(client, 1) - DRIFT)
    lab = run(train, 22, Weighted(fraction_evaluate=0), nodes=2)
    assert all(adopted_rounds(lab)[2:])
    moved = (lab.models[-1]["w"] - lab.models[2]["w"]) / 20
    gains = [gain(moved, update(client, 1) - DRIFT) for client in (0, 1)]
    assert gains == pytest.approx([0.2, 0.8], abs=0.03)


def test_lines_that_stand_still_stay_and_slow_ones_still_learn():
    paces = np.ones((SHAPE[0], 1), np.float32)
    paces[:20], paces[20:60] = 0, 1e-3

    def change(u, client, call):
        u[:, :5] = 0
        return u * paces

    lab = run(training(change), 30)
    moved = lab.models[-1]["w"] - start()["w"]
    assert (lab.seen[0][-1]["w"] == lab.models[-2]["w"])[60:, 5:].all()
    assert abs(moved[:20]).max() < 1e-6 > abs(moved[:, :5]).max()
    slow, wanted = moved[20:60, 5:], 30e-3 * DRIFT[20:60, 5:]
    assert gain(slow, wanted) == pytest.approx(1, abs=0.2)
    assert relative_error(slow, wanted) < 1200 / 30


class Chosen(FedAvg):
    def __init__(self, takes_part):
        super().__init__(fraction_evaluate=0)
        self.takes_part = takes_part

    def configure_train(self, server_round, *others):
        found = super().configure_train(server_round, *others)
        return [m for m in found if self.takes_part(m.metadata.dst_node_id - FIRST, server_round)]


@pytest.mark.recovers
def test_a_stale_a_new_and_a_forgetful_client_get_exactly_the_published_model():
    def takes_part(client, server_round):
        if (client, server_round) == (2, 9):
            lab.federation.contexts[FIRST + 2].state.clear()
        return server_round == 9 or client > 1 or (client == 0 and server_round < 3)

    lab = Lab(training(), 8)
    lab.run(start(), 9, Chosen(takes_part), preset="max")
    for client in range(8):
        assert_same_model(lab.seen[client][-1], lab.seen[7][-1])
    assert_identical(lab.seen[0][-1]["w"], lab.models[-2]["w"])
    stale, new = (lab.strategy._run.ledger.journal.clients[FIRST + c].bytes_down for c in (0, 1))
    assert stale < new / 2


class OwnLoop(FedAvg):
    def start(self, *arguments, **named):
        return super().start(*arguments, **named)


class Shrinks(FedAvg):
    """From a given round it decays the weights, which no fold can carry."""

    def __init__(self, first):
        super().__init__(fraction_evaluate=0)
        self.first = first

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        share = np.float32(0.98 if server_round >= self.first else 1)
        self.last = {name: x * share for name, x in to_arrays(arrays).items()}
        return to_record(self.last), metrics


@pytest.mark.parametrize(
    "inner",
    [
        lambda: flower.FedAvgM(server_momentum=0.5),
        lambda: flower.FedAdam(eta=0.005),
        flower.FedMedian,
        lambda: flower.DifferentialPrivacyServerSideFixedClipping(FedAvg(), 0.01, 10, 3),
        OwnLoop,
        lambda: Shrinks(1),
        lambda: Chosen(lambda client, server_round: client == server_round % 3),
    ],
    ids=["momentum", "adam", "median", "private", "own loop", "own rule", "few at a time"],
)
def test_nothing_is_adopted_where_the_strategy_rules_it_out(inner):
    assert not any(adopted_rounds(run(inner=inner())))


def test_a_trained_or_a_slow_start_is_never_replaced_by_its_rounding():
    trained = start() | {"w": start()["w"] * np.exp(normal(200, 1, seed=1, scale=0.2))}
    assert not any(adopted_rounds(run(model=trained)))
    slow = run(training(lambda u, *_: u / 100))
    assert relative_error(slow.models[-1]["w"], start()["w"]) < 1e-3


def test_a_start_that_only_looks_drawn_is_not_replaced_either():
    def train(model, *ids):
        return training()(model, *ids) | {"w": model["w"] + 0.05 * (start()["w"] - model["w"])}

    lab = run(train, 4)
    assert relative_error(lab.models[-1]["w"], start()["w"]) < 0.05


def test_it_ends_when_the_strategy_changes_its_rule():
    lab = run(rounds=10, inner=(inner := Shrinks(6)))
    assert adopted_rounds(lab) == [False] * 2 + [True] * 4 + [False] * 4
    assert_same_model(lab.models[-1], inner.last)
    assert gain(lab.models[-1]["w"] - 0.98 * lab.models[-2]["w"], DRIFT) == pytest.approx(
        1, abs=0.1
    )


def test_it_ends_when_few_clients_keep_up():
    inner = Chosen(lambda client, server_round: server_round < 6 or client // 2 == server_round % 4)
    lab = run(rounds=16, inner=inner, nodes=8)
    found = adopted_rounds(lab)
    assert found[3]
    assert not found[-1]


def test_zeros_survive_when_clients_start_to_prune():
    kept = normal(*SHAPE, seed=7) > -0.5

    def train(model, client, call):
        trained = training()(model, client, call)
        return trained | {"w": trained["w"] * (kept | (call < 5))}

    lab = run(train, 9)
    assert adopted_rounds(lab)[3]
    assert not any(model["w"][~kept].any() for model in [*lab.models[5:], lab.seen[0][-1]])


def test_a_sudden_large_update_is_not_drowned_in_the_noise_that_was_planned():
    lab = run(training(lambda u, client, call: u * (12 if call == 6 else 1)))
    wanted = 12 * np.mean([update(client, 6) for client in range(3)], axis=0)
    assert relative_error(lab.models[6]["w"] - lab.models[5]["w"], wanted) < 2
    assert not any(adopted_rounds(lab)[6:]), "adopting now would round a trained model coarsely"


def test_a_client_under_its_own_cap_still_counts():
    lab = Lab(training())
    lab.federation.contexts[FIRST].node_config["fedcomp-max-upload-bytes"] = 400
    final = lab.run(start(), 12, preset="max", seed=0)
    assert gain(final["w"] - lab.models[2]["w"], 10 * DRIFT) == pytest.approx(1, abs=0.05)


def test_tied_tensors_stay_tied():
    def train(model, client, call):
        return dict.fromkeys(model, model["w"] + update(client, call))

    lab = run(train, model={"w": start()["w"], "tied": start()["w"]})
    assert all(adopted_rounds(lab)[2:])
    assert_identical(*lab.models[-1].values())


def test_the_legacy_api_folds_too():
    lab, models = LegacyLab(training()), []
    inner = legacy.FedAvg(
        initial_parameters=as_parameters(start()),
        evaluate_fn=lambda _, arrays, config: models.append(arrays[0]),
    )
    lab.run(inner, 5, {"preset": "max"})
    assert_identical(lab.seen[0][-1]["0"], models[-2])
