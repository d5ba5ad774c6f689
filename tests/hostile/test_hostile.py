"""Payloads with a valid checksum and any content."""

import logging
import tracemalloc

import fuzz
import msgpack
import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import fedcomp
from fedcomp._flower import records
from fedcomp._wire.envelope import Kind, seal
from helpers import MeanSign, normal, small_model, tamper
from lab import Lab, exchange

SEEDS = list(fuzz.seeds())
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-5, 2**33)
    | st.floats()
    | st.binary(max_size=9)
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=5,
)


def test_the_seeds_are_valid():
    assert all(map(fuzz.check, SEEDS))


def test_changed_bytes_give_a_result_or_our_own_error():
    rng, outcomes = np.random.default_rng(0), []
    for seed in SEEDS * 40:
        data = bytearray(seed)
        for at in rng.integers(1, len(data), rng.integers(1, 4)):
            data[at] = rng.integers(256)
        outcomes.append(fuzz.check(bytes(data)))
    assert 0.05 < np.mean(outcomes) < 0.95


@settings(derandomize=True, deadline=None, max_examples=1500)
@given(
    st.sampled_from([s for s in SEEDS if s[0] < 4]),
    st.lists(st.integers(0, 9), min_size=1, max_size=5),
    VALUES,
)
def test_any_field_may_be_replaced_by_any_value(seed, path, value):
    body = place = msgpack.unpackb(seed[1:])
    for step in path[:-1]:
        inner = place[step % len(place)]
        place = inner if isinstance(inner, list) and inner else place
    place[path[-1] % len(place)] = value
    assert fuzz.check(seed[:1] + msgpack.packb(body)) in (True, False)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("data", "limits", "cause"),
    [
        (
            seal(Kind.TENSORS, [[], [[f"{i}", 1, [2**31 - 1], [0]] for i in range(5)]]),
            {},
            "max_bytes",
        ),
        (
            fedcomp.encode({"a": normal(50), "tied": normal(50)}, "raw"),
            {"max_bytes": 399},
            "400 bytes",
        ),
        (
            fedcomp.encode({"a": normal(1), "b": normal(2)}, "raw"),
            {"max_tensors": 1},
            "max_tensors",
        ),
        (fedcomp.encode({"a": normal(99)}, "topk"), {"max_depth": 3}, "nested"),
        (seal(Kind.TENSORS, [[], nested(40)]), {}, "nested more than 32"),
        (seal(Kind.TENSORS, [["raw"] * 2000, []]), {}, "their number"),
    ],
    ids=range(6),
)
def test_limits_are_checked_before_anything_is_decoded(data, limits, cause):
    with pytest.raises(fedcomp.PayloadError, match=cause):
        fedcomp.Payload(data, **limits)


def test_limits_admit_what_is_within_them():
    data = fedcomp.encode({"a": normal(50), "tied": normal(50)}, "topk")
    assert len(fedcomp.decode(data, max_bytes=400, max_tensors=2, max_depth=5)) == 2


def forged_reply(change, **options):
    def forge(message, context, call_next):
        reply = call_next(message, context)
        reply.content["arrays"] = records.pack(
            tamper(records.payloads(reply.content)["arrays"], change)
        )
        return reply

    return exchange(Lab(mods=[forge, fedcomp.compression_mod]).grid(**options), small_model(), [0])[
        0
    ]


@pytest.mark.parametrize(
    ("layout", "specs", "tensors", "cause"),
    [
        ([["layer.weight", 0, [2**31 - 1]]], [], [-1], "would expand"),
        ([["new", 1, [2**15, 2**15]]], [], [[0, 0, 0, b"", b""]], "would expand"),
        ([["new", 1, [99]]], [], [[0, 0, 0, b"", b""]], "should take"),
        ([["new", 1, [9]]], [], [-1], "no tensor of shape"),
        (None, [], [-(2**62)], "layout's 2 items"),
        (None, ["quantize(bits=16, levels=normal)"], [-2], "not asked for"),
        (None, [], [[2, 2, None, 0, 1, 0x7F7F, b"\x0f\xff\xff"], -1], "layer.weight"),
    ],
)
def test_the_server_allocates_nothing_for_an_absurd_reply(layout, specs, tensors, cause):
    forged_reply(lambda body: None, uplink="entropy")  # Loads the compiled code.
    tracemalloc.start()
    try:
        error = forged_reply(
            lambda body: body.__setitem__(slice(1, 4), [layout, specs, tensors]), uplink="entropy"
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cause in error.reason
    assert peak < 20 * 10**6


def test_a_tensors_name_stays_text_in_the_log(caplog):
    name = "%s\n\x1b[31mERROR: forged line" + "x" * 10**5
    with caplog.at_level(logging.WARNING, "flwr"):
        forged_reply(lambda body: body.__setitem__(slice(1, 4), [[[name, 0, [3]]], [], [-1]]))
    (line,) = [record.getMessage() for record in caplog.records]
    assert line.isprintable()
    assert "forged line" in line
    assert len(line) < 1100


@pytest.mark.parametrize("empty", [b"\x90", b"\x80"], ids=["lists", "maps"])
def test_millions_of_empty_lists_are_refused_before_they_fill_the_memory(empty):
    run = b"\xdc\x27\x10" + empty * 10_000
    start = b"\x95\xa2fc\x01\x00\x92\x90\xdc\x07\xd0" + run * 2000
    data = start + b"\xc4\x08" + xxhash.xxh3_64_digest(start)
    tracemalloc.start()
    try:
        with pytest.raises(fedcomp.PayloadError, match="more lists than"):
            fedcomp.decode(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * len(data)


def test_the_limit_on_lists_admits_many_tensors():
    headers = [[str(i), 0, [], [0]] for i in range(200_000)]
    assert len(fedcomp.Payload(seal(Kind.TENSORS, [[], headers]))) == len(headers)


def test_running_out_of_memory_is_not_called_damage(monkeypatch):
    def fail(*_):
        raise MemoryError

    data = fedcomp.encode({"a": normal(50)}, "mean_sign")
    monkeypatch.setattr(MeanSign, "decompress_array", fail)
    with pytest.raises(MemoryError):
        fedcomp.decode(data)
