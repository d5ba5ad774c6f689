"""The undone share: how it is measured, what the presets do about it, and what users are told."""

import json

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg, FedMedian

import fedcomp
from fedcomp._control.plan import Reason
from helpers import drift, normal, relative_error, small_model
from lab import Lab

SHAPE = 50, 60
GOALS = [normal(*SHAPE) + normal(*SHAPE, seed=1 + client) for client in range(3)]


def descend(model, client, call):
    """A convex problem, beside a tensor that only wanders."""
    others = drift({n: x for n, x in model.items() if n != "w"}, client, call)
    return {"w": model["w"] - np.float32(0.3) * (model["w"] - GOALS[client]), **others}


def report_of(lab, tmp_path):
    fedcomp.write_report(lab.strategy, path := tmp_path / "report.json")
    return json.loads(path.read_text())


def rows_of(report, index):
    return {row["name"]: row for row in report["rounds"][index]["tensors"]}


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("strategy", [FedAvg, FedMedian])
def test_a_convex_problem_converges_as_without_compression(preset, strategy, caplog):
    start = {"w": normal(*SHAPE, seed=9)}
    plain = Lab(descend).run(start, 45, strategy(fraction_evaluate=0), plain=True)["w"]
    ours = (lab := Lab(descend)).run(start, 45, strategy(fraction_evaluate=0), preset=preset)["w"]
    assert relative_error(ours, plain) < 1e-7
    assert relative_error(lab.seen[0][-1]["w"], plain) < 1e-7
    assert "likely to suffer" not in caplog.text


@pytest.mark.parametrize("uplink", ["entropy(bits=1)", "entropy(bits=4)", "quantize(bits=3)"])
def test_the_report_has_the_noise_share_and_gap_that_the_run_really_had(uplink, tmp_path):
    start, stiffness = small_model() | {"frozen": normal(40, 40), "n": np.array(3)}, 0.02

    def train(model, client, call):
        x = model["layer.weight"]
        wander = normal(*x.shape, seed=[call, client], scale=0.002)
        return {**model, "layer.weight": x + wander - stiffness * (x - start["layer.weight"])}

    lab = Lab(train)
    lab.run(start, 12, uplink=uplink)
    before, after, seen = (m["layer.weight"] for m in (*lab.models[-2:], lab.seen[0][-1]))
    updates = np.array([lab.replied[client][-1]["layer.weight"] - seen for client in range(3)])
    noise = np.mean((after - before - updates.mean(axis=0)) ** 2)
    rows = rows_of(report := report_of(lab, tmp_path), -1)
    assert {name: (row["treatment"], row["reason"]) for name, row in rows.items()} == {
        "layer.weight": ("lossy", Reason.WEIGHT.words),
        "layer.bias": ("exact", Reason.TINY.words),
        "frozen": ("exact", Reason.FROZEN.words),
        "n": ("exact", Reason.NOT_FLOATS.words),
    }
    row = rows["layer.weight"]
    assert row["noise"] == pytest.approx(3 * noise / np.mean(updates**2), rel=0.2)
    share = stiffness * noise / np.mean(updates.mean(axis=0) ** 2)
    assert row["undone_share"] == pytest.approx(share, rel=0.3)
    assert row["gap"] == pytest.approx(relative_error(seen, before) ** 0.5, rel=0.04)  # A sample.
    assert "undone share" in report["noise"]["meaning"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ratio": 30}, "ratio=30"),
        ({"uplink": "quantize(bits=2)"}, "uplink=quantize(bits=2)"),
        ({"max_upload_bytes": 3000}, "max_upload_bytes=3000"),
    ],
)
def test_forced_noise_gets_one_warning_with_the_tensor_and_the_remedy(
    options, cause, caplog, tmp_path
):
    lab = Lab(descend)
    lab.run({"w": normal(*SHAPE, seed=9), "other": normal(100, 100)}, 20, **options)
    (warning,) = [line for line in caplog.messages if "likely to suffer" in line]
    assert f"{cause} forces so much noise into 'w' of record 'arrays'" in warning
    assert "exact=" in warning
    assert report_of(lab, tmp_path)["noise"]["warning"] in warning


@pytest.mark.parametrize("options", [{"ratio": 30}, {"uplink": "feedback(topk)"}])
def test_harmless_noise_gets_no_warning(options, caplog):
    Lab().run(small_model(), 8, **options)
    assert "likely to suffer" not in caplog.text


def test_a_long_run_keeps_evenly_spaced_rounds_and_its_last(monkeypatch, tmp_path):
    monkeypatch.setattr("fedcomp._telemetry.rounds._MOST_ROWS", 10)
    lab = Lab()
    lab.run({"a": normal(9, 9), "b": normal(9)}, 15)
    kept = [row["round"] for row in report_of(lab, tmp_path)["rounds"] if row["tensors"]]
    assert kept == [1, 9, 14, 15]
