"""exact=, seed=, preset="off", and the figures against plain Flower."""

import logging

import numpy as np
import pytest
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg
from test_secure import SecureLab, secaggplus_mod, stock

import fedcomp
from helpers import assert_identical, assert_same_model, drift, normal, relative_error, small_model
from lab import Lab, exchange
from legacy_lab import LegacyLab

MODEL = {
    "body.weight": normal(90, 90),
    "head.weight": normal(90, 90, seed=1),
    "h[0]": normal(50, 50),
}


@pytest.mark.parametrize(
    ("exact", "names"),
    [
        (["head.*"], ["head.weight"]),
        (" head.*,h[0], ", ["head.weight", "h[0]"]),
        ('["head.*", "h[0]"]', ["head.weight", "h[0]"]),
        ("arrays", list(MODEL)),
        ("", []),
    ],
)
@pytest.mark.parametrize(
    "options", [{"preset": "max"}, {"uplink": "topk", "downlink": "nf4"}], ids=str
)
def test_exact_tensors_and_records_are_exact_both_ways(exact, names, options, caplog):
    ours, plain = Lab(nodes=2), Lab(nodes=2)
    ours.run(MODEL, 3, exact=exact, **options)
    plain.run(MODEL, 3, plain=True)
    for mine, theirs in (ours.models[-1], plain.models[-1]), (ours.seen[0][-1], plain.seen[0][-1]):
        assert [name for name in MODEL if np.array_equal(mine[name], theirs[name])] == names
    assert "exact= has" not in caplog.text


