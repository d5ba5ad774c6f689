"""Models that have broken other tools, through Flower."""

import multiprocessing
import random
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from flwr.app import Message
from flwr.common import serde
from flwr.serverapp.strategy import FedAvg

from fedcomp._flower import records
from helpers import assert_identical, assert_same_model, drift, normal, relative_error, small_model
from lab import FIRST, Lab, exchange, messages

WEIGHT = "layer.weight"
COARSE = [
    {},
    {"preset": "max"},
    {"uplink": "quantize(bits=1)", "downlink": "quantize(bits=1)"},
    {"uplink": "feedback(inner=topk(0.99))", "downlink": "topk(0.99)"},
    {"uplink": "raw", "downlink": "entropy(bits=0.05)"},
]
SETTINGS = pytest.mark.parametrize(
    "options", COARSE, ids=lambda o: " ".join(o.values()) or "default"
)


def training_only(name):
    return lambda model, *ids: {**model, **drift({name: model[name]}, *ids)}


@SETTINGS
def test_counters_and_masks_aggregate_as_without_compression(options):
    def train(model, client, call):
        # Like load_state_dict, which casts what FedAvg has turned into floats.
        return {
            **drift({WEIGHT: model[WEIGHT]}, client, call),
            "batches": model["batches"].astype(np.int64) + 3 + client,
            "mask": model["mask"].astype(bool) ^ (np.arange(900).reshape(30, 30) == client + call),
            "ids": model["ids"].astype(np.int64),
        }

    start = {
        WEIGHT: normal(99, 99),
        "batches": np.array(0),
        "mask": normal(30, 30) > 0,
        "ids": np.arange(6000).reshape(1, -1) ** 2,
    }
    ours, plain = Lab(train, nodes=2), Lab(train, nodes=2)
    ours.run(start, 4, **options)
    plain.run(start, 4, plain=True)
    assert ours.models[1]["batches"] == 3.5
    for mine, theirs in zip(ours.models + ours.seen[0], plain.models + plain.seen[0], strict=True):
        for name in "batches", "mask", "ids":
            assert_identical(mine[name], theirs[name])


@SETTINGS
@pytest.mark.parametrize(
    ("names", "shape"),
    [((WEIGHT, "bn.running_var"), (64,)), ("01", (64,)), ((WEIGHT, "exp_avg_sq"), (8, 8))],
)
def test_small_variances_keep_their_magnitude(options, names, shape):
    weight, variance = names
    truth = np.tile(np.float32([1e-6, 10]), 32).reshape(shape)

    def train(model, client, call):
        measured = truth * (1 + normal(*shape, seed=[client, call], scale=0.1))
        return {
            **drift({weight: model[weight]}, client, call),
            variance: 0.001 * model[variance] + 0.999 * measured,
        }

    lab = Lab(train)
    lab.run({weight: normal(60, 70), variance: np.ones(shape, np.float32)}, 20, **options)
    for model in lab.models + lab.seen[0]:
        assert (model[variance] > 0).all()
    for model in lab.models[4:] + lab.seen[0][4:]:
        np.testing.assert_allclose(model[variance], truth, rtol=0.3)


@pytest.mark.parametrize(
    "options", [*COARSE, {"preset": "lossless"}, {"uplink": "topk(0.1)"}], ids=str
)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_keeps_its_dtype_and_sixteen_bits(options, dtype):
    lab = Lab()
    grid, model = lab.grid(**options), {WEIGHT: normal(200, 250, scale=0.1, dtype=dtype)}
    for _ in range(3):
        model = exchange(grid, model, [0])[0]
        assert model[WEIGHT].dtype == lab.seen[0][-1][WEIGHT].dtype == dtype
    assert (
        max(max(tally.bytes_up, tally.bytes_down) for tally in grid.traffic.rounds) < 100_000 + 150
    )


@SETTINGS
def test_a_frozen_layer_never_changes_and_costs_almost_nothing(options):
    frozen = {
        "frozen.weight": normal(200, 250, seed=3),
        "frequencies": 0.9 ** np.arange(64, dtype=np.float32),
        "zeros": np.zeros((99, 99), np.float32),
    }
    # A first download is only for training. What proves frozen is then sent exactly.
    late = options.get("preset") != "lossless"
    lab, alone = Lab(training_only(WEIGHT)), Lab(training_only(WEIGHT))
    lab.run({WEIGHT: small_model()[WEIGHT], **frozen}, 8, **options)
    alone.run({WEIGHT: small_model()[WEIGHT]}, 8, **options)
    for name, x in frozen.items():
        np.testing.assert_allclose(lab.models[-1][name], x, rtol=2e-6)  # FedAvg's own rounding.
        assert_identical(lab.seen[0][-1][name], lab.seen[0][late][name])
        np.testing.assert_allclose(lab.seen[0][late][name], x, rtol=2e-6)
    ours, base = (
        sum(t.bytes_up + t.bytes_down for t in run.strategy.traffic.rounds[1 + late :])
        for run in (lab, alone)
    )
    assert ours < 1.03 * base + 7 * 3 * 20


