"""compare's forecast, against real runs of a network."""

import json
import random

import numpy as np
import pytest
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import strategy as flower

import fedcomp
from fedcomp_simulations.workloads.digits import Digits
from fedcomp_simulations.workloads.workload import Schedule
from lab import Lab

DIGITS = Digits(Schedule(8, 8, 12), 0)


@pytest.fixture
def forecast(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    np.savez("before", **DIGITS.initial_model())
    np.savez("after", **DIGITS.train_client(DIGITS.initial_model(), 0, 1))

    def rows(*words):
        said = command("compare", "before.npz", "after.npz", "--methods", "nf4", "--json", *words)
        return {row["preset"]: row for row in json.loads(said.out)["forecast"]}

    return rows


@pytest.mark.parametrize(("cohort", "privacy"), [(2, "none"), (8, "none"), (2, "client-clipping")])
def test_the_total_is_within_a_third_of_a_real_runs(cohort, privacy, forecast):
    inner = flower.FedAvg(cohort / 8, 0)
    mods = [fedcomp.compression_mod]
    if privacy != "none":
        inner = flower.DifferentialPrivacyClientSideFixedClipping(inner, 0.01, 1, cohort)
        mods.append(fixedclipping_mod)
    random.seed(0)
    (lab := Lab(DIGITS.train_client, 8, mods=mods)).run(DIGITS.initial_model(), 12, inner, seed=0)
    words = "--rounds", 12, "--clients", cohort, "--total-clients", 8, "--privacy", privacy
    rows, real = forecast(*words, "--bandwidth", "1 MB/s"), lab.strategy.traffic
    total = rows["balanced"]["bytes_up"] + rows["balanced"]["bytes_down"]
    assert total == pytest.approx(real.bytes_up + real.bytes_down, rel=1 / 3)
    assert rows["off"]["bytes_up"] == real.float32_up
    assert rows["balanced"]["transfer_seconds"] == pytest.approx(total / cohort / 1e6, rel=1e-3)


def test_a_checkpoint_spares_the_first_download_and_secure_sums_cost_more(forecast):
    usual, held, secure = (
        forecast("--rounds", 2, "--clients", 2, *words)["balanced"]
        for words in ([], ["--has-checkpoint"], ["--privacy", "SecAgg"])
    )
    assert held["bytes_down"] < usual["bytes_down"] / 2
    assert secure["bytes_up"] > 2 * usual["bytes_up"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a", "b", "--has-checkpoint"], "needs --rounds"),
        (["a", "--rounds", 3], "before and after"),
        (["a", "b", "--rounds", 3, "--total-clients", 4], "fewer than the 10"),
    ],
)
def test_mistakes(words, cause, command):
    assert cause in command.fails("compare", *words)