def test_exact_goes_by_position_in_the_legacy_api_and_a_misspelling_is_reported(caplog):
    ours = LegacyLab().run(legacy.FedAvg(), 2, {"exact": "0, layer.bias"})
    assert_identical(ours["0"], LegacyLab().run(legacy.FedAvg(), 2, None)["0"])
    assert caplog.text.count("exact= has 'layer.bias', but no record or tensor") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exact": 3}, "exact takes names"),
        ({"seed": "abc"}, "seed must be"),
        ({"seed": 1.5}, "seed must be"),
    ],
)
def test_wrong_values_are_refused(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        fedcomp.CompressedStrategy(FedAvg(), **options)


def seeded(ids, *, has_partitions=True, **options):
    """Return each client's decoded reply in the third round, with these node ids."""

    def hide(message, context, call_next):
        client = context.node_config["partition-id"]
        if not has_partitions:
            del context.node_config["partition-id"]

        def restore(message, context):
            context.node_config["partition-id"] = client
            return call_next(message, context)

        return fedcomp.compression_mod(message, context, restore)

    lab, model = Lab(mods=[hide]), small_model()
    contexts = lab.federation.contexts
    for node, context in zip(ids, [contexts.pop(node) for node in list(contexts)], strict=True):
        contexts[101 + node], context.node_id = context, 101 + node
    grid = lab.grid(**options)
    for _ in range(3):
        replies = exchange(grid, model, sorted(ids))
        model = {name: np.mean([replies[node][name] for node in ids], axis=0) for name in model}
    return model


@pytest.mark.parametrize("has_partitions", [True, False])
@pytest.mark.parametrize("options", [{}, {"uplink": "quantize", "downlink": "quantize"}], ids=str)
def test_a_seed_gives_the_same_run_whatever_the_ids_and_their_order(options, has_partitions):
    first, again, other, unseeded = (
        seeded(ids, seed=seed, has_partitions=has_partitions, **options)
        for ids, seed in (([1, 2, 3], 0), ([900, 7, 55], " 0"), ([1, 2, 3], 1), ([1, 2, 3], ""))
    )
    assert_same_model(again, first)
    for model in other, unseeded:
        assert (model["layer.weight"] != first["layer.weight"]).any()


def test_seeded_noise_still_cancels_between_clients_and_rounds():
    update = normal(200, 250, seed=3, scale=1e-3)
    lab = Lab(lambda model, *_: {"w": model["w"] + update}, nodes=8)
    start = {"w": small_model()["layer.weight"]}
    alone = exchange(lab.grid(uplink="entropy(0.5)", downlink="raw"), start, [0])[0]["w"]
    final = lab.run(start, 4, uplink="entropy(0.5)", downlink="raw", seed=5)["w"]
    expected = relative_error(alone - start["w"], update) / 32
    assert relative_error(final - start["w"], 4 * update) == pytest.approx(expected, rel=0.15)


def test_a_seed_repeats_a_secure_run_but_not_its_masks():
    def run(first_node):
        masked = []

        def spy(message, context, call_next):
            reply = call_next(message, context)
            masked.append(
                reply.content.config_records.get("secaggplus_configs", {}).get("masked_params")
            )
            return reply

        lab = SecureLab(mods=[spy, fedcomp.compression_mod, fedcomp.secure_mod])
        lab.mean_reply = lambda clients: None
        contexts = lab.federation.contexts
        for i, context in enumerate([contexts.pop(node) for node in list(contexts)]):
            contexts[first_node - i], context.node_id = context, first_node - i
        return lab.serve(fedcomp.CompressedSecAgg(stock(), seed=1), 2), set(filter(None, masked))

    (first, masks), (again, other_masks) = run(500), run(900)
    assert_same_model(again, first)
    assert len(masks | other_masks) == 12


def test_off_sends_what_flower_sends_and_counts_it():
    ours, plain = Lab(nodes=2), Lab(nodes=2)
    final = ours.run(small_model(), 3, FedAvg(), preset="OFF", uplink="topk", ratio=50)
    assert_same_model(final, plain.run(small_model(), 3, FedAvg(), plain=True))
    traffic = ours.strategy.traffic
    assert (traffic.saving, len(traffic.rounds)) == (1, 3)
    assert traffic.bytes_up == pytest.approx(plain.federation.bytes_up, rel=0.02)
    assert traffic.bytes_down == pytest.approx(plain.federation.bytes_down, rel=0.02)
    assert not any(context.state for context in ours.federation.contexts.values())


@pytest.mark.parametrize("preset", ["off", "balanced"])
def test_the_plain_figures_of_a_secure_run_are_those_of_stock_secagg(preset):
    plain, lab = SecureLab(mods=[secaggplus_mod]), SecureLab()
    # Stock SecAgg+ turns any model into float64, and the plain figures keep the model's own types.
    model = {name: x.astype(float) for name, x in small_model().items()}
    plain.serve(stock(), 1, model)
    lab.serve(workflow := fedcomp.CompressedSecAgg(stock(), preset=preset), 1, model)
    assert workflow.traffic.plain_up == pytest.approx(plain.federation.bytes_up, rel=0.02)
    assert workflow.traffic.plain_down == pytest.approx(plain.federation.bytes_down, rel=0.03)
    assert (workflow.traffic.saving == 1) == (preset == "off")


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_the_saving_is_against_the_arrays_own_dtypes(dtype, caplog):
    def train(model, client, call):
        if dtype is np.uint8:
            return {"w": np.random.default_rng(call).integers(256, size=(200, 250), dtype=dtype)}
        return drift(model, client, call)

    def traffic_of(**options):
        lab = Lab(train)
        grid, model = lab.grid(**options), {"w": abs(normal(200, 250)).astype(dtype) - dtype(1)}
        for _ in range(3):
            model = exchange(grid, model, [0])[0]
        return grid.traffic

    plain = traffic_of(preset="off")
    with caplog.at_level(logging.INFO, "flwr"):
        ours = traffic_of()
    assert (ours.plain_up, ours.plain_down) == (plain.bytes_up, plain.bytes_down)
    assert ours.saving == pytest.approx(ours.ratio * np.dtype(dtype).itemsize / 4, rel=0.01)
    assert f"({ours.saving:.1f}x so far)" in caplog.messages[-1]
