"""from_state_dict and to_state_dict. Without a GPU, Triton's interpreter runs the device path."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg
from torch import nn

import fedcomp
import fedcomp_client.devices
from fedcomp._flower.records import to_arrays, to_record
from fedcomp.testing import Federation
from helpers import assert_same_model, normal, relative_error
from lab import one_example

WEIGHT = "0.weight"
# One client, since the interpreter is slow.
ALONE = {"fraction_evaluate": 0, "min_train_nodes": 1, "min_available_nodes": 1}


def network(layers=1, width=200):
    torch.manual_seed(0)
    dense = [nn.Linear(width, width) for _ in range(layers)]
    return nn.Sequential(*dense, nn.BatchNorm1d(width), nn.Linear(width, 5).requires_grad_(False))


def federation(device, dtype=torch.float32, *, live=True, mods=(fedcomp.compression_mod,), **shape):
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        model, record = network(**shape).to(device, dtype), message.content["arrays"]
        model.load_state_dict(
            fedcomp.to_state_dict(record, device) if live else record.to_torch_state_dict()
        )
        with torch.no_grad():
            for i, x in enumerate([*model[:-1].parameters(), model[-2].running_mean]):
                x += torch.tensor(normal(*x.shape, seed=i, scale=0.002)).to(x)
            model[-2].running_var *= 0.5
            model[-2].num_batches_tracked += 3
        arrays = (fedcomp.from_state_dict if live else ArrayRecord)(model.state_dict())
        return Message(RecordDict({"arrays": arrays, "metrics": one_example()}), reply_to=message)

    return Federation(app, 1)


def run(grid, start, inner=None, rounds=2, **options):
    strategy = fedcomp.CompressedStrategy(inner or FedAvg(**ALONE), **options)
    convert = fedcomp.from_state_dict if start[0].weight.dtype == torch.bfloat16 else ArrayRecord
    result = strategy.start(grid, convert(start.state_dict()), rounds)
    return to_arrays(result.arrays), strategy.traffic


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        pytest.param(torch.float16, {}, marks=pytest.mark.long),
        (torch.float32, {"preset": "lossless"}),
        (torch.float16, {"uplink": "nf4", "downlink": "quantize(bits=8)"}),
        pytest.param(torch.float32, {"uplink": "feedback(inner=entropy)"}, marks=pytest.mark.long),
        pytest.param(torch.float32, {"uplink": "feedback(inner=quantize)"}, marks=pytest.mark.long),
        (torch.float16, {"uplink": "feedback(inner=topk)"}),
    ],
    ids=str,
)
def test_live_tensors_give_what_flowers_own_records_give(device, request, options, dtype):
    expected, traffic = run(
        federation("cpu", dtype, live=False, width=257), network(width=257), **options
    )
    assert_same_model(
        run(federation("cpu", dtype, width=257), network(width=257), **options)[0], expected
    )
    request.getfixturevalue("copied")
    actual, on_device = run(federation(device, dtype, width=257), network(width=257), **options)
    assert_same_model(actual, expected)
    assert on_device == traffic


@pytest.mark.parametrize(
    ("options", "share"),
    [
        pytest.param({"uplink": "entropy(bits=0.25)"}, 1 / 4, marks=pytest.mark.long),
        ({"preset": "max"}, 1 / 2),
    ],
)
def test_little_but_compressed_bytes_leaves_the_device(device, copied, options, share):
    run(federation(device, width=600), network(width=600), rounds=1, **options)
    assert 0 < sum(copied) < share * 4 * 600**2


@pytest.mark.parametrize("preset", ["balanced", "max"])
def test_sketches_spare_the_same_lines_on_the_device(device, request, preset):
    """Some rows stand still, some are slow, a few entries stand still in those, and one leaps."""
    update = normal(120, 130, seed=1, scale=0.01)
    update[:3], update[3:9], update[8, :50], update[50, 50] = 0, update[3:9] / 1000, 0, 0.12

    def last_model(where):
        app = ClientApp(mods=[fedcomp.compression_mod])

        @app.train()
        def train(message, context):
            w = fedcomp.to_state_dict(message.content["arrays"], where)["0"]
            arrays = fedcomp.from_state_dict({"0": w + torch.tensor(update, device=where)})
            return Message(RecordDict({"arrays": arrays, "m": one_example()}), reply_to=message)

        strategy = fedcomp.CompressedStrategy(FedAvg(**ALONE), preset=preset, seed=0)
        start = ArrayRecord([normal(120, 130, scale=0.1)])
        return to_arrays(strategy.start(Federation(app, 1), start, 3).arrays), strategy.traffic

    expected, traffic = last_model("cpu")
    request.getfixturevalue("copied")
    actual, on_device = last_model(device)
    assert_same_model(actual, expected)
    assert on_device == traffic
    assert traffic.rounds[-1].bytes_up < (3000 if preset == "max" else 4000)


def awkward_updates(layers):
    """Each kind of weight that the lossy coder treats apart, a vector and a counter."""
    start, moves = {}, {}
    for i in range(layers):
        update, chance = normal(64, 48, seed=[i, 1], scale=0.002), normal(64, 48, seed=[i, 2])
        kinds = {
            "plain": update,
            "outlier": np.where(chance == chance.max(), 0.03, update),
            "few still": update * (chance > -2.8),
            "still rows": update * (chance[:, :1] > -1),
            "sparse": update * (chance > 1.5),
            "vector": update[0],
        }
        for kind, move in kinds.items():
            start[f"{i} {kind}"] = normal(*move.shape, seed=[i, len(start)], scale=0.1)
            moves[f"{i} {kind}"] = move.astype(np.float32)
        start[f"{i} count"], moves[f"{i} count"] = np.array(i), np.array(1)
    return start, moves


@pytest.mark.parametrize("uplink", [None, "quantize"])
def test_launches_and_waits_do_not_grow_with_the_number_of_tensors(
    device, copied, monkeypatch, uplink
):
    from triton.runtime.jit import KernelInterface

    launches, counts, getitem = [], [], KernelInterface.__getitem__
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda k, g: launches.append(k) or getitem(k, g)
    )
    monkeypatch.setattr("fedcomp._compressors.base._SMALL", 1000)

    def last_model(layers, stays):
        (start, moves), app = awkward_updates(layers), ClientApp(mods=[fedcomp.compression_mod])

        @app.train()
        def train(message, context):
            sent = fedcomp.to_state_dict(message.content["arrays"], device)
            trained = {n: x + torch.tensor(moves[n], device=device) for n, x in sent.items()}
            if not stays:
                trained = {name: x.cpu().numpy() for name, x in trained.items()}
            arrays = fedcomp.from_state_dict(trained)
            return Message(RecordDict({"arrays": arrays, "m": one_example()}), reply_to=message)

        strategy = fedcomp.CompressedStrategy(FedAvg(**ALONE), uplink=uplink, seed=0)
        return to_arrays(strategy.start(Federation(app, 1), to_record(start), 1).arrays)

    for layers in 1, 3:
        found = last_model(layers, True)
        counts.append((len(launches), len(copied)))
        assert_same_model(found, last_model(layers, False))
        del launches[:], copied[:]
    # A method's noise is measured by decoding each tensor.
    assert counts[0][bool(uplink) :] == counts[1][bool(uplink) :]
    assert min(counts[0]) > 0


@pytest.mark.parametrize(
    "inner",
    [lambda: None, lambda: FedAdam(eta=0.002, **ALONE)],
    ids=["FedAvg", "FedAdam"],
)
def test_a_bfloat16_model_trains_while_the_server_keeps_wider_floats(device, copied, inner):
    start = network().bfloat16()
    final, traffic = run(
        federation(device, torch.bfloat16), start, inner(), uplink="entropy(bits=4)"
    )
    before = {name: x.float().numpy() for name, x in start.state_dict().items()}
    moved = (final[WEIGHT] - before[WEIGHT]).ravel()
    assert final[WEIGHT].dtype.itemsize >= 4
    assert np.corrcoef(moved, normal(200, 200, seed=0).ravel())[0, 1] > 0.9
    assert (final["2.weight"] == before["2.weight"]).all()
    assert traffic.ratio > 4.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_code_runs_without_any_compression(dtype):
    start = fedcomp.from_state_dict(network().to(dtype).state_dict())
    final = FedAvg(**ALONE).start(federation("cpu", dtype, mods=[]), start, 1).arrays
    moved = final[WEIGHT].numpy() - start[WEIGHT].numpy()
    assert relative_error(moved, normal(200, 200, scale=0.002)) < 0.01
    assert fedcomp.to_state_dict(final)["1.num_batches_tracked"] == 3


def test_the_record_holds_the_live_tensors_and_hands_out_copies():
    model = network()
    record = fedcomp.from_state_dict(model.state_dict())
    record[WEIGHT].numpy()[:] = 7
    fedcomp.to_state_dict(record)[WEIGHT][:] = 7
    assert record == ArrayRecord(network().state_dict())
    model[0].weight.data.zero_()
    assert not record[WEIGHT].numpy().any()
    with pytest.raises(TypeError, match="'step' is a int"):
        fedcomp.from_state_dict({"step": 3})


def test_later_downloads_are_applied_on_the_device_to_the_same_bits(device, copied, monkeypatch):
    """One weight has scales, one has zeros, one outgrows its integers and one has two segments."""
    from fedcomp_kernels import gpu

    monkeypatch.setattr("fedcomp._downlink.device._SMALLEST", 1000)
    monkeypatch.setattr("fedcomp._wire.integers.SEGMENT", 2**13)
    monkeypatch.setattr("fedcomp._wire.integers._RICE_TOLERANCE", 2)
    start = {name: normal(80, 100, seed=i, scale=0.1) for i, name in enumerate("abc")}
    start["a"][:9] /= 64
    start["b"][::7, ::5] = 0
    start["d"], fitted, add_rice = normal(128, 128, scale=0.1), [], gpu.add_rice
    monkeypatch.setattr(gpu, "add_rice", lambda *x: fitted.append(add_rice(*x)) or fitted[-1])
    app = ClientApp(mods=[fedcomp.compression_mod])

    @app.train()
    def train(message, context):
        record, number = message.content["arrays"], message.content["config"]["server-round"]
        found = fedcomp.to_state_dict(record, device)
        assert_same_model({n: x.cpu().numpy() for n, x in found.items()}, to_arrays(record))
        assert not fedcomp_client.devices.use(found["a"].device)._resident
        trained = to_arrays(record)
        for name, x in trained.items():
            x *= 1 + normal(*x.shape, seed=number, scale=0.05)
            x[40, 41] += 4 * (name == "c" and number == 4)
        return Message(
            RecordDict({"arrays": to_record(trained), "m": one_example()}), reply_to=message
        )

    fedcomp.CompressedStrategy(FedAvg(**ALONE), seed=0).start(
        Federation(app, 1), to_record(start), 5
    )
    assert [True] * 5 in fitted
    assert fitted[-1].count(False) == 1
