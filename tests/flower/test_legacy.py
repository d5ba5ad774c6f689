"""flwr.server.strategy, NumPyClient, ServerAppComponents and DefaultWorkflow."""

import copy
import logging
import subprocess
import sys
import threading
import tracemalloc

import pytest
from flwr.client.mod import fixedclipping_mod
from flwr.server import strategy as legacy

import fedcomp
from fedcomp._flower import records
from fedcomp_simulations.launch.superlink import private_environment
from helpers import assert_same_model, drift, relative_error, small_model
from lab import FIRST
from legacy_lab import LegacyLab, numbered, serve

EITHER_SERVER = pytest.mark.parametrize("workflow", [False, True], ids=["server", "workflow"])


@EITHER_SERVER
def test_both_directions_shrink_and_the_start_comes_from_a_client(workflow, caplog):
    lab, plain = LegacyLab(), LegacyLab(mods=[])
    with caplog.at_level(logging.INFO, "flwr"):
        final = lab.run(legacy.FedAvg(), 8, {"aggregation": "mean"}, workflow=workflow)
    expected, start = plain.run(legacy.FedAvg(), 8, None), small_model()["layer.weight"]
    assert (
        relative_error(final["0"] - start, expected["0"] - start) < 1.3
    )  # Noise that is seen to do no harm.
    ours, theirs = (run.federation.bytes_up + run.federation.bytes_down for run in (lab, plain))
    assert theirs / ours > 15
    assert lab.strategy.traffic.float32_up == 8 * 3 * 4 * 50_200
    assert caplog.text.count("fewer bytes in total") == len(lab.strategy.traffic.rounds) == 8
    assert_same_model(lab.seen[0][-1], lab.evaluated[1][-2])


@EITHER_SERVER
def test_a_compressed_grid_serves_a_legacy_server_too(workflow):
    lab = LegacyLab()
    grid = fedcomp.CompressedGrid(lab.federation, aggregation="mean")
    lab.run(legacy.FedAvg(), 8, None, workflow=workflow, grid=grid)
    assert grid.traffic.rounds[-1].ratio > 15
    assert_same_model(lab.seen[0][-1], lab.seen[2][-1])


@EITHER_SERVER
@pytest.mark.parametrize("kind", ["train", "evaluate"])
@pytest.mark.recovers
def test_lost_state_is_mended_before_the_strategy_aggregates(workflow, kind):
    asked = []

    def forget(message, context, call_next):
        if context.node_config["partition-id"] == 1 and message.metadata.message_type == kind:
            asked.append(message)
            context.state.clear()
        return call_next(message, context)

    lab = LegacyLab(mods=[forget, fedcomp.compression_mod])
    lab.run(legacy.FedAvg(), 3, {}, workflow=workflow)
    assert len(asked) > 3
    assert lab.failures == [[]] * 3
    assert (len(lab.seen[1]), len(lab.evaluated[1])) == (3, 3)
    assert_same_model(lab.seen[1][-1], lab.seen[0][-1])


@EITHER_SERVER
@pytest.mark.recovers
def test_a_node_without_the_mod_is_told_from_one_that_raises(workflow, caplog):
    def only_some(message, context, call_next):
        if context.node_config["partition-id"] == 0:
            return call_next(message, context)
        return fedcomp.compression_mod(message, context, call_next)

    def flaky(model, client, call):
        if (client, call) == (1, 1):
            raise RuntimeError("out of memory")
        return drift(model, client, call)

    lab = LegacyLab(flaky, mods=[only_some], raise_errors=False)
    lab.run(legacy.FedAvg(), 3, {}, workflow=workflow)
    assert [len(failures) for failures in lab.failures] == [1, 0, 0]
    assert [len(lab.seen[client]) for client in range(3)] == [3, 3, 3]
    assert_same_model(lab.seen[0][-1], lab.models[-2])
    assert_same_model(lab.seen[1][-1], lab.seen[2][-1])
    assert caplog.text.count("lacks the mod") == 1