@pytest.mark.parametrize("uplink", [None, "quantize(bits=4)", "topk(0.9)"])
def test_untouched_rows_have_exactly_zero_updates(uplink):
    def train(model, *ids):
        trained = drift(model, *ids)
        trained[WEIGHT][7], trained[WEIGHT][50:90] = model[WEIGHT][7], model[WEIGHT][50:90]
        return trained

    reply = exchange(Lab(train).grid(uplink=uplink), small_model(), [0])[0][WEIGHT]
    for rows in 7, slice(50, 90):
        assert_identical(reply[rows], small_model()[WEIGHT][rows])


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("widened", [False, True])
def test_a_half_precision_model_that_rounds_what_it_loads_sends_no_update(half, widened):
    def train(model, *_):
        loaded = model[WEIGHT].astype(half).astype(np.float32 if widened else half)
        return {WEIGHT: loaded, "steps": model["steps"] + 1}

    grid = Lab(train).grid()
    reply = exchange(grid, {WEIGHT: small_model()[WEIGHT], "steps": np.array(0)}, [0])[0][WEIGHT]
    assert grid.traffic.bytes_up < 60
    assert_identical(reply, small_model()[WEIGHT].astype(reply.dtype))


@SETTINGS
def test_infinities_travel_exactly_and_a_new_nan_is_logged_and_spoils_nothing(options, caplog):
    def train(model, client, call):
        trained = {**drift(model, client, call), "mask": model["mask"]}
        if (client, call) == (1, 2):
            trained["layer.bias"][5] = np.nan
        return trained

    mask = np.triu(np.full((40, 40), -np.inf, np.float32), 1)
    lab = Lab(train, nodes=2)
    final = lab.run({**small_model(), "mask": mask}, 4, **options)
    for model in final, lab.seen[0][-1]:
        assert_identical(model["mask"], mask)
        assert np.flatnonzero(~np.isfinite(model["layer.bias"])).tolist() == [5]
        assert np.isfinite(model[WEIGHT]).all()
    assert [line for line in caplog.messages if "NaN" in line] == [
        "fedcomp: node 102 returned NaN in tensor 'layer.bias'"
    ]


@SETTINGS
def test_awkward_sizes(options):
    start = {
        f"{i}.weight": normal(*shape, seed=i)
        for i, shape in enumerate([(), (0,), (1,), (100,), (127,), (129,), (0, 5)])
    }
    final = Lab().run(start, 3, **options)
    for name, x in Lab().run(start, 3, plain=True).items():
        assert (final[name].shape, final[name].dtype) == (x.shape, x.dtype)
        np.testing.assert_allclose(final[name], x, atol=0.05)


def test_byte_order_and_layout_do_not_matter():
    x = small_model()[WEIGHT]
    lab = Lab()
    for client, variant in enumerate([x, x.astype(">f4"), np.asfortranarray(x)]):
        exchange(lab.grid(), {WEIGHT: variant}, [client])
        assert_same_model(lab.seen[client][0], lab.seen[0][0])


@SETTINGS
def test_a_broadcast_is_identical_encoded_once_and_leaves_the_servers_copy(options, monkeypatch):
    lab = Lab()
    grid, pushed, push = lab.grid(**options), [], lab.federation.push_messages
    monkeypatch.setattr(
        lab.federation, "push_messages", lambda batch: pushed.append(batch) or push(batch)
    )
    model = small_model()
    for step in range(3):
        sent = messages(model := drift(model, 0, step), range(3))
        grid.send_and_receive(sent)
        assert len({id(message.content["arrays"]) for message in pushed[-1]}) == 1
        assert_same_model(records.to_arrays(sent[0].content["arrays"]), model)
        for client in 1, 2:
            assert_same_model(lab.seen[client][-1], lab.seen[0][-1])


