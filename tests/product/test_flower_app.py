"""The apps under ``flwr run``, on Flower's simulation engine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

APPS = Path(__file__).parents[2] / "simulations"

pytestmark = pytest.mark.slow


def launch(app, config, nodes, folder):
    result_file = folder / "result.json"
    run = subprocess.run(
        [
            *(sys.executable, "-m", "fedcomp_simulations.launch", APPS / app),
            *("--run-config", f'{config} result-file="{result_file}"'),
            *("--federation-config", f"num-supernodes={nodes} client-resources-num-cpus=1"),
        ],
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    # flwr run exits with 0 even when the run fails.
    assert result_file.exists(), run.stdout + run.stderr
    return json.loads(result_file.read_text()), run


@pytest.mark.long
def test_the_secagg_app_learns_through_a_dropout(tmp_path):
    result, _ = launch("secagg-app", "num-server-rounds=4", 4, tmp_path)
    assert result["clients"] == [4, 4, 3, 4]
    assert result["accuracy"] > 0.7
    assert result["float32_up"] / result["bytes_up"] > 1.8  # It is too soon for much noise.


def test_the_app_learns_with_the_compression_in_its_run_config(tmp_path):
    report = tmp_path / "report.html"
    config = f'num-server-rounds=5 uplink="Quantize( bits = 2 )" report-file="{report}"'
    result, run = launch("pytorch-app", config, 3, tmp_path)
    assert "accuracy (client evaluation)" in report.read_text()
    assert result["accuracy"] > 0.85
    assert result["float32_up"] / result["bytes_up"] == pytest.approx(32 / 2.25, rel=0.02)
    assert result["ratio"] > 10
    assert run.stdout.count("Received 3 results and 0 failures") == 10