def test_a_damaged_result_becomes_a_failure():
    def damage(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 1:
            for key, data in records.payloads(reply.content).items():
                reply.content[key] = records.pack(data[:-3])
        return reply

    lab = LegacyLab(mods=[damage, fedcomp.compression_mod])
    lab.run(legacy.FedAvg(), 2, {})
    assert all("checksum" in str(failure) for (failure,) in lab.failures)


@pytest.mark.recovers
def test_a_mod_in_front_of_ours_gets_a_warning_and_plain_messages(caplog):
    lab = LegacyLab(mods=[fixedclipping_mod, fedcomp.compression_mod], raise_errors=False)
    private = legacy.DifferentialPrivacyClientSideFixedClipping(legacy.FedAvg(), 0, 0.1, 3)
    lab.run(private, 2, {})
    assert "List it first" in caplog.text
    assert_same_model(lab.seen[0][0], numbered(small_model().values()))


@EITHER_SERVER
def test_a_capped_node_still_gives_the_starting_model(workflow):
    lab = LegacyLab()
    for context in lab.federation.contexts.values():
        context.node_config["fedcomp-max-upload-bytes"] = 3000
    final = lab.run(legacy.FedAvg(), 1, {}, workflow=workflow)
    assert relative_error(final["0"], small_model()["layer.weight"]) < 0.01
    assert lab.strategy.traffic.bytes_up <= 3 * 3000


def test_thirty_results_take_the_memory_of_a_few_models():
    lab, inner = LegacyLab(nodes=30), legacy.FedAvg(fraction_evaluate=0)
    strategy, peaks = fedcomp.CompressedStrategy(inner), []
    aggregate = strategy.aggregate_fit

    def measured(*arguments):
        tracemalloc.start()
        try:
            return aggregate(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    vars(strategy)["aggregate_fit"] = measured
    serve(lab.federation, strategy, 2)
    assert peaks[-1] < 15 * 4 * 50_200


def test_results_act_as_lists_of_bytes():
    class Editing(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            tensors = results[0][1].parameters.tensors
            plain = list(tensors)
            assert tensors == plain == tensors[:] == copy.deepcopy(tensors) == tensors.copy()
            assert [b"", *plain] == [b""] + tensors  # noqa: RUF005
            tensors[0] = tensors.pop()
            assert (len(tensors), list(tensors)) == (1, plain[1:])
            return results[0][1].parameters, {}

    assert LegacyLab().run(Editing(fraction_evaluate=0), 1, {})["0"].shape == (200,)


@pytest.mark.recovers
def test_a_resend_has_the_rounds_timeout():
    release, lab = threading.Event(), LegacyLab()
    send, lifetimes = lab.federation.send_and_receive, []

    def second_attempt_hangs(messages, timeout=None):
        (meta,) = [message.metadata for message in messages]
        if (meta.dst_node_id, meta.group_id) == (FIRST, "2"):
            lifetimes.append(meta.ttl)
            lab.federation.contexts[FIRST].state.clear()
            assert len(lifetimes) == 1 or not release.wait(60)
        return send(messages, timeout=timeout)

    lab.federation.send_and_receive = second_attempt_hangs
    try:
        lab.run(legacy.FedAvg(fraction_evaluate=0), 2, {}, timeout=0.5)
    finally:
        release.set()
    assert lifetimes == [0.5, 0.5]
    assert [list(map(type, failures)) for failures in lab.failures] == [[], [TimeoutError]]


@EITHER_SERVER
@pytest.mark.parametrize("side", ["Client", "Server"])
def test_a_privacy_wrapper_on_the_outside_is_refused_before_anyone_trains(side, workflow):
    lab, wrapper = LegacyLab(), getattr(legacy, f"DifferentialPrivacy{side}SideFixedClipping")
    strategy = wrapper(fedcomp.CompressedStrategy(legacy.FedAvg()), 1, 0.1, 3)
    with pytest.raises(ValueError, match="Make CompressedStrategy the outermost"):
        serve(lab.federation, strategy, 1, workflow=workflow)
    assert not lab.seen


def test_attributes_pass_through_both_ways():
    inner = legacy.FedAvg(fraction_fit=0.7)
    strategy = fedcomp.CompressedStrategy(inner, preset="max")
    assert isinstance(strategy, legacy.Strategy)
    assert isinstance(strategy, fedcomp.CompressedStrategy)
    assert strategy.num_fit_clients(10) == (7, 2)
    strategy.fraction_fit = 0.5
    assert inner.fraction_fit == strategy.fraction_fit == 0.5
    with pytest.raises(ValueError, match="already compressed"):
        fedcomp.CompressedStrategy(strategy)


SCRIPT = """
import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.simulation import run_simulation
from fedcomp import CompressedStrategy, compression_mod

class Client(NumPyClient):
    def get_parameters(self, config):
        return [np.random.default_rng(0).standard_normal((300, 300), np.float32)]

    def fit(self, parameters, config):
        return [parameters[0] + np.float32(0.01)], 1, {}

means = []
record = lambda server_round, arrays, config: means.append(arrays[0].mean())
strategy = CompressedStrategy(FedAvg(fraction_evaluate=0, evaluate_fn=record))
run_simulation(
    ServerApp(server_fn=lambda _: ServerAppComponents(strategy=strategy, config=ServerConfig(4))),
    ClientApp(lambda context: Client().to_client(), mods=[compression_mod]),
    num_supernodes=2,
    backend_config={"client_resources": {"num_cpus": 1}},
)
print(means[-1] - means[0], strategy.traffic.ratio)
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_run_simulation_script(tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=private_environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    moved, ratio = map(float, run.stdout.split()[-2:])
    assert moved == pytest.approx(0.04, rel=0.05)
    assert ratio > 8
