"""CompressedStrategy and the mod, end to end."""

import logging
import re

import numpy as np
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp import strategy as flower

import fedcomp
from fedcomp._flower import records
from helpers import assert_same_model, relative_error, small_model
from lab import Lab

WEIGHT = "layer.weight"


def movement_error(rounds, inner=lambda: None, nodes=3, **options):
    """How far a compressed run ends from the plain one, relative to how far that moved."""
    start, lab = small_model(), Lab(nodes=nodes)
    plain = Lab(nodes=nodes).run(start, rounds, inner(), plain=True)[WEIGHT]
    compressed = lab.run(start, rounds, inner(), **options)[WEIGHT]
    return relative_error(compressed - start[WEIGHT], plain - start[WEIGHT]), lab.strategy.traffic


def test_two_lines_cut_total_traffic_more_than_tenfold():
    error, traffic = movement_error(20, nodes=10)
    assert traffic.ratio > 25
    assert error < 0.5


def test_max_moves_fewer_bytes_than_balanced():
    most, usual = (movement_error(20, preset=x, seed=0)[1].ratio for x in ("max", "balanced"))
    assert most > 1.6 * usual


def test_lossless_is_bit_exact_and_still_smaller():
    def fedavg():  # The order of a float sum must be the same in both runs.
        return flower.FedAvg(fraction_evaluate=0)

    error, traffic = movement_error(4, fedavg, nodes=2, preset="lossless")
    assert error == 0
    assert traffic.ratio > 1.2


def test_the_server_adds_updates_to_its_exact_model():
    error, _ = movement_error(10, uplink="raw", downlink="entropy(bits=0.1)")
    assert error < 1e-9


@pytest.mark.parametrize(
    "uplink",
    ["quantize(bits=8)", "feedback(inner=topk(0.5))", fedcomp.RandomSparse(0.2), "mean_sign"],
    ids=str,
)
def test_the_server_chooses_the_uplink(uplink):
    start, lab = small_model(), Lab(nodes=2)
    final = lab.run(start, 1, uplink=uplink, downlink="raw")
    compressor = fedcomp.from_spec(uplink)
    updates = [lab.replied[client][0][WEIGHT] - start[WEIGHT] for client in (0, 1)]
    local = compressor.compress(updates)
    wanted = relative_error(np.mean(compressor.decompress(local), axis=0), np.mean(updates, axis=0))
    assert relative_error(final[WEIGHT] - start[WEIGHT], np.mean(updates, axis=0)) == pytest.approx(
        wanted, rel=0.1
    )
    assert lab.strategy.traffic.bytes_up == pytest.approx(sum(c.nbytes for c in local), rel=0.05)


def test_feedback_state_lives_in_each_nodes_context():
    without, _ = movement_error(30, uplink="topk(0.8)")
    assert movement_error(30, uplink="feedback(inner=topk(0.8))")[0] < without / 4


@pytest.mark.parametrize(
    "downlink", ["entropy(bits=0.3)", "quantize(bits=1)", "topk(0.9)", "randk(0.8, rescale=true)"]
)
def test_no_downlink_drifts(downlink):
    lab = Lab(nodes=2)
    lab.run({WEIGHT: small_model()[WEIGHT][:60]}, 45, uplink="raw", downlink=downlink)
    seen, exact = ([model[WEIGHT] for model in run[:45]] for run in (lab.seen[0], lab.models))
    gaps = np.std(np.subtract(seen, exact), axis=(1, 2))
    assert max(gaps[30:]) < 1.2 * max(gaps[10:25]) < 0.015
    assert np.diff(seen, axis=0).any(axis=(1, 2)).all(), "only a fallback moved the model"
    assert_same_model(lab.seen[0][-1], lab.seen[1][-1])


def test_rounding_noise_is_independent_between_clients_and_rounds():
    update = np.full((200, 250), 1e-3, np.float32)
    lab = Lab(lambda model, *_: {WEIGHT: model[WEIGHT] + update}, nodes=16)
    start = {WEIGHT: small_model()[WEIGHT]}
    lab.run(start, 4, uplink="entropy(bits=0.5)", downlink="raw")
    errors = [relative_error(lab.models[r][WEIGHT] - start[WEIGHT], r * update) for r in (1, 4)]
    assert errors[0] < 1  # One reply alone has an error near 8.
    assert errors[1] == pytest.approx(errors[0] / 4, rel=0.2)


@pytest.mark.parametrize(
    ("inner", "bound"),
    [
        (lambda: flower.FedAdam(eta=0.002, tau=1e-3), 0.3),
        (lambda: flower.FedAvgM(server_momentum=0.5), 0.7),
        (flower.FedMedian, 0.05),
        (lambda: flower.FedTrimmedAvg(beta=0.2), 0.05),
    ],
    ids=["FedAdam", "FedAvgM", "FedMedian", "FedTrimmedAvg"],
)
def test_other_strategies_end_close_to_their_plain_run(inner, bound):
    error, traffic = movement_error(6, inner, nodes=5)
    assert error < bound
    assert traffic.ratio > 6


