"""A real SuperLink and two SuperNodes, with a relay between them."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest

from fedcomp_simulations.launch import deploy
from fedcomp_simulations.launch.superlink import free_port, private_environment, running, superlink

APP = Path(__file__).parents[2] / "simulations" / "traffic-app"
RESUMING_APP = Path(__file__).parent / "resuming-app"


@pytest.mark.slow
@pytest.mark.long
def test_differences_cross_the_wire_and_the_apps_state_survives():
    """At 10 million parameters, fedcomp's state is in a file."""
    first, second = deploy.rounds(APP, "balanced", megabytes=40, count=2)
    assert (first["remembered"], second["remembered"]) == ([1, 1], [2, 2])
    assert second["bytes_down"] < first["bytes_down"] / 2
    for way in "up", "down":
        framing = second[f"wire_{way}"] - second[f"bytes_{way}"]
        assert 0 < framing < 20_000 + second[f"bytes_{way}"] / 50
        assert second[f"wire_{way}"] < second[f"float32_{way}"] / 8


def resumable_run(home, env, folder, kill_in=0):
    """Run the app to its end, or kill its ServerApp while the clients train in a round."""
    folder.mkdir(exist_ok=True)
    config = f'folder="{folder}" pause-in={kill_in}'
    command = ["flwr", "run", str(RESUMING_APP), "private", "--stream", "--run-config", config]
    with running(command, env, home / "run.log") as run:
        deadline, sign = time.monotonic() + 600, folder / ("paused" if kill_in else "done")
        while not sign.exists():
            is_alive = run.poll() is None or sign.exists()
            assert is_alive and time.monotonic() < deadline, (home / "run.log").read_text()  # noqa: PT018
            time.sleep(0.1)
        if kill_in:
            os.kill(int((folder / "pid").read_text()), signal.SIGKILL)
            sign.unlink()
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.long
def test_a_killed_server_app_resumes_in_a_new_run(tmp_path):
    env = private_environment(tmp_path)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(superlink(tmp_path, env))
        for number in range(2):
            command = ["flower-supernode", "--insecure", "--host", "127.0.0.1"]
            command += ["--port", str(free_port()), "--superlink", f"127.0.0.1:{port}"]
            command += ["--node-config", f"partition-id={number}"]
            own = env | {"FEDCOMP_STATE_DIR": str(tmp_path / f"node {number}")}
            stack.enter_context(running(command, own, tmp_path / "supernodes.log"))
        before = resumable_run(tmp_path, env, tmp_path / "killed", kill_in=6)
        resumed = resumable_run(tmp_path, env, tmp_path / "killed")
        assert len(list((tmp_path / "node 0").iterdir())) == 1
        whole = resumable_run(tmp_path, env, tmp_path / "whole")
    assert len(before) == 5
    assert [line["round"] for line in resumed] == list(range(1, 9))
    assert resumed[5]["bytes_down"] < 2 * whole[5]["bytes_down"] < whole[0]["bytes_down"]
    assert resumed[-1]["total_bytes"] == pytest.approx(whole[-1]["total_bytes"], rel=0.1)
    progress = whole[0]["loss"] - whole[-1]["loss"]
    assert abs(resumed[-1]["loss"] - whole[-1]["loss"]) < progress / 100
    print(*before[-1:], resumed[5], whole[5], resumed[-1], whole[-1], sep="\n")
