"""What compare says about a user's own tensors."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._cli.bandwidth import bits_per_second
from fedcomp._compressors.parts.normal_rounding import bits_for
from helpers import drift, normal
from lab import Lab

BEFORE = {"weight": normal(200, 300), "bias": normal(200, seed=1), "steps": np.array(3)}
AFTER = {
    "weight": BEFORE["weight"] + normal(200, 300, seed=2, scale=0.01),
    "bias": BEFORE["bias"] + normal(200, seed=3, scale=0.01),
    "steps": np.array(4),
}
UPDATE = {**{name: AFTER[name] - BEFORE[name] for name in AFTER}, "steps": AFTER["steps"]}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in ("before", BEFORE), ("after", AFTER), ("update", UPDATE):
        np.savez(name, **model)


def test_each_figure_is_that_of_the_real_payload(command):
    said = command("compare", "before.npz", "after.npz", "--json", "--bandwidth", "2 MB/s")
    figures = json.loads(said.out)
    assert figures["values"] == 60201
    assert len(figures["methods"]) > 8
    assert not said.err  # Not even a progress bar, since this is no terminal.
    for row in figures["methods"]:
        data = fedcomp.encode(UPDATE, row["spec"], seed=0)
        found, wanted = (
            np.concatenate([model["weight"].ravel(), model["bias"]], dtype=float)
            for model in (fedcomp.decode(data), UPDATE)
        )
        assert row["bytes"] == len(data)
        assert row["ratio"] == pytest.approx(32 / row["bits_per_value"])
        assert row["ratio"] == pytest.approx(4 * 60201 / len(data))
        assert row["transfer_seconds"] == pytest.approx(len(data) / 2e6)
        assert row["error"] == pytest.approx(np.sum((found - wanted) ** 2) / np.sum(wanted**2))
        assert row["unbiased"] == fedcomp.from_spec(row["spec"]).unbiased


def test_the_last_column_can_be_pasted(command, tmp_path):
    table = command("compare", "update.npz", "--plot", "The Curve.PNG").out
    options = re.findall(r'(preset|uplink)="(.*)"$', table, re.MULTILINE)
    assert ("preset", "balanced") in options
    assert len(options) > 8
    for key, value in options:
        fedcomp.CompressedStrategy(FedAvg(), **{key: value})
    assert (tmp_path / "The Curve.PNG").read_bytes().startswith(b"\x89PNG")


def test_a_preset_spends_less_for_more_clients(command):
    def bits(clients):
        words = "compare", "update.npz", "--json", "--methods", " Balanced", "--clients", clients
        return json.loads(command(*words).out)["methods"][0]["bits_per_value"]

    assert bits("2") == pytest.approx(bits_for(1.2), rel=0.1)
    assert bits("100") == pytest.approx(bits_for(4), rel=0.1)


def test_a_presets_row_is_near_what_a_run_comes_to_send(command):
    lab, model = Lab(drift, nodes=4), {"weight": normal(200, 300, scale=0.1)}
    lab.run(model, 8, seed=0)
    np.savez("before", **model)
    np.savez("after", **drift(model, 0, 1))
    said = command("compare", "before.npz", "after.npz", "--clients", 4, "--json")
    (row,) = [row for row in json.loads(said.out)["methods"] if row["preset"] == "balanced"]
    assert 4 * row["bytes"] == pytest.approx(lab.strategy.traffic.rounds[-1].bytes_up, rel=0.35)


def test_a_pair_may_be_saved_in_two_ways(command):
    np.savez("numbered", *BEFORE.values())
    named = {f"module.{name}": torch.from_numpy(x) for name, x in AFTER.items()}
    torch.save({"state_dict": named, "epoch": 1}, "after.pt")
    for before in "numbered.npz", "before.npz":
        said = command("compare", before, "after.pt", "--json", "--methods", "nf4")
        assert json.loads(said.out)["methods"][0]["bytes"] == len(fedcomp.encode(UPDATE, "nf4"))
        assert "removed 'module.'" in said.err


@pytest.mark.parametrize(("name", "move"), [("norm.running_mean", 0.5), ("arr_4", 50)])
def test_running_statistics_do_not_hide_the_error(name, move, command):
    np.savez("with", **UPDATE, **{name: normal(64, scale=move)})
    first, second = (
        command("compare", file, "--json", "--methods", "nf4")
        for file in ("with.npz", "update.npz")
    )
    assert repr(name) in first.err
    (ours,), (theirs,) = (json.loads(said.out)["methods"] for said in (first, second))
    assert ours["error"] == theirs["error"]
    assert ours["bytes"] > theirs["bytes"]


def test_numbered_arrays_pair_by_number(command):
    layers = [normal(40, 40, seed=i) for i in range(12)]
    np.savez("numbered", *layers)
    safetensors.numpy.save_file({str(i): x for i, x in enumerate(layers)}, "same")
    assert "no finite float differs" in command.fails("compare", "numbered.npz", "same")


def test_what_cannot_be_done_is_said_and_the_rest_is_shown(command):
    np.savez("broken", **UPDATE, diverged=np.array([np.nan, 1]))
    said = command("compare", "broken.npz", "--json", "--methods", "second_moment_4bit", "raw")
    assert [(row["spec"], row["error"]) for row in json.loads(said.out)["methods"]] == [("raw", 0)]
    assert "'diverged'" in said.err
    assert "left out" in said.err


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({**AFTER, "head": np.ones(2)}, "other.npz has the tensor 'head'"),
        ({**AFTER, "bias": np.ones(2)}, "'bias' has shape (200,) in before.npz"),
        ({"arr_0": np.ones(2)}, "has 3 tensors"),
        (BEFORE, "no finite float differs"),
    ],
)
def test_a_mismatched_pair(other, cause, command):
    np.savez("other", **{f"module.{name}": x for name, x in other.items()})
    assert cause in command.fails("compare", "before.npz", "other.npz")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (["--methods", "topk(99)"], "sparse_rate must be"),
        (["--methods", "quantize(bits=4"], "the end is not"),
        (["--plot", "curve.txt"], "must end in"),
        *((["--bandwidth", rate], "--bandwidth takes") for rate in ("fast", "0", "1.2.3", "1e999")),
    ],
)
def test_a_wrong_option(option, cause, command):
    assert cause in command.fails("compare", "update.npz", *option)


@pytest.mark.parametrize(
    "text",
    [
        "16",
        " 16 Mbps",
        "16mbit/s",
        "16M",
        "1.6e1",
        "2MB/s",
        "2 mbytes/s",
        "16000 kb/s",
        "1953.125 KiB/s",
    ],
)
def test_bandwidth_as_typed(text):
    assert bits_per_second(text) == 16e6
