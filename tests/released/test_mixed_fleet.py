"""Each released commit's server and clients, with today's."""

import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import fleet
import numpy as np
import pytest
from flwr.clientapp import ClientApp

from fedcomp.testing import Federation
from helpers import assert_identical, relative_error

ROOT = Path(__file__).parents[2]
RELEASES = ["50161f0"]
FOLDERS = ".", "client", "server", "kernels"
ALWAYS = range(fleet.ROUNDS + 2)
EARLY, LATE = ALWAYS[:3], ALWAYS[3:]
RUNS = {
    "balanced": ("message", {}),
    "max": ("message", {"preset": "max"}),
    "lossless": ("message", {"preset": "lossless"}),
    "ratio": ("message", {"ratio": 12}),
    "feedback": ("message", {"uplink": "feedback(inner=topk(0.5))", "downlink": "quantize"}),
    "summable": ("message", {"uplink": "qsgd_max_norm_two_scale"}),
    "legacy": ("legacy", {}),
    "secagg": ("secagg", {}),
}

pytestmark = [pytest.mark.slow, pytest.mark.recovers, pytest.mark.xdist_group("released")]


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """A process that runs a released commit."""
    command = ["git", "-C", ROOT, "archive", request.param, "fedcomp", *FOLDERS[1:]]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True, check=False)
    if not archive or archive.returncode:
        pytest.skip(f"this copy has no git history, so commit {request.param} cannot be run")
    tree = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tree, filter="data")
    ours, theirs = multiprocessing.Pipe()
    Federation(ClientApp(), 1)  # This lets the process build messages.
    with subprocess.Popen(
        [sys.executable, fleet.__file__, str(theirs.fileno())],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(tree / name) for name in FOLDERS)},
        pass_fds=[theirs.fileno()],
    ) as process:
        theirs.close()
        try:
            assert Path(ours.recv()).is_relative_to(tree)
            yield fleet.Peer(ours)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def plain():
    return fleet.run_server("message", None, {}, (), None)["models"]


def assert_trained(trace, plain, name):
    """Every client trained once a round on one model, and the result is the plain run's."""
    assert trace["errors"] == []
    for client in range(fleet.NODES):
        for ours, first in zip(trace["received"][client], trace["received"][0], strict=True):
            for pair in zip(ours, first, strict=True):
                assert_identical(*pair)
    assert len(trace["received"][0]) == fleet.ROUNDS
    (weight, _, variance, count, *_), wanted = trace["models"][-1], plain[-1]
    moved, expected = (x - fleet.start()[0] for x in (weight, wanted[0]))
    assert np.vdot(moved, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.1)
    noise = {"lossless": 1e-9, "max": 6, "secagg": 4}.get(name, 0.45)  # Over the movement's energy.
    assert relative_error(moved, expected) < noise
    np.testing.assert_allclose(variance, wanted[2], rtol=0.1)
    assert count == pytest.approx(fleet.ROUNDS)
    assert trace["ratio"] > (1.5 if name == "lossless" else 2.5)


@pytest.mark.parametrize("name", RUNS)
def test_todays_server_with_released_clients_and_one_that_is_upgraded(released, plain, name):
    trace = fleet.run_server(*RUNS[name], {0: ALWAYS, 1: EARLY}, [4], released)
    assert_trained(trace, plain, name)
    assert len(trace["payloads"][1]) == len(trace["payloads"][2]), "the upgrade cost a resend"


@pytest.mark.parametrize("name", RUNS)
def test_a_released_server_with_todays_clients_and_one_that_is_upgraded(released, plain, name):
    trace = released.call("run_server", *RUNS[name], {0: ALWAYS, 1: LATE}, [4])
    assert_trained(trace, plain, name)
    assert len(trace["payloads"][1]) == len(trace["payloads"][2]), "the upgrade cost a resend"


def test_a_client_that_is_rolled_back_to_a_release_carries_on(released, plain):
    assert_trained(fleet.run_server("message", {}, {0: LATE}, (), released), plain, "balanced")


@pytest.mark.parametrize("api", ["message", "legacy", "secagg"])
def test_folding_ends_when_a_client_is_rolled_back_to_a_release(released, plain, api):
    trace = fleet.run_server(api, {"preset": "max", "seed": 0}, {0: ALWAYS[4:]}, (), released)
    assert trace["errors"] == []
    weights = [[model[0] for model in trace["received"][client]] for client in range(fleet.NODES)]
    assert_identical(np.array(weights[0]), np.array(weights[1]))
    is_adopted = [
        (ours == model[0]).all() for ours, model in zip(weights[0], trace["models"], strict=False)
    ]
    assert is_adopted == [False, False, True, True, False]
    moved, expected = (models[-1][0] - models[3][0] for models in (trace["models"], plain))
    assert np.vdot(moved, expected) / np.vdot(expected, expected) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("name", ["balanced", "max", "legacy"])
def test_released_clients_are_asked_for_what_the_roles_need(released, plain, name):
    trace = fleet.run_server(*RUNS[name], dict.fromkeys(range(fleet.NODES), ALWAYS), (), released)
    assert_trained(trace, plain, name)
    *_, moment, uneven = trace["models"][-1]
    np.testing.assert_allclose(moment, plain[-1][4], atol=1e-7)
    np.testing.assert_allclose(uneven / fleet.ROWS, plain[-1][5] / fleet.ROWS, atol=1e-4)
    np.testing.assert_allclose(
        trace["received"][0][-1][5] / fleet.ROWS, plain[-2][5] / fleet.ROWS, atol=1.5
    )
    assert len(trace["payloads"][0][-2]) < 90 * 120, "the plain weight should be rounded"


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_a_released_client_with_a_cap_of_its_own_still_takes_part(released, api, caplog):
    trace = fleet.run_server(api, {}, {0: ALWAYS}, (), released, cap=4000)
    assert len(trace["errors"]) == caplog.text.count("upgrade it") == 1
    assert len(trace["received"][0]) == fleet.ROUNDS + 1  # It trains again after its refusal.
