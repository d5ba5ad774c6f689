"""What a run says of itself while it goes on, and whether it was healthy."""

import json
import math

import numpy as np
import pytest
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg, FedMedian
from test_secure import SecureLab, stock

import fedcomp
from fedcomp._flower.records import to_record
from helpers import drift, normal, small_model
from lab import Lab, exchange
from legacy_lab import LegacyLab


def report_of(run, folder):
    for name in "report.json", "report.html":
        fedcomp.write_report(run, folder / name)
    return json.loads((folder / "report.json").read_text()), (folder / "report.html").read_text()


def with_strategy(on_round, **options):
    (lab := Lab()).run(small_model(), 3, FedAvg(), on_round=on_round, **options)
    return lab.strategy


def with_legacy_strategy(on_round):
    (lab := LegacyLab()).run(legacy.FedAvg(), 3, {"on_round": on_round})
    return lab.strategy


def with_grid(on_round):
    grid, model = Lab().grid(on_round=on_round), small_model()
    for _ in range(3):
        model = exchange(grid, model, [0, 1])[0]
    return grid


def with_secagg(on_round):
    SecureLab().serve(workflow := fedcomp.CompressedSecAgg(stock(), on_round=on_round), 3)
    return workflow


def switched_off(on_round):
    return with_strategy(on_round, preset="off")


@pytest.mark.parametrize(
    "run", [with_strategy, with_legacy_strategy, with_grid, with_secagg, switched_off]
)
def test_each_round_is_reported_once_and_an_error_loses_nothing(run, caplog):
    calls = []

    def on_round(number, figures):
        calls.append((number, figures))
        raise KeyError("wandb is down")

    traffic = run(on_round).traffic
    assert [number for number, _ in calls] == [1, 2, 3]
    for (_, figures), tally in zip(calls, traffic.rounds, strict=True):
        assert (figures["bytes_up"], figures["saving"]) == (tally.bytes_up, tally.saving)
        assert all(type(x) in (int, float) and math.isfinite(x) for x in figures.values())
    assert (calls[-1][1]["noise"] > 0) == (run not in (with_secagg, switched_off))
    assert calls[-1][1]["total_bytes"] == traffic.bytes_up + traffic.bytes_down
    assert caplog.text.count("wandb is down") == 1


def test_on_round_must_be_a_function():
    with pytest.raises(TypeError, match="on_round must be a function"):
        fedcomp.CompressedStrategy(FedAvg(), on_round="wandb.log")


@pytest.mark.parametrize("inner", [FedAvg, FedMedian])
def test_a_report_in_mid_run_has_the_metrics_so_far(inner, tmp_path):
    lasts = []

    def on_round(number, figures):
        (metric,) = report_of(strategy, tmp_path)[0]["metrics"]
        lasts.append((metric["points"][-1]["round"], metric["points"][-1]["value"]))

    strategy = fedcomp.CompressedStrategy(inner(), on_round=on_round)
    model = to_record(small_model())
    strategy.start(Lab().federation, model, 2, evaluate_fn=lambda r, _: {"score": 10 * r})
    assert lasts == [(1, 10), (2, 20)]


def test_the_page_opens_with_the_runs_health_and_names_nodes_by_partition(tmp_path):
    figures, page = report_of(with_strategy(None, max_upload_bytes=10**6), tmp_path)
    assert figures["health"]["is_healthy"]
    assert page.index("This run was healthy") < page.index("<h1>") < page.index("Run 1, from")
    assert "only your metrics can show what max_upload_bytes=" in figures["health"]["sentence"]
    assert "partition 2" in page
    assert "The largest upload" in page
    assert 0 < figures["rounds"][0]["largest_upload"] < figures["limits"]["largest_upload"]


def fails_often(model, client, call):
    if client and call > 1:
        raise RuntimeError("out of memory")
    return drift(model, client, call)


@pytest.mark.parametrize(
    ("train", "options", "score", "words"),
    [
        (fails_often, {}, 1, "error replies: 4"),
        (drift, {"ratio": 5000}, 1, "from the ratio"),
        (drift, {}, math.nan, "NaN"),
    ],
)
def test_an_unhealthy_run_says_why(train, options, score, words, tmp_path):
    strategy = fedcomp.CompressedStrategy(FedAvg(fraction_evaluate=0), **options)
    grid, model = Lab(train, raise_errors=False).federation, to_record(small_model())
    strategy.start(grid, model, 3, evaluate_fn=lambda *_: {"score": score})
    health = report_of(strategy, tmp_path)[0]["health"]
    assert not health["is_healthy"]
    assert words in health["sentence"]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_checkpoint_is_advised_only_to_those_without_one(has_checkpoint, tmp_path):
    mod = fedcomp.compression_mod_with(checkpoint=lambda _: {"other": normal(9, 9)})
    lab = Lab(mods=[mod if has_checkpoint else fedcomp.compression_mod])
    lab.run({"w": normal(1100, 1000)}, 1)
    advice = report_of(lab.strategy, tmp_path)[0]["advice"]
    assert "first downloads" in advice
    assert ("checkpoint=" in advice) != has_checkpoint


def test_bytes_get_no_advice_on_their_dtype(tmp_path):
    def grow(model, client, call):
        return {"trees": np.random.default_rng(call).integers(256, size=50_000, dtype=np.uint8)}

    grid, model = Lab(grow).grid(), grow(None, 0, 0)
    for _ in range(5):
        model = exchange(grid, model, [0])[0]
    assert report_of(grid, tmp_path)[0]["advice"] is None
