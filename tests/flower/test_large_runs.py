"""The short cuts that large models and long runs take give the results of the long way."""

import numpy as np
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

import fedcomp
from fedcomp._compressors import sketch
from fedcomp._downlink import changes
from fedcomp._flower import records
from fedcomp._session import loop, matching
from fedcomp._uplink.reader import Upload
from fedcomp._wire import envelope
from fedcomp_client import spill, storage
from fedcomp_kernels import cpu
from helpers import assert_same_model, drift, normal, relative_error, small_model
from lab import FIRST, Lab, exchange


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or function(*a, **k))
    return calls


def unequal_weights(message, context, call_next):
    reply = call_next(message, context)
    reply.content["metrics"] = MetricRecord({"num-examples": 10 ** (context.node_id - FIRST)})
    return reply


@pytest.mark.parametrize("kind", [flower.FedAvg, flower.FedAvgM, flower.FedAdam])
def test_summing_replies_on_arrival_gives_flowers_own_mean(kind, monkeypatch):
    class Reading(kind):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    def run(inner):
        lab = Lab(mods=[fedcomp.compression_mod, unequal_weights])
        return lab.run(start, 1, inner(fraction_evaluate=0), seed=0, aggregation="mean")

    start = small_model() | {"steps": np.array([3])}
    expected, decoded = run(Reading), count_calls(monkeypatch, Upload, "change")
    values = count_calls(monkeypatch, Upload, "decode")
    found = run(kind)
    # Each first reply is decoded once more, to see whether it undoes the first download's error.
    assert [name for _, name in decoded].count("layer.weight") == 3 + 3
    assert [name for _, name, *_ in values].count("layer.weight") == 3
    for name, x in expected.items():
        assert found[name].dtype == x.dtype
        # Only the very largest weights differ, where single replies were kept within their range.
        is_off = abs(found[name] - x) > (1e-4 if kind is flower.FedAdam else 1e-7)
        assert is_off.sum() <= 2 * (name == "layer.weight")