def test_traffic_is_the_bytes_that_really_travel():
    counted = {"down": 0, "up": 0}

    def count(message, context, call_next):
        counted["down"] += sum(map(len, records.payloads(message.content).values()))
        reply = call_next(message, context)
        counted["up"] += sum(map(len, records.payloads(reply.content).values()))
        return reply

    lab, plain = Lab(mods=[count, fedcomp.compression_mod]), Lab(mods=[])
    lab.run(small_model(), 5, flower.FedAvg())
    plain.run(small_model(), 5, flower.FedAvg(), plain=True)
    traffic = lab.strategy.traffic
    assert (traffic.bytes_down, traffic.bytes_up) == (counted["down"], counted["up"])
    assert (traffic.float32_down, traffic.float32_up) == (
        5 * 3 * 2 * 4 * 50_200,
        5 * 3 * 4 * 50_200,
    )
    assert sum(tally.bytes_up for tally in traffic.rounds) == traffic.bytes_up
    assert len(traffic.rounds) == 5
    ours, theirs = (run.federation.bytes_up + run.federation.bytes_down for run in (lab, plain))
    assert 0.8 * traffic.ratio < theirs / ours < traffic.ratio


@pytest.mark.parametrize("evaluating", [0, 1])
def test_each_round_logs_one_line(caplog, evaluating):
    lab = Lab()
    with caplog.at_level(logging.INFO, "flwr"):
        lab.run(small_model(), 3, flower.FedAvg(fraction_evaluate=evaluating))
    lines = re.findall(r"fedcomp: round (\d): (\S+) kB up, (\S+ k?)B down, (\S+)x", caplog.text)
    lines = [(n, up, down.replace(" k", "e3"), ratio) for n, up, down, ratio in lines]
    for number, (line, tally) in enumerate(zip(lines, lab.strategy.traffic.rounds, strict=True), 1):
        expected = number, tally.bytes_up / 1000, tally.bytes_down, tally.ratio
        assert [float(figure) for figure in line] == pytest.approx(expected, rel=0.01)


def test_a_client_with_the_mod_works_against_a_plain_server():
    lab = Lab()
    lab.run(small_model(), 1, plain=True)
    assert_same_model(lab.seen[0][0], small_model())


@pytest.mark.recovers
def test_a_client_without_the_mod_is_served_plain_with_one_warning(caplog):
    def only_some(message, context, call_next):
        if context.node_config["partition-id"] == 0:
            return fedcomp.compression_mod(message, context, call_next)
        message.content["arrays"].to_numpy_ndarrays()
        return call_next(message, context)

    lab = Lab(mods=[only_some], raise_errors=False)
    lab.run(small_model(), 3)
    assert [len(lab.seen[client]) for client in range(3)] == [3, 3, 3]
    assert_same_model(lab.seen[1][2], lab.models[2])
    assert caplog.text.count("lacks the mod") == 1


def test_the_inner_strategy_shows_through_and_a_second_start_goes_on():
    lab, strategy = Lab(), fedcomp.CompressedStrategy(flower.FedAvg(fraction_train=0.7))
    assert strategy.fraction_train == 0.7
    for rounds in 2, 4:
        strategy.start(
            grid=lab.federation, initial_arrays=records.to_record(small_model()), num_rounds=2
        )
        assert len(strategy.traffic.rounds) == rounds


def test_being_wrapped_by_another_strategy_is_reported(caplog):
    lab, strategy = Lab(), fedcomp.CompressedStrategy(flower.FedAvg())
    strategy.configure_train(1, records.to_record(small_model()), ConfigRecord(), lab.federation)
    assert "Make it the outermost strategy" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preset": "maximum"}, "unknown preset 'maximum'"),
        ({"uplink": "quantise"}, "uplink: unknown compressor"),
        ({"downlink": "topk(2)"}, "downlink: sparse_rate"),
    ],
)
def test_bad_options_are_refused_before_the_run(options, cause):
    with pytest.raises(ValueError, match=cause):
        fedcomp.CompressedStrategy(flower.FedAvg(), **options)


def test_wrong_things_to_wrap_are_refused():
    with pytest.raises(TypeError, match=r"flwr\.serverapp\.strategy"):
        fedcomp.CompressedStrategy(flower.FedAvg)
    with pytest.raises(ValueError, match="already compressed"):
        fedcomp.CompressedStrategy(fedcomp.CompressedStrategy(flower.FedAvg()))
    with pytest.raises(ValueError, match="already compressed"):
        fedcomp.CompressedGrid(Lab().grid())


def test_clipped_updates_are_not_lengthened():
    from flwr.clientapp.mod import fixedclipping_mod

    def private():
        return flower.DifferentialPrivacyClientSideFixedClipping(
            flower.FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1), 0, 0.1, 1
        )

    lab = Lab(nodes=1, mods=[fedcomp.compression_mod, fixedclipping_mod])
    lab.run(small_model(), 3, private())
    moved = np.concatenate([(lab.models[3][name] - x).ravel() for name, x in lab.models[2].items()])
    assert np.linalg.norm(moved) == pytest.approx(0.1, rel=1e-3)
    assert lab.strategy.traffic.plain_up > 10 * lab.strategy.traffic.bytes_up
