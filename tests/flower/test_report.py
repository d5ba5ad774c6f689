"""The report of a run, under each wrapper."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from flwr.app import MetricRecord
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg
from test_secure import SecureLab, stock

import fedcomp
from fedcomp._flower.records import to_record
from fedcomp._telemetry import ledger
from helpers import drift, normal, small_model
from lab import FIRST, Lab, exchange
from legacy_lab import LegacyLab

KEYS = "bytes_up", "bytes_down", "float32_up", "float32_down", "plain_up", "plain_down"
NASTY = "</td><script>alert('é $x^$')</script>&amp;\"><img src=//x>"


@pytest.fixture
def figures_of(tmp_path):
    def figures(run, **options):
        for name in "report.JSON", "report.html":
            fedcomp.write_report(run, tmp_path / name, **options)
        found = json.loads((tmp_path / "report.JSON").read_text(), parse_constant=pytest.fail)
        for key in KEYS:
            assert found["total"][key] == getattr(run.traffic, key)
            for part in "rounds", "clients":
                assert sum(row[key] for row in found[part]) == found["total"][key]
        assert min(found["outside_layers"].values()) >= 0
        return found

    return figures


def series(figures):
    return {
        (metric["source"], metric["name"]): [(p["round"], p["value"]) for p in metric["points"]]
        for metric in figures["metrics"]
    }


def test_bytes_go_to_the_right_round_client_and_layer(figures_of):
    def train(model, client, call):
        return {**drift(model, client, call), "frozen": model["frozen"]}

    lab = Lab(train)
    lab.federation.contexts[FIRST].node_config["fedcomp-max-upload-bytes"] = 1000
    strategy = fedcomp.CompressedStrategy(FedAvg())
    model = to_record({**small_model(), "frozen": normal(50, 50)})
    strategy.start(lab.federation, model, 4, evaluate_fn=lambda r, _: MetricRecord({"score": r}))
    figures = figures_of(strategy)

    up = {row["node"]: row["bytes_up"] for row in figures["clients"]}
    assert up["101"] <= 4000 < min(up["102"], up["103"]) / 3
    layers = {row["name"]: row for row in figures["layers"]}
    assert layers["frozen"]["bytes_up"] == 0
    assert 8000 < layers["frozen"]["bytes_down"] / 3 < 11_000  # Roughly, and then exactly.
    assert layers["layer.weight"]["bytes_up"] > 0.9 * strategy.traffic.bytes_up
    assert figures["outside_layers"]["bytes_down"] < 150 * 3 * 8

    (steps,) = figures["rounds"][-1]["steps"]
    assert f"bits={steps['uplink_bits']}" in steps["uplink"]
    for model, step in (
        (lab.evaluated[0][-1], layers["layer.weight"]["step"]),
        (lab.seen[0][-1], steps["downlink_step"]),
    ):
        assert np.median(abs(model["layer.weight"] / step % 1 - 0.5)) < 1e-3

    (points,) = [metric["points"] for metric in figures["metrics"] if metric["name"] == "score"]
    spent = np.cumsum([0, *(r.bytes_up + r.bytes_down for r in strategy.traffic.rounds)])
    assert [(point["value"], point["bytes"]) for point in points] == list(enumerate(spent))
    assert figures["recoveries"] == []


@pytest.mark.recovers
def test_recoveries_are_listed(figures_of):
    def train(model, client, call):
        if (client, call) == (1, 2):
            raise RuntimeError("out of tea")
        return drift(model, client, call)

    lab = Lab(train, raise_errors=False)
    exchange(grid := lab.grid(), small_model(), [0, 1, 2])
    lab.federation.contexts[FIRST].state.clear()
    exchange(grid, drift(small_model(), 0, 0), [0, 1, 2])
    lab.federation.pull_messages = lambda ids: []
    exchange(grid, small_model(), [2], timeout=0)
    events = figures_of(grid)["recoveries"]
    assert sorted((event["round"], event["node"], event["kind"]) for event in events) == [
        (2, "101", "sent again"),
        (2, "102", "error reply"),
        (3, "103", "no reply"),
    ]
    assert any("out of tea" in event["detail"] for event in events)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_is_self_contained_and_names_stay_text(figures_of, tmp_path):
    lab = Lab()
    lab.run({NASTY: normal(30, 30), "half a pair": normal(9)}, 2)
    odd = {NASTY: 1, "\ud800": 2, "loss": np.nan, "huge": 10**400, "large": 1.7e308, "note": "text"}
    figures = figures_of(lab.strategy, metrics={1: odd, 2: {"by class": [1, 2], "large": -1.7e308}})
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert page.links
    assert all(link.startswith("data:image/svg+xml;") for link in page.links)
    assert page.texts.count(NASTY) == 4  # As a layer, as a metric, and in both rounds' noise.
    assert series(figures)["given", "loss"] == series(figures)["given", "huge"] == [(1, None)]
    assert series(figures)["given", "by class[1]"] == [(2, 2)]
    assert ("given", "note") not in series(figures)


def test_a_legacy_strategy(figures_of):
    def evaluate(server_round, arrays, config):
        return torch.tensor(1.0) / (1 + server_round), {"accuracy": np.float32(0.5), "name": b"x"}

    lab = LegacyLab()
    inner = legacy.FedAvg(evaluate_fn=evaluate, fit_metrics_aggregation_fn=lambda m: {"n": len(m)})
    lab.run(inner, 1, {})
    assert series(figures_of(lab.strategy)) == {
        ("server evaluation", "loss"): [(0, 1), (1, 0.5)],
        ("server evaluation", "accuracy"): [(0, 0.5), (1, 0.5)],
        ("client evaluation", "loss"): [(1, 0)],
        ("training", "n"): [(1, 3)],
    }


def test_secure_aggregation_shows_no_layer_of_an_upload(figures_of):
    SecureLab().serve(workflow := fedcomp.CompressedSecAgg(stock()), 2)
    figures = figures_of(workflow)
    assert figures["outside_layers"]["bytes_up"] == workflow.traffic.bytes_up
    assert {row["node"] for row in figures["clients"]} == {"101", "102", "103"}
    assert series(figures)["client evaluation", "loss"] == [(1, 0), (2, 0)]


def test_a_huge_fleet_keeps_the_totals(figures_of, monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_CLIENTS", 2)
    exchange(grid := Lab(nodes=4).grid(), small_model(), range(4))
    assert [row["node"] for row in figures_of(grid)["clients"]] == ["101", "102", "others"]


def test_before_a_run_and_with_wrong_arguments(figures_of, tmp_path):
    strategy = fedcomp.CompressedStrategy(FedAvg())
    assert figures_of(strategy)["rounds"] == []
    with pytest.raises(ValueError, match=r"end in \.html or \.json"):
        fedcomp.write_report(strategy, tmp_path / "report.pdf")
    with pytest.raises(ValueError, match="no folder"):
        fedcomp.write_report(strategy, tmp_path / "nowhere" / "report.html")
    with pytest.raises(TypeError, match="not a FedAvg"):
        fedcomp.write_report(FedAvg(), tmp_path / "report.html")
    with pytest.raises(TypeError, match="maps each round"):
        fedcomp.write_report(strategy, tmp_path / "report.html", metrics={"accuracy": [0.5]})