@SETTINGS
def test_tied_tensors_travel_once_and_stay_tied_until_they_part(options):
    def train(model, client, call):
        trained = drift(model, client, call)
        return trained if call > 4 or len(model) == 1 else {**trained, "head": trained["embed"]}

    x = normal(200, 250, scale=0.1)
    lab, alone = Lab(train, nodes=2), Lab(train, nodes=2)
    lab.run({"embed": x, "head": x.copy()}, 7, **options)
    alone.run({"embed": x}, 4, **options)
    for model in lab.models[:5] + lab.seen[0][:5]:
        assert_identical(model["embed"], model["head"])
    ours, base = (
        sum(t.bytes_up + t.bytes_down for t in run.strategy.traffic.rounds[:4])
        for run in (lab, alone)
    )
    assert ours < 1.05 * base
    assert (lab.models[-1]["embed"] != lab.models[-1]["head"]).any()
    assert relative_error(lab.seen[0][-1]["head"], lab.models[-2]["head"]) < 0.25


def handle_in_this_process(message, context):
    message, context = serde.message_from_proto(message), serde.context_from_proto(context)
    lab = Lab(lambda model, *_: drift(model, 0, 1))
    return serde.message_to_proto(lab.app(message, context)), serde.context_to_proto(context)


@pytest.mark.slow
def test_state_carries_on_when_every_message_has_a_new_process():
    def in_a_new_process(message: Message, context, _):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            sent = serde.message_to_proto(message), serde.context_to_proto(context)
            reply, after = pool.submit(handle_in_this_process, *sent).result()
        context.state = serde.context_from_proto(after).state
        return serde.message_from_proto(reply)

    results = []
    for lab in (
        Lab(nodes=1, mods=[in_a_new_process]),
        Lab(lambda model, *_: drift(model, 0, 1), nodes=1),
    ):
        grid, model = lab.grid(uplink="feedback(inner=topk(0.9))"), small_model()
        for _ in range(3):
            model = exchange(grid, model, [0])[0]
        results.append((model, grid.traffic))
    assert_same_model(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_fifty_replies_take_the_memory_of_a_few_models():
    model = {f"{i}.weight": normal(250, 250, seed=i) for i in range(4)}
    lab = Lab(nodes=50)
    grid = lab.grid()
    exchange(Lab().grid(), model, [0])  # Compile first.
    ids = grid.push_messages(messages(model, range(50)))
    tracemalloc.start()
    try:
        average, _ = FedAvg().aggregate_train(1, grid.pull_messages(ids))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 10**6
    truth = np.mean(
        [lab.replied[c][-1]["0.weight"] - lab.seen[c][-1]["0.weight"] for c in range(50)], axis=0
    )
    assert relative_error(average["0.weight"].numpy() - model["0.weight"], truth) < 0.3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preset": "lossless"},
        {"uplink": "feedback(inner=quantize(bits=8))", "downlink": "quantize(bits=4)"},
    ],
    ids=str,
)
def test_tensors_may_change_in_any_way_between_rounds(options):
    rng = random.Random(0)
    lab = Lab(
        lambda model, *ids: {
            n: x if x.dtype.kind == "i" else drift({n: x}, *ids)[n] for n, x in model.items()
        }
    )
    grid, model = lab.grid(**options), {}
    for step in range(150):
        name = rng.choice("abcde")
        fresh = normal(*rng.choice([(20, 30), (30, 20), (600,)]), seed=step)
        model = {
            n: x if x.dtype.kind == "i" or rng.random() < 0.3 else drift({n: x}, 9, step)[n]
            for n, x in model.items()
        }
        match rng.randrange(8):
            case 0:
                model.pop(name, None)
            case 1:
                model[name] = (model.get(name, fresh) * 1.5).astype(
                    rng.choice(["f2", "f4", "f8", "i8"])
                )
            case 2:
                model[name] = model.get(rng.choice("abcde"), fresh).copy()
            case 3:
                model = dict(rng.sample(list(model.items()), len(model)))
            case 4:
                model[name] = fresh
        model.setdefault("a", fresh)
        clients = rng.sample(range(3), rng.randint(1, 2))
        before = sum(map(len, lab.seen.values()))
        sent = messages(model, clients)
        replies = grid.send_and_receive(sent)
        assert int(sent[-1].metadata.message_id) + 2 == int(next(lab.federation._ids)), "a resend"
        assert sum(map(len, lab.seen.values())) == before + len(clients)
        for reply in replies:
            seen = lab.seen[reply.metadata.src_node_id - FIRST][-1]
            assert [(n, x.dtype, x.shape) for n, x in seen.items()] == [
                (n, x.dtype, x.shape) for n, x in model.items()
            ]
            for n, x in model.items():
                assert relative_error(seen[n], x) < 0.03
                assert relative_error(reply.content["arrays"][n].numpy(), x) < 1e-3
