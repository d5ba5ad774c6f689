"""Automatic steps, a target ratio, and caps on uploads."""

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedMedian

import fedcomp
from fedcomp._flower import records
from fedcomp.testing import Federation
from helpers import assert_same_model, drift, normal, relative_error, small_model
from lab import FIRST, Lab, exchange

WEIGHT = "layer.weight"
CAP_KEY = "fedcomp-max-upload-bytes"


def late_bits(lab):
    """Bits a value up and down in the last five rounds."""
    rounds = lab.strategy.traffic.rounds[-5:]
    floats = sum(tally.float32_up for tally in rounds)
    return np.sum([(tally.bytes_up, tally.bytes_down) for tally in rounds], axis=0) * 32 / floats


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_the_rule_does_not_depend_on_the_models_scale(preset):
    def traffic(unit):
        def train(model, *ids):
            return {
                n: x * unit for n, x in drift({n: x / unit for n, x in model.items()}, *ids).items()
            }

        lab = Lab(train)
        lab.run({n: x * unit for n, x in small_model().items()}, 12, preset=preset, seed=0)
        return lab.strategy.traffic.ratio

    assert traffic(np.float32(1e-6)) == pytest.approx(traffic(np.float32(1e4)), rel=0.05)


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_statistics_that_move_far_do_not_coarsen_the_weights(preset):
    def gap(swing):
        def train(model, client, call):
            moved = model[WEIGHT] + normal(200, 250, seed=[call, client], scale=1e-4)
            return {WEIGHT: moved, "running_mean": normal(50, seed=call) * np.float32(swing)}

        lab = Lab(train)
        lab.run(
            trained_looking() | {"running_mean": normal(50) * np.float32(swing)}, 6, preset=preset
        )
        return np.std(lab.seen[0][-1][WEIGHT] - lab.models[-2][WEIGHT])

    assert gap(swing=10) < 2 * gap(swing=1e-4)


def test_kernels_that_train_only_at_their_centre_are_sampled_fairly():
    """A 3x3 convolution does so on a 1x1 feature map. At this size, a plain stride is 9."""

    def train(model, client, call):
        x = model[WEIGHT] * np.float32(1 - 3e-5)
        x[..., 1, 1] += normal(250, 250, seed=[call, client], scale=0.002)
        return {WEIGHT: x}

    lab = Lab(train)
    lab.run({WEIGHT: normal(250, 250, 3, 3, scale=0.1)}, 3)
    assert 32 * (last := lab.strategy.traffic.rounds[-1]).bytes_down / last.float32_down < 1.3


def trained_looking():
    return {WEIGHT: normal(200, 250, scale=0.1) * np.exp(normal(200, 1, seed=1, scale=0.2))}


@pytest.mark.parametrize(
    ("ratio", "fraction", "evaluate"),
    [(8, 1, 0), (50, 1, 0), (150, 1, 0), (40, 0.3, 0), (100, 1, 1)],
)
def test_a_ratio_is_met(caplog, ratio, fraction, evaluate):
    lab = Lab(nodes=4 if fraction == 1 else 10)
    lab.run(
        small_model(), 40, FedAvg(fraction_train=fraction, fraction_evaluate=evaluate), ratio=ratio
    )
    assert lab.strategy.traffic.ratio == pytest.approx(ratio, rel=0.1)
    assert "was asked for" not in caplog.text


def test_a_hand_written_loop_meets_its_ratio_too():
    grid, model = Lab().grid(ratio=60), small_model()
    for _ in range(40):
        replies = exchange(grid, model, range(3)).values()
        model = {name: np.mean([reply[name] for reply in replies], axis=0) for name in model}
    assert grid.traffic.ratio == pytest.approx(60, rel=0.1)


@pytest.mark.parametrize(
    ("train", "options", "reason"),
    [
        (drift, {"ratio": 300}, "first downloads alone took"),
        (drift, {"ratio": 10, "uplink": "raw"}, "uploads took"),
        (lambda model, *_: model, {"ratio": 10}, "too little of the model changed"),
    ],
)
def test_a_missed_ratio_is_explained(caplog, train, options, reason):
    Lab(train).run(trained_looking(), 10, **options)
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ratio": 0.5}, "ratio must be a number from 1"),
        ({"ratio": 10, "preset": "lossless"}, "cannot go with preset='lossless'"),
        ({"ratio": 10, "uplink": "raw", "downlink": "raw"}, "cannot go with both"),
        ({"max_upload_bytes": 0}, "max_upload_bytes must be a number"),
    ],
)
def test_wrong_budgets_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        fedcomp.CompressedStrategy(FedAvg(), **options)


