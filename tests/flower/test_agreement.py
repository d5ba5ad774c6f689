"""Clients settling on one grid through Flower."""

import json
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Error, Message
from flwr.server import strategy as legacy

import fedcomp
from fedcomp._compressors.summable.maxnorm import max_norm_methods
from fedcomp._flower import records
from fedcomp._session.client_state import Section
from fedcomp._session.proposals import read_proposal
from fedcomp._session.wire import Download
from fedcomp._wire.envelope import Kind, unseal
from fedcomp_client.storage import state_of
from helpers import BUILT_IN, normal, relative_error, small_model, tamper
from lab import FIRST, Lab, exchange, messages
from legacy_lab import LegacyLab, as_parameters

FIGURES = json.loads((Path(__file__).parents[1] / "compressors/published.json").read_text())
SHARED = [name for name in BUILT_IN if max_norm_methods(fedcomp.from_spec(name))]
ZEROS = {"weight": np.zeros((20, 30), np.float32)}


def exchanges_needed(name):
    return 3 if name.endswith("scale") else 2


class Wire:
    """A mod outside ours. It keeps what crosses, and ``fault`` may change a client's nth reply."""

    def __init__(self, fault=lambda client, nth, reply, context: reply):
        self.fault, self.down, self.up = fault, {}, {}

    def __call__(self, message, context, call_next):
        client = context.node_config["partition-id"]
        for data in records.payloads(message.content).values():
            held = state_of(context).load(Section.MODELS, "arrays").version
            self.down.setdefault(client, []).append((data, held))
        reply = call_next(message, context)
        found = records.payloads(reply.content).values() if reply.has_content() else [b""]
        self.up.setdefault(client, []).extend(found)
        return self.fault(client, len(self.up[client]), reply, context)


def scaled_lab(wire=None, scales=(1, 2, 4)):
    def train(model, client, call):
        return {"weight": model["weight"] + scales[client] * normal(20, 30, seed=[client, call])}

    return Lab(train, mods=[wire or Wire(), fedcomp.compression_mod])


def on_grid(x, norm, levels=255):
    return np.allclose(x * levels / norm, np.rint(x * levels / norm), atol=1e-3)


def test_the_published_agreement():
    figures, wire = FIGURES["agreement"], Wire()
    lab = Lab(
        lambda _, client, call: {"weight": np.float32(figures["clients"][client])},
        mods=[wire, fedcomp.compression_mod],
    )
    grid = lab.grid(uplink=f"qsgd_max_norm_multi_scale({figures['bits']})", downlink="raw")
    replies = exchange(grid, {"weight": np.zeros(6, np.float32)}, range(3))
    for client, choices in enumerate(figures["choices_corrected"]):
        data, version = wire.down[client][2]
        proposed = read_proposal(wire.up[client][1], version)
        agreed = read_proposal(unseal(data, Kind.DOWNLOAD, Download).request.stage.agreed, version)
        assert (2 - proposed.masks["weight", 6]).tolist() == choices
        assert (2 - agreed.masks["weight", 6]).tolist() == figures["agreed_corrected"]
        assert agreed.norm == figures["shared_norm"]
        levels = 2 ** np.array(figures["bits"])[figures["agreed_corrected"]] - 1
        assert on_grid(replies[client]["weight"], agreed.norm, levels)


@pytest.mark.parametrize("name", SHARED)
def test_each_method_trains_once_a_round_and_counts_every_exchange(name):
    wire = Wire()
    lab = Lab(mods=[wire, fedcomp.compression_mod])
    ours = lab.run(small_model(), 2, uplink=name, downlink="raw")
    assert [len(lab.seen[client]) for client in range(3)] == [2] * 3
    assert [len(wire.up[client]) for client in range(3)] == [2 * exchanges_needed(name)] * 3
    traffic = lab.strategy.traffic
    assert len(traffic.rounds) == 2
    assert traffic.bytes_up == sum(len(data) for sent in wire.up.values() for data in sent)
    assert traffic.bytes_down == sum(len(data) for got in wire.down.values() for data, _ in got)
    assert traffic.float32_up == traffic.float32_down == 2 * 3 * 4 * 50_200
    start, plain = small_model()["layer.weight"], Lab().run(small_model(), 2, plain=True)
    error = relative_error(ours["layer.weight"] - start, plain["layer.weight"] - start)
    assert error < (0.85 if "rand_k" in name else 0.15 if "nuqsgd" in name else 0.001)
    assert all(list(c.state) == ["fedcomp"] for c in lab.federation.contexts.values())


def test_all_clients_use_the_largest_norm():
    lab = scaled_lab()
    replies = exchange(lab.grid(uplink="qsgd_max_norm"), ZEROS, range(3))
    norm = abs(lab.replied[2][0]["weight"]).max()
    assert all(on_grid(reply["weight"], norm) for reply in replies.values())


def test_all_clients_keep_the_same_block_whatever_they_left_untouched():
    step = np.sign(noise := normal(*ZEROS["weight"].shape)) + noise / 9

    def train(model, client, call):
        return {"first": model["first"] + client * normal(10, 30), "weight": model["weight"] + step}

    grid = Lab(train).grid(uplink="global_rand_k_max_norm(k=300)", downlink="raw")
    model, covered = {"first": np.zeros((10, 30), np.float32), **ZEROS}, 0
    for _ in range(3):
        kept = [reply["weight"] != 0 for reply in exchange(grid, model, range(3)).values()]
        assert (kept[0] == kept[1]).all()
        assert (kept[0] == kept[2]).all()
        covered += kept[0]
    assert (covered == 1).all()