class ReadingFedAvg(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize(("kind", "times"), [(flower.FedAvg, 0), (ReadingFedAvg, 1)])
def test_a_sketch_is_written_out_only_when_it_is_read(kind, times, monkeypatch):
    expanded, lab, start = count_calls(monkeypatch, cpu, "expand"), Lab(), small_model()
    counts = []
    for rounds in 2, 3:
        lab.run(start, rounds, kind(fraction_evaluate=0), seed=0, aggregation="mean")
        counts.append(len(expanded) - sum(counts))
    assert counts[1] - counts[0] == 3 * times


@pytest.mark.parametrize("kind", [flower.FedAvg, ReadingFedAvg])
def test_a_sketch_that_overflows_is_dropped_and_leaves_no_trace(kind, monkeypatch):
    def spoil(message, context, call_next):
        with monkeypatch.context() as patch:
            if context.node_config["partition-id"] == 1 and len(lab.seen[1]) == 1:
                patch.setattr(sketch, "nearest_code", lambda _: 0x7F7F)  # The largest gain.
            return call_next(message, context)

    def train(model, client, call):
        return {"w": model["w"] + (-1 if client == 1 else 1) * drift}

    start, drift = normal(200, 200, scale=0.1), normal(200, 200, seed=1, scale=0.002)
    lab = Lab(train, mods=[spoil, fedcomp.compression_mod])
    lab.run({"w": start}, 2, kind(fraction_evaluate=0), seed=0, aggregation="mean")
    moves = np.diff([model["w"] for model in lab.models], axis=0)
    shares = [np.vdot(move, drift) / np.vdot(drift, drift) for move in moves]
    assert shares == pytest.approx([1 / 3, 1], abs=0.03)


def test_a_stale_client_is_served_from_a_few_summed_spans(monkeypatch):
    lab, model = Lab(nodes=3), {"w": normal(60, 60, scale=0.1)}
    grid, added = lab.grid(), count_calls(monkeypatch, changes, "add_into")
    for step in range(103):
        model = exchange(grid, model, {1: [0, 1], 2: [0, 2]}.get(step, [0]))[0]
    exchange(grid, model, [0])
    assert not added, "no client has needed a span yet"
    exchange(grid, model, [1])
    added.clear()
    exchange(grid, model, [2])
    assert 0 < len(added) < 30
    for stale in 1, 2:
        assert_same_model(lab.seen[stale][-1], lab.seen[0][-1])


def test_a_part_past_msgpacks_limit_is_refused_by_name():
    with pytest.raises(ValueError, match="4 GiB for one tensor: split it"):
        envelope.seal(envelope.Kind.STATE, [np.zeros(2**30, np.float32)])


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.recovers
def test_a_large_state_is_read_in_place_and_checked(is_damaged, monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "_MOST_IN_CONTEXT", 1000)
    monkeypatch.setattr(spill, "_PIECE", 777)
    monkeypatch.setenv("FEDCOMP_STATE_DIR", str(tmp_path))
    lab, model = Lab(nodes=1), small_model() | {"odd": np.arange(3), "none": np.zeros(0)}
    grid = lab.grid(uplink="feedback(inner=quantize(bits=4))")
    model = exchange(grid, model, [0])[0]
    path = spill.Token.parse(lab.federation.contexts[FIRST].state["fedcomp"]["arrays"]).path
    data = bytearray(path.read_bytes())
    assert data.startswith(b"fcst")
    data[-5000] ^= is_damaged
    path.write_bytes(data)
    exchange(grid, model, [0])
    assert grid._run.ledger.event_counts["sent again"] == is_damaged
    assert relative_error(lab.seen[0][-1]["layer.weight"], model["layer.weight"]) < 0.01


def test_a_late_reply_is_collected_within_a_fiftieth_of_the_wait(monkeypatch):
    now, lab = [0.0], Lab(nodes=1)
    pull = lab.federation.pull_messages
    monkeypatch.setattr(loop.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(loop.time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    lab.federation.pull_messages = lambda ids: pull(ids) if now[0] > 9.2 else []
    assert exchange(lab.grid(), small_model(), [0])
    assert now[0] < 9.2 * 1.021


def personal_round(grid, models, kind="train"):
    sent = [
        Message(RecordDict({"arrays": records.to_record(model)}), FIRST + client, kind)
        for client, model in models.items()
    ]
    return {
        reply.metadata.src_node_id - FIRST: records.to_arrays(reply.content.get("arrays", {}))
        for reply in grid.send_and_receive(sent)
    }


def bits_down(grid, values):
    return 8 * grid.traffic.rounds[-1].bytes_down / values


def test_clients_go_on_from_a_common_model_to_their_own_beside_a_global_one():
    lab, common = Lab(nodes=12), small_model()
    grid, models = lab.grid(), dict.fromkeys(range(12), common)
    for step in range(8):
        sent, models = models, personal_round(grid, models)
        assert step == 0 or bits_down(grid, 12 * 50_200) < (3.5 if step == 1 else 2.5)
        for client, model in sent.items():
            assert (
                relative_error(lab.seen[client][-1]["layer.weight"], model["layer.weight"]) < 4e-3
            )
        if step > 2:
            common, before = drift(common, 0, step), grid.traffic.bytes_down
            exchange(grid, common, range(12), "evaluate")
            assert step == 3 or 8 * (grid.traffic.bytes_down - before) < 5 * 12 * 50_200


def test_groups_past_the_cap_on_memory_get_first_downloads_and_the_rest_keep_their_place(
    monkeypatch,
):
    monkeypatch.setattr(matching, "_MOST_BYTES", 0)
    lab = Lab(nodes=11)
    grid, models = lab.grid(), {c: drift(small_model(), c, 0) for c in range(11)}
    for _ in range(4):
        before = [tally.bytes_down for tally in grid._run.ledger.clients.values()]
        sent, models = models, personal_round(grid, models)
    after = [tally.bytes_down for tally in grid._run.ledger.clients.values()]
    assert (8 * np.subtract(after, before) / 50_200 < 3).tolist() == [True] * 8 + [False] * 3
    assert len(grid._run.session._matchers["arrays"]._uses) == 8
    assert relative_error(lab.seen[10][-1]["layer.weight"], sent[10]["layer.weight"]) < 1e-3