def counting_lab():
    sizes = {}

    def count(message, context, call_next):
        reply = call_next(message, context)
        if reply.has_content():
            size = sum(map(records.serialised_bytes, reply.content.array_records.values()))
            sizes.setdefault(context.node_config["partition-id"], []).append(size)
        return reply

    return Lab(mods=[count, fedcomp.compression_mod]), sizes


@pytest.mark.parametrize("uplink", [None, "feedback(inner=entropy(2))", "lowrank(2)"])
@pytest.mark.parametrize("cap", [300, 3000])
def test_a_cap_is_never_exceeded_and_mostly_used(uplink, cap):
    lab, sizes = counting_lab()
    lab.run(small_model(), 4, uplink=uplink, max_upload_bytes=cap)
    assert np.shape(list(sizes.values())) == (3, 4)
    assert 0.7 * cap < np.min(list(sizes.values())) <= np.max(list(sizes.values())) <= cap


def test_a_node_can_lower_the_cap_but_not_raise_it():
    lab, sizes = counting_lab()
    for client, cap in enumerate(["1e3", 10**6]):
        lab.federation.contexts[FIRST + client].node_config[CAP_KEY] = cap
    lab.run(small_model(), 2, max_upload_bytes=4000)
    assert max(sizes[0]) <= 1000 < min(sizes[1]) <= max(sizes[1] + sizes[2]) <= 4000


@pytest.mark.parametrize(
    ("options", "cap", "cause"),
    [
        ({}, 40, "capped at 40"),
        ({"uplink": "quantize"}, 9000, "capped at 9000"),
        (None, 9000, "capped at 9000"),
        ({}, "slow", f"{CAP_KEY} must be a number"),
    ],
)
def test_a_cap_that_cannot_be_met_gives_an_error_reply(options, cap, cause):
    lab = Lab()
    lab.federation.contexts[FIRST].node_config[CAP_KEY] = cap
    grid = lab.federation if options is None else lab.grid(**options)
    replies = exchange(grid, small_model(), [0, 1])
    assert cause in replies[0].reason
    assert list(replies[1]) == list(small_model())


@pytest.mark.recovers
def test_under_a_cap_a_node_without_the_mod_is_not_served_plain():
    lab = Lab(mods=[], raise_errors=False)
    replies = exchange(lab.grid(max_upload_bytes=9000), small_model(), [0])
    assert "lacks the mod" in replies[0].reason


def test_retries_under_a_cap_add_the_residual_once():
    lab, model = Lab(nodes=1), small_model()
    grid = lab.grid(
        uplink="feedback(inner=entropy(8, nearest))", downlink="raw", max_upload_bytes=20_000
    )
    sent, made = 0, 0
    for call in range(8):
        sent += exchange(grid, model, [0])[0][WEIGHT] - model[WEIGHT]
        made += lab.replied[0][call][WEIGHT] - model[WEIGHT]
    assert relative_error(sent, made) < 0.004


def test_a_strategy_that_needs_a_fine_uplink_is_named_when_the_ratio_is_missed(caplog):
    lab = Lab()
    lab.run(small_model(), 4, FedMedian(fraction_evaluate=0), ratio=100)
    assert 3.5 < late_bits(lab)[0] < 4.5
    assert "because the strategy does not average" in caplog.text
    assert "a fixed uplink" not in caplog.text


@pytest.mark.parametrize("kind", ["evaluate", "query"])
@pytest.mark.parametrize("cap", [40, "slow"])
def test_a_nodes_cap_is_for_training_replies_only(kind, cap):
    app = ClientApp(mods=[fedcomp.compression_mod])
    content = RecordDict({"arrays": records.to_record(small_model())})
    getattr(app, kind)()(lambda message, _: Message(content, reply_to=message))
    federation = Federation(app, 1)
    federation.contexts[FIRST].node_config[CAP_KEY] = cap
    reply = exchange(fedcomp.CompressedGrid(federation), small_model(), [0], kind)[0]
    assert_same_model(reply, small_model())