@pytest.mark.parametrize("name", ["qsgd_max_norm", "qsgd_max_norm_two_scale"])
def test_a_norm_from_earlier_rounds_takes_one_exchange_and_loses_nothing(name):
    def train(model, client, call):
        return {
            "weight": model["weight"] + {2: 30}.get(call, 1) * normal(20, 30, seed=[client, call])
        }

    wire = Wire()
    lab = Lab(train, mods=[wire, fedcomp.compression_mod])
    grid = lab.grid(uplink=f"{name}(agreement=earlier)")
    got = [exchange(grid, ZEROS, range(3))[0]["weight"] for _ in range(4)]
    assert len(wire.up[0]) == exchanges_needed(name) + 3
    first_norm = max(abs(lab.replied[client][0]["weight"]).max() for client in range(3))
    assert abs(got[1]).max() == pytest.approx(first_norm)
    assert relative_error(sum(got), sum(reply["weight"] for reply in lab.replied[0])) < 0.002


def lose_state(reply, context):
    context.state.pop("fedcomp", None)
    return reply


def lose_update(reply, context):
    context.state.pop("fedcomp.pending", None)
    return reply


def fail(reply, context):
    return Message(error=Error(0, "out of battery"), metadata=reply.metadata)


def damage(reply, context):
    data = records.payloads(reply.content)["arrays"]
    reply.content["arrays"] = records.pack(tamper(data, lambda b: b.__setitem__(0, float("nan"))))
    return reply


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (fail, "out of battery"),
        (damage, "the proposal is malformed"),
    ],
)
@pytest.mark.recovers
def test_a_client_that_fails_between_exchanges_costs_only_its_own_reply(fault, cause, nth):
    armed = []
    wire = Wire(lambda c, n, *rest: fault(*rest) if armed and (c, n) == (1, 3 + nth) else rest[0])
    lab = scaled_lab(wire)
    grid = lab.grid(uplink="qsgd_max_norm_two_scale")
    exchange(grid, ZEROS, range(3))
    armed.append(True)
    replies = exchange(grid, ZEROS, range(3))
    assert cause in replies.pop(1).reason
    for client, reply in replies.items():
        assert relative_error(reply["weight"], lab.replied[client][-1]["weight"]) < 0.02
    again = exchange(grid, ZEROS, range(3))[1]["weight"]
    assert relative_error(again, lab.replied[1][-1]["weight"]) < 0.02


@pytest.mark.parametrize("nth", [1, 2, 3])
def test_a_client_that_falls_silent_is_left_behind_at_the_timeout(nth):
    wire = Wire()
    lab = scaled_lab(wire)
    pull = lab.federation.pull_messages

    def without_the_silent(ids):
        is_silent = len(wire.up[1]) >= nth
        return [r for r in pull(ids) if not is_silent or r.metadata.src_node_id != FIRST + 1]

    lab.federation.pull_messages = without_the_silent
    replies = exchange(lab.grid(uplink="qsgd_max_norm_two_scale"), ZEROS, range(3), timeout=0.2)
    assert sorted(replies) == [0, 2]
    assert relative_error(replies[2]["weight"], lab.replied[2][0]["weight"]) < 0.01


def test_a_loop_that_pushes_and_pulls_never_waits_for_a_straggler():
    lab = scaled_lab()
    grid = lab.grid(uplink="qsgd_max_norm")
    ids = list(grid.push_messages(messages(ZEROS, range(3))))
    for id_, client in zip(ids, range(3), strict=True):
        (reply,) = [reply for _ in range(2) for reply in grid.pull_messages([id_])]
        assert reply.content["metrics"]["num-examples"] == 1
        found = reply.content["arrays"]["weight"].numpy()
        assert relative_error(found, lab.replied[client][0]["weight"]) < 0.001


def test_error_feedback_is_measured_and_applied_once():
    lab = scaled_lab()
    grid = lab.grid(uplink="feedback(inner=qsgd_max_norm_biased(3))")
    got = sum(exchange(grid, ZEROS, range(3))[0]["weight"] for _ in range(30))
    assert abs(got - sum(reply["weight"] for reply in lab.replied[0])).max() < 3


@pytest.mark.parametrize("workflow", [False, True])
@pytest.mark.parametrize("name", ["qsgd_max_norm", "qsgd_max_norm_two_scale"])
def test_the_legacy_api_keeps_its_weights_and_metrics(name, workflow):
    def run(options):
        lab, metrics = LegacyLab(), []
        inner = legacy.FedAvg(
            initial_parameters=as_parameters(small_model()),
            fit_metrics_aggregation_fn=lambda found: metrics.append(sorted(found)) or {},
        )
        return lab.run(inner, 2, options, workflow=workflow)["0"], metrics, len(lab.seen[0])

    ours, plain = run({"uplink": name, "downlink": "raw"}), run(None)
    start = small_model()["layer.weight"]
    assert relative_error(ours[0] - start, plain[0] - start) < 0.001
    assert ours[1:] == plain[1:]


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize("fault", [lose_state, lose_update])
@pytest.mark.recovers
def test_a_client_that_loses_its_update_trains_again_and_uploads_exactly(fault, nth):
    lab = scaled_lab(Wire(lambda c, n, *rest: fault(*rest) if (c, n) == (1, nth) else rest[0]))
    replies = exchange(lab.grid(uplink="qsgd_max_norm_two_scale"), ZEROS, range(3))
    assert [len(lab.seen[client]) for client in range(3)] == [1, 2, 1]
    np.testing.assert_array_equal(replies[1]["weight"], lab.replied[1][-1]["weight"])
    assert relative_error(replies[0]["weight"], lab.replied[0][-1]["weight"]) < 0.02
    assert list(lab.federation.contexts[FIRST + 1].state) == ["fedcomp"]
