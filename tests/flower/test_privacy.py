"""Flower's differential privacy, with fedcomp in the chain."""

import json

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower

import fedcomp
from fedcomp._flower import records
from fedcomp._tuning import CONTROL
from fedcomp.testing._seeding import seeded
from helpers import assert_same_model, drift, normal, small_model
from lab import FIRST, Lab
from legacy_lab import LegacyLab, serve
from thresholds import guards

WEIGHT = "layer.weight"


def length(reply, model):
    return np.linalg.norm(np.concatenate([(reply[name] - x).ravel() for name, x in model.items()]))


@pytest.mark.parametrize("uplink", [None, "entropy(bits=0.2)", "feedback(inner=topk)"])
@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_no_reply_is_further_from_the_servers_model_than_the_clipping_norm(preset, uplink):
    """Even on a hand-written loop, and for a positive tensor, whose rounding is scaled back."""
    lab = Lab(mods=[fedcomp.compression_mod, fixedclipping_mod])
    grid = lab.grid(preset=preset, uplink=uplink)
    model = small_model() | {"running_var": np.exp(normal(500))}
    for _ in range(12):
        config = ConfigRecord({"clipping_norm": 0.1})
        content = RecordDict({"arrays": records.to_record(model), "config": config})
        (reply,) = grid.send_and_receive([Message(content, FIRST, "train")])
        before, model = model, records.to_arrays(reply.content["arrays"])
        assert (0.097 if uplink is None else 0) < length(model, before) < 0.1001


