"""The undone share: how it is measured, what the presets do about it, and what users are told."""

import json

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg, FedMedian

import fedcomp
from fedcomp._flower.records import to_arrays, to_record
from helpers import drift, normal, relative_error, small_model
from lab import FIRST, Lab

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


class Weighted(FedAvg):
    """Its weights are its own, so the plain mean of the replies never vanishes."""

    def aggregate_train(self, server_round, replies):
        for reply in (replies := list(replies)):
            reply.content["metrics"]["num-examples"] = 1 + 3 * (reply.metadata.src_node_id - FIRST)
        return super().aggregate_train(server_round, replies)


@pytest.mark.parametrize("preset", ["balanced", "max"])
@pytest.mark.parametrize("strategy", [FedAvg, Weighted, FedMedian])
def test_a_convex_problem_converges_as_without_compression(preset, strategy, caplog):
    start = {"w": normal(*SHAPE, seed=9)}
    plain = Lab(descend).run(start, 45, strategy(fraction_evaluate=0), plain=True)["w"]
    ours = (lab := Lab(descend)).run(start, 45, strategy(fraction_evaluate=0), preset=preset)["w"]
    assert relative_error(ours, plain) < 1e-8
    assert relative_error(lab.seen[0][-1]["w"], plain) < 1e-7
    assert "likely to suffer" not in caplog.text


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_a_slow_convex_problem_converges_under_unequal_weights(preset):
    def creep(model, client, _):
        return {"w": model["w"] - np.float32(0.05) * (model["w"] - GOALS[client])}

    best = np.average(GOALS, 0, [1, 4, 7]).astype(np.float32)
    start = {"w": best + normal(*SHAPE, seed=9, scale=0.1)}
    plain = Lab(creep).run(start, 70, Weighted(fraction_evaluate=0), plain=True)["w"]
    ours = Lab(creep).run(start, 70, Weighted(fraction_evaluate=0), preset=preset)["w"]
    assert relative_error(ours, best) < 4 * relative_error(plain, best)


def test_only_the_stiff_tensor_is_refined(tmp_path):
    lab = Lab(descend)
    lab.run({"w": normal(*SHAPE, seed=9), **small_model()}, 25)
    rows = rows_of(report_of(lab, tmp_path), -1)
    assert rows["w"]["noise"] < 1e-5 < 0.2 < rows["layer.weight"]["noise"]
    assert rows["w"]["gap"] < 1e-4 < 0.001 < rows["layer.weight"]["gap"]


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
    assert {name: row["role"] for name, row in rows.items()} == {
        "layer.weight": "weight",
        "layer.bias": "frozen",
        "frozen": "frozen",
        "n": "exact",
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
    monkeypatch.setattr("fedcomp._sync.diagnosis._MOST_ROWS", 10)
    lab = Lab()
    lab.run({"a": normal(9, 9), "b": normal(9)}, 15)
    assert [r["round"] for r in report_of(lab, tmp_path)["rounds"] if r["tensors"]] == [
        1,
        5,
        9,
        13,
        15,
    ]


class Wrapper(FedAvg):
    """Keeps what it wraps where Flower's own wrappers do, and may take a vote afterwards."""

    def __init__(self, votes):
        super().__init__(fraction_evaluate=0)
        self.strategy, self.votes = FedAvg(), votes

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = to_arrays(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        mean, metrics = self.strategy.aggregate_train(server_round, replies)
        voted = {n: x + np.sign(mean[n].numpy() - x) / 500 for n, x in self.sent.items()}
        return to_record(voted) if self.votes else mean, metrics


@pytest.mark.parametrize("votes", [False, True])
def test_a_wrapper_around_flowers_own_mean_is_checked_too(votes, tmp_path):
    (lab := Lab()).run(small_model(), 3, Wrapper(votes))
    (steps,) = report_of(lab, tmp_path)["rounds"][-1]["steps"]
    assert (steps["uplink_bits"] >= 4) == votes
