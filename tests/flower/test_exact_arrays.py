"""Bytes, integers and arrays of unknown types arrive exactly, and spoil nothing else."""

import ml_dtypes
import numpy as np
import pytest
import zstandard
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Parameters, Status
from flwr.server import strategy as legacy

import fedcomp
from fedcomp._arrays.tensors import TensorSpec
from fedcomp._flower.records import to_record
from fedcomp._uplink.fields import UploadBody
from fedcomp._uplink.reader import Upload
from fedcomp._uplink.reply import checked_values
from fedcomp._wire import frames
from fedcomp.testing import Federation
from helpers import assert_identical, drift, normal
from lab import FIRST, Lab, exchange, messages
from legacy_lab import serve

ODD = {
    "float8": Array(normal(64, 64).astype(ml_dtypes.float8_e4m3fn)),
    "e5m2": Array(normal(8).astype(ml_dtypes.float8_e5m2)),
    "text": Array(np.array(["cat", "dog"])),
    "dates": Array(np.array(["2020-01-01"], "M8[D]")),
    "own": Array("tree", (3,), "my.format", b"abc"),
    "a\0opaque name": Array(normal(3)),
}


def text(lines, seed=0):
    numbers = np.random.default_rng(seed).integers(10**6, size=lines)
    return "".join(f'{{"split": {number}}}, ' for number in numbers).encode()


def described(record):
    return [(name, x.dtype, tuple(x.shape), x.stype, x.data) for name, x in record.items()]


def test_odd_arrays_arrive_as_they_were_and_the_rest_is_compressed():
    app, seen = ClientApp(mods=[fedcomp.compression_mod]), []

    @app.train()
    def train(message, context):
        seen.append(described(record := message.content["arrays"])[:-1])
        reply = ArrayRecord({**record, "w": Array(drift({"w": record["w"].numpy()}, 0, 1)["w"])})
        reply["text"] = Array(np.array(["a longer word"]))
        return Message(RecordDict({"arrays": reply}), reply_to=message)

    grid, w = (
        fedcomp.CompressedGrid(Federation(app, 1), aggregation="mean"),
        Array(normal(300, 300)),
    )
    for _ in range(3):
        (reply,) = grid.send_and_receive(messages(ArrayRecord(ODD | {"w": w}), [0]))
        w, expected = (
            reply.content["arrays"]["w"],
            ODD | {"text": Array(np.array(["a longer word"]))},
        )
        assert seen[-1] == described(ODD)
        assert described(reply.content["arrays"])[:-1] == described(expected)
    assert grid.traffic.rounds[-1].saving > 15


def test_legacy_bytes_keep_their_type_and_cost_only_their_new_part():
    class Booster(Client):
        def fit(self, ins):
            assert ins.parameters.tensor_type == ""
            grown = b"".join(ins.parameters.tensors) + text(200, len(results))
            return FitRes(Status(Code.OK, ""), Parameters([grown], ""), 1, {})

    class Cyclic(legacy.FedAvg):
        def aggregate_fit(self, server_round, found, failures):
            results.append(found[0][1].parameters)
            return Parameters(list(results[-1].tensors), ""), {}

    results, app = [], ClientApp(lambda context: Booster(), mods=[fedcomp.compression_mod])
    inner = Cyclic(fraction_evaluate=0, initial_parameters=Parameters([], ""))
    serve(Federation(app, 2), strategy := fedcomp.CompressedStrategy(inner), 8)
    assert results[-1].tensor_type == ""
    assert list(results[-1].tensors) == [b"".join(text(200, i) for i in range(8))]
    last = strategy.traffic.rounds[-1]
    assert max(last.bytes_up, last.bytes_down) < 2 * len(text(200)) / 3


@pytest.mark.parametrize("lines", [300, 60_000])
def test_a_byte_array_costs_its_new_part_however_stale_the_client(lines):
    lab = Lab(lambda model, *_: model, 2)
    grid, parts = lab.grid(), [text(lines)]
    for step in range(22):
        parts += [text(100, step + 1)] * (step % 5 != 4)
        data = np.frombuffer(b"%2d" % step + b"".join(parts) + b"end", np.uint8)
        for client in [0, 1] if step in (1, 21) else [0]:
            before = grid.traffic.bytes_down
            assert_identical(exchange(grid, {"trees": data}, [client])[client]["trees"], data)
            assert_identical(lab.seen[client][-1]["trees"], data)
            if step > 1:
                assert grid.traffic.bytes_down - before < (20 if client else 1) * 800
    assert_identical(exchange(grid, {"trees": data[:50]}, [1])[1]["trees"], data[:50])


def test_a_lossless_first_download_of_bfloat16_takes_seven_tenths():
    model = {"w": normal(700, 700, scale=0.02).astype(ml_dtypes.bfloat16)}
    grid = (lab := Lab(nodes=1)).grid(preset="lossless")
    exchange(grid, model, [0], "evaluate")
    assert_identical(lab.evaluated[0][0]["w"], model["w"])
    assert lab.federation.bytes_down < 0.7 * model["w"].nbytes


def test_one_integer_reply_arrives_as_it_is_and_changes_nobodys_download():
    def run(odd):
        def train(model, client, call):
            return {"w": odd} if (client, call) == (1, 2) else drift(model, client, call)

        grid, model = Lab(train).grid(seed=0), {"w": normal(100, 100, scale=0.1)}
        for step in range(4):
            replies = exchange(grid, model, [0, 1])
            model = replies[0]
            assert step != 1 or replies[1]["w"].dtype == odd.dtype
        return [tally.bytes_down for tally in grid.traffic.rounds]

    assert run(np.zeros((100, 100), "i1")) == run(normal(100, 100))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "f2", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_planes_give_back_every_bit(dtype, shape, monkeypatch):
    monkeypatch.setattr(frames, "SEGMENT", 16)
    x = np.asarray(abs(normal(*shape, scale=9)) // 5).astype(dtype)
    assert_identical(np.asarray(frames.read_planes(frames.write_planes(x), TensorSpec.of(x))), x)


@pytest.mark.parametrize(
    ("declared", "cause"), [(2**30, "expand more than 256 times"), (100, "should take 100 bytes")]
)
def test_a_frame_cannot_expand_past_its_bounds(declared, cause):
    field = [0, 0, 1, [zstandard.compress(bytes(2**10))], b""]
    body = UploadBody(None, [["x", 9, [declared]]], [], [field])
    with pytest.raises(fedcomp.PayloadError, match=cause):
        checked_values(Upload(body, {}, {}, None))


def test_an_odd_array_in_a_checkpoint_does_not_hide_the_rest():
    model = {"w": normal(1100, 1000) ** 3}
    held = model | {"q": np.zeros(3, ml_dtypes.float8_e4m3fn)}
    grid = Lab(mods=[fedcomp.compression_mod_with(checkpoint=lambda _: held)]).grid()
    grid.send_and_receive([Message(RecordDict({"arrays": to_record(model)}), FIRST, "evaluate")])
    assert grid.traffic.bytes_down < model["w"].nbytes / 100