@pytest.mark.parametrize("uplink", [None, "entropy(bits=0.2)", "feedback(inner=topk)"])
@pytest.mark.parametrize("kind", ["Fixed", "Adaptive"])
def test_one_clients_data_moves_the_sum_by_no_more_than_the_norm(kind, uplink):
    """The neighbours differ in one client, which trains in its own way or hardly at all."""

    class Still(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.norms.append(config["clipping_norm"])
            start = records.to_record(small_model())
            return super().configure_train(server_round, start, config, grid)

    def means(change):
        def train(model, client, call):
            return {
                n: x + (change(x) if client == 0 else normal(*x.shape)) for n, x in model.items()
            }

        mod = fixedclipping_mod if kind == "Fixed" else adaptiveclipping_mod
        lab, inner = Lab(train, mods=[fedcomp.compression_mod, mod]), Still(fraction_evaluate=0)
        inner.norms, aggregate, found = [], inner.aggregate_train, []
        inner.aggregate_train = lambda *a: (
            found.append(records.to_arrays(aggregate(*a)[0])) or aggregate(*a)
        )
        wrapper = getattr(flower, f"DifferentialPrivacyClientSide{kind}Clipping")
        norm = {"clipping_norm": 0.1} if kind == "Fixed" else {"clip_norm_lr": 1e-9}
        private = wrapper(inner, noise_multiplier=0, num_sampled_clients=3, **norm)
        lab.run(small_model(), 3, private, uplink=uplink, seed=0)
        return found, inner.norms

    without, norms = means(lambda x: normal(*x.shape, scale=1e-7))
    for change in lambda x: normal(*x.shape, seed=5), lambda x: -x, lambda x: 9 * (x == x.max()):
        for ours, theirs, norm in zip(means(change)[0], without, norms, strict=True):
            assert 0 < 3 * length(ours, theirs) < 1.001 * norm


def test_floats_get_what_a_clipped_replys_integers_leave_of_the_norm():
    def train(model, *_):
        return {"w": model["w"] + normal(200, 250, scale=1 / 224), "n": model["n"] + 1}

    model, config = {"w": normal(200, 250), "n": np.arange(3)}, ConfigRecord({"clipping_norm": 2})
    content = RecordDict({"arrays": records.to_record(model), "config": config})
    grid = Lab(train).grid(uplink="entropy(bits=0.5)")
    (reply,) = grid.send_and_receive([Message(content, FIRST, "train")])
    assert length(records.to_arrays(reply.content["arrays"]), model) == pytest.approx(2, 1e-4)


def test_updates_that_clients_have_noised_stay_exact_and_refuse_a_lossy_uplink():
    def run(**options):
        private = legacy.DPFedAvgFixed(legacy.FedAvg(), 3, 0.1, server_side_noising=False)
        (lab := LegacyLab()).run(private, 1, options)
        return lab.strategy.traffic

    assert (traffic := run()).plain_up / traffic.bytes_up < 2
    with pytest.raises(ValueError, match="voids the guarantee"):
        run(uplink="quantize")


@pytest.mark.parametrize("side", ["Client", "Server"])
def test_what_clients_are_told_does_not_depend_on_other_clients_updates(side):
    """The strategy drops the updates, so only fedcomp could carry news of them."""

    class Deaf(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            moved = {
                WEIGHT: small_model()[WEIGHT] + normal(200, 250, seed=server_round, scale=0.01)
            }
            return records.to_record(moved), None

    def told(change):
        heard = []

        def listen(message, context, call_next):
            heard.append(records.payloads(message.content)["arrays"])
            return call_next(message, context)

        def train(model, client, call):
            return {WEIGHT: change(model[WEIGHT], normal(200, 250, seed=call))}

        clipping = [fixedclipping_mod] * (side == "Client")
        wrapper = getattr(flower, f"DifferentialPrivacy{side}SideFixedClipping")
        lab = Lab(train, 2, mods=[listen, fedcomp.compression_mod, *clipping])
        private = wrapper(Deaf(fraction_evaluate=0), 0, 100, 2)
        lab.run({WEIGHT: small_model()[WEIGHT]}, 4, private, preset="max")
        return heard

    # A small update, a large one, a stiff one, and ones that would be given other roles.
    first, *others = (
        told(lambda x, noise: x + 1e-4 * noise),
        told(lambda x, noise: x + 0.05 * noise),
        told(lambda x, noise: 0.5 * x),
        told(lambda x, noise: noise / 10),
        told(lambda x, noise: np.rint(3 * x)),
    )
    assert all(other == first for other in others)


def test_local_privacy_noise_is_added_before_compression_and_survives_it():
    sigma = 0.001 * np.sqrt(2 * np.log(1.25 / 1e-5))
    lab = Lab(
        lambda model, *_: {name: x + np.float32(1e-5) for name, x in model.items()},
        2,
        mods=[fedcomp.compression_mod, LocalDpMod(1, 0.001, 1, 1e-5)],
    )
    final = lab.run(small_model(), 1)
    assert sigma / np.sqrt(2) < np.std(final[WEIGHT] - small_model()[WEIGHT]) < 1.5 * sigma
    assert lab.strategy.traffic.ratio > 5


@pytest.mark.recovers
def test_a_clipping_mod_in_front_of_ours_still_clips(caplog):
    lab = Lab(nodes=2, mods=[fixedclipping_mod, fedcomp.compression_mod], raise_errors=False)
    inner = flower.FedAvg(fraction_evaluate=0)
    final = lab.run(
        small_model(), 1, flower.DifferentialPrivacyClientSideFixedClipping(inner, 0, 0.1, 2)
    )
    assert 0.05 < length(final, small_model()) < 0.1001
    assert_same_model(lab.seen[0][-1], small_model())
    assert "List it first" in caplog.text


@pytest.mark.parametrize("api", [flower, legacy], ids=["current", "legacy"])
@pytest.mark.parametrize(
    ("side", "options", "cause"),
    [
        ("Client", {"uplink": "qsgd_max_norm"}, "voids the guarantee"),
        ("Client", {"ratio": 50}, "does not protect"),
        ("Server", {"ratio": 50}, "does not protect"),
        ("Server", {"uplink": "qsgd_max_norm"}, "would show each client"),
        ("Server", {"uplink": "max_norm(agreement=earlier)"}, "would show each client"),
        ("Server", {"uplink": "qsgd_max_norm_two_scale(norm=1)"}, "would show each client"),
        ("Server", {"uplink": "feedback(standard_policy(max_norm))"}, "would show each client"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(api, side, options, cause):
    private = getattr(api, f"DifferentialPrivacy{side}SideFixedClipping")(api.FedAvg(), 1, 0.1, 2)
    with pytest.raises(ValueError, match=cause):
        fedcomp.CompressedStrategy(private, **options)


def test_an_apps_own_clipping_norm_does_not_shorten_its_updates():
    strategy = fedcomp.CompressedStrategy(flower.FedAvg(fraction_evaluate=0))
    config = ConfigRecord({"clipping_norm": 0.01})
    start = records.to_record(small_model())
    result = strategy.start(Lab().federation, start, 1, train_config=config)
    assert length(records.to_arrays(result.arrays), small_model()) > 0.4


def test_a_shared_norm_is_refused_behind_a_wrapper_of_ones_own():
    class Mine(flower.FedAvg):
        def __init__(self, wrapped):
            super().__init__()
            self.wrapped = wrapped

    private = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1, 0.1, 2)
    with pytest.raises(ValueError, match="would show each client"):
        fedcomp.CompressedStrategy(Mine(private), uplink="qsgd_max_norm")
    fedcomp.CompressedStrategy(private, uplink="qsgd_max_norm(norm=0.1)")


def test_a_grid_heeds_the_privacy_wrapper_that_is_started_on_it():
    def private():
        inner = flower.FedAvg(fraction_evaluate=0)
        return flower.DifferentialPrivacyServerSideFixedClipping(inner, 0, 99, 3)

    start = records.to_record(small_model())
    with pytest.raises(ValueError, match="would show each client"):
        private().start(Lab().grid(uplink="qsgd_max_norm"), start, 1)
    wrapped, on_grid = Lab(), Lab()
    wrapped.run(small_model(), 4, private(), preset="max", seed=0)
    private().start(on_grid.grid(preset="max", seed=0), start, 4)
    np.testing.assert_allclose(on_grid.seen[0][-1][WEIGHT], wrapped.seen[0][-1][WEIGHT], atol=1e-6)


def test_a_grid_heeds_a_privacy_wrapper_that_takes_over_from_another_strategy():
    grid, inner = Lab().grid(uplink="qsgd_max_norm"), flower.FedAvg(fraction_evaluate=0)
    trained = inner.start(grid, records.to_record(small_model()), 1).arrays
    with pytest.raises(ValueError, match="would show each client"):
        flower.DifferentialPrivacyServerSideFixedClipping(inner, 0, 99, 3).start(grid, trained, 1)


def test_a_grid_heeds_a_privacy_wrapper_in_a_legacy_workflow():
    private = legacy.DifferentialPrivacyServerSideFixedClipping(legacy.FedAvg(), 1, 0.1, 3)
    grid = fedcomp.CompressedGrid(LegacyLab().federation, uplink="qsgd_max_norm")
    with pytest.raises(ValueError, match="would show each client"):
        serve(grid, private, 1, workflow=True)


def clipped_reply(model, norm, train, mods=(fixedclipping_mod,), **options):
    content = {"arrays": records.to_record(model), "config": ConfigRecord({"clipping_norm": norm})}
    grid = Lab(train, mods=[fedcomp.compression_mod, *mods]).grid(seed=0, **options)
    (reply,) = grid.send_and_receive([Message(RecordDict(content), FIRST, "train")])
    return records.to_arrays(reply.content["arrays"]), grid.traffic


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("norm", [0.02, 0.3])
def test_the_bound_holds_in_the_type_that_the_strategy_gets(dtype, norm):
    model = {WEIGHT: small_model()[WEIGHT].astype(dtype)}
    reply, _ = clipped_reply(model, norm, drift, preset="max")
    update = reply[WEIGHT].astype(float) - model[WEIGHT]
    assert norm / 2 < np.linalg.norm(update) <= norm


def test_exact_tensors_are_not_scaled_back():
    model = {"kept": normal(40, 50, seed=3), **small_model()}

    def train(sent, *_):
        return drift(sent, 0, 0)

    norm = length(train(model), model)
    reply, _ = clipped_reply(model, 1.0001 * float(norm), train, (), exact="kept")
    assert (reply["kept"] == train(model)["kept"]).all()
    assert length(reply, model) <= 1.0002 * norm


def test_a_clipping_norm_that_means_something_else_changes_neither_update_nor_bytes():
    (reply, traffic), (expected, usual) = (
        clipped_reply(small_model(), norm, drift, ()) for norm in (0.01, "not a number")
    )
    assert_same_model(reply, expected)
    assert traffic.bytes_up == usual.bytes_up < usual.plain_up / 10


def test_the_report_tells_no_client_or_layer_from_another(tmp_path):
    private = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0.1, 1, 3)
    (lab := Lab()).run(small_model(), 2, private)
    fedcomp.write_report(lab.strategy, path := tmp_path / "report.json")
    report = json.loads(path.read_text())
    assert report["clients"] == report["layers"] == []
    rows = [row for found in report["rounds"] for row in found["tensors"]]
    assert {(row["noise"], row["reply_treatment"]) for row in rows} == {(None, None)}


@guards(CONTROL, rounds_of_privacy_noise=0)
def test_a_download_is_as_coarse_as_the_privacy_noise_makes_harmless():
    def last_round(multiplier):
        def train(model, client, call):
            return {WEIGHT: model[WEIGHT] + normal(200, 250, seed=[client, call], scale=pace)}

        pace, wrapper = (
            1e-4 if multiplier else 0.005,
            flower.DifferentialPrivacyClientSideFixedClipping,
        )
        lab = Lab(train, mods=[fedcomp.compression_mod, fixedclipping_mod])
        private = wrapper(
            flower.FedAvg(fraction_evaluate=0), multiplier, 0.1 if multiplier else 9, 3
        )
        with seeded(0):  # Flower draws its noise from NumPy's global generator.
            lab.run({WEIGHT: normal(200, 250, scale=0.02)}, 12, private, seed=0)
        error = np.std(lab.seen[0][-1][WEIGHT] - lab.models[-2][WEIGHT])
        return lab.strategy.traffic.rounds[-1].bytes_down * 8 / 150_000, error

    (bits, error), (_, error_without_noise) = last_round(0.09), last_round(0)
    assert bits < 0.9
    assert error < 3.5 * 0.09 * 0.1 / 3
    assert error_without_noise < 0.002, (
        "a move of the same size, but all signal, earns no such step"
    )
