"""Feeds bytes to each reader, with the checksum mended. scripts/fuzz runs it under libFuzzer."""

import contextlib
import random
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(["fedcomp", "fedcomp_kernels.reference"])
    if __name__ == "__main__"
    else contextlib.nullcontext()
):
    import fedcomp
    from bare import FEDAVG
    from fedcomp._compressors.context import EncodeContext
    from fedcomp._compressors.shared_norm import Proposal
    from fedcomp._control.controller import Controller
    from fedcomp._control.plan import Conditions
    from fedcomp._downlink.checkpoints import Checkpoint
    from fedcomp._downlink.message import apply_delta, write_delta
    from fedcomp._downlink.publication import Inventory
    from fedcomp._downlink.publisher import Publisher
    from fedcomp._secagg import keys, plan
    from fedcomp._session import proposals
    from fedcomp._session.conditions import terms_for
    from fedcomp._session.config import Config
    from fedcomp._session.wire import Download, Miss, Request
    from fedcomp._uplink.fields import UploadBody
    from fedcomp._uplink.reader import Upload
    from fedcomp._uplink.writer import write_other_record, write_upload
    from fedcomp._wire.envelope import PAYLOAD_VERSION, PROTOCOL_VERSION, Kind, seal, unseal
    from fedcomp._wire.labels import Opaque

import msgpack
import numpy as np
import xxhash

from fedcomp_kernels.coders import matrixcoder, rangecoder, ricecoder, tablecoder
from helpers import SPECS, normal, suited

MODEL = {
    "w": normal(33, 34),
    "in part": normal(48, 40, seed=6),
    "uneven": normal(33, 33, seed=1) * np.exp(normal(33, 1, scale=3)),
    "pruned": normal(33, 32, seed=3),
    "running_var": np.exp(normal(300)),
    "mixed": normal(300, seed=2, dtype=float) ** 9,
    "n": np.arange(3),
    "counts": np.rint(normal(9, scale=50)),
    "moment": normal(12, seed=4),
    "text": np.arange(40, dtype=np.uint8),
}


def trained(model):
    """Between them, these take every coding of a reply."""
    moved = {n: x + (1 if n in ("n", "counts", "text") else x / 50) for n, x in model.items()}
    moves = (np.arange(48)[:, None] > 5) | (normal(48, 40, seed=7) > 1.5)
    moved["in part"] = np.where(moves, moved["in part"], model["in part"])
    moved["pruned"] = moved["pruned"] * (abs(model["pruned"]) > 0.1)
    return moved | {"moment": normal(12, seed=5), "mixed": model["mixed"] + normal(300) / 9}


def published(models, **conditions):
    publisher = Publisher()
    plans = (Controller().observe(model).plan(Conditions(**conditions)) for model in models)
    return [publisher.publish(*pair, {}) for pair in zip(models, plans, strict=True)][-1]


FIRST = published([MODEL])
UPLINKS = None, fedcomp.from_spec("entropy(3)")
# Only the first has a clipping norm, so an upload shows which of them it answers.
TERMS = [
    terms_for(Config.build(FEDAVG), published([MODEL], uplink=uplink).plan, None if uplink else 1e9)
    for uplink in UPLINKS
]
ROOM = 2**16
SHAPES = {"w": (9, 17), "running_var": (20,), "n": (3,), "v": (20, 10)}
PLAN = plan.Plan(
    *(fedcomp.from_spec("max_norm(3, k=50)"), 2, 5, 9, False, [0.5, "fine", "kept", "mixed"]),
    SHAPES,
    mixing=plan.Mixing(7, [0.1], 2, 0.5, 7),
    watched=["w", "v"],
)


def read_upload(data):
    body = unseal(data, Kind.UPLOAD, UploadBody)
    upload = Upload(body, FIRST.exact, FIRST.version, TERMS[not body.is_within_norm])
    return [upload.decode(name) for name in upload.layout]


def read_download(data):
    download = unseal(data, Kind.DOWNLOAD, Download)
    version = apply_delta(download.model, FIRST.version, Checkpoint(lambda: MODEL), ROOM)
    if terms := download.request.terms:
        terms.by_tensor(list(version))
    return [held.values() for held in version.values()]


def read_plan(data):
    found, _ = plan.read_plan(data, SHAPES)
    return found.counts, found.widths


READERS = {
    Kind.TENSORS: lambda data: fedcomp.decode(data, max_bytes=ROOM),
    Kind.DOWNLOAD: read_download,
    Kind.UPLOAD: read_upload,
    Kind.MISS: lambda data: unseal(data, Kind.MISS, Miss),
    Kind.PROPOSAL: lambda data: proposals.read_proposal(data, FIRST.version),
    Kind.PLAN: read_plan,
    Kind.MASKED: lambda data: plan.read_masked(data, PLAN),
    Kind.KEYS: keys.unpack_keys,
}


def check(data):
    """The first byte chooses the reader, and the rest is a payload's body, or a spec."""
    kind, body = (data[0] if data else 0) % len(Kind), data[1:]
    allowed = fedcomp.PayloadError if kind in READERS else ValueError
    try:
        if kind in READERS:
            start = (
                b"\x95\xa2fc" + bytes([PROTOCOL_VERSION if kind else PAYLOAD_VERSION, kind]) + body
            )
            READERS[kind](start + b"\xc4\x08" + xxhash.xxh3_64_digest(start))
        else:
            compressor = fedcomp.from_spec(body.decode(errors="replace"))
            assert fedcomp.from_spec(str(compressor)) == compressor
    except allowed as error:
        check_cause(error)
        return False
    return True


def check_cause(error):
    """Readers wrap any failure, so look underneath for Numba's bounds check or a huge array."""
    assert str(error)
    while error := error.__cause__:
        assert not isinstance(error, MemoryError)
        assert str(error) != "index is out of bounds"


def messages():
    """Yield a download with each kind of change, an upload with each coding, and all the rest."""
    yield (proposal := proposals.write_proposal(Proposal(2, {("w", 99): np.arange(99) % 3})))
    stage = proposals.Stage(proposals.Ask.MASKS, True, 4, 5, proposal)
    news = {"text": np.tile(MODEL["text"], 3), "ids": np.arange(200)}
    for spec in None, "topk(0.5)", "raw":
        last = published([MODEL, trained(MODEL) | news], downlink=spec and fedcomp.from_spec(spec))
        terms = terms_for(Config.build(FEDAVG), last.plan, 3.0)
        for held in None, FIRST.digest if spec is None else None:
            delta, _ = write_delta(last, Inventory(held))
            request = Request(7, terms, 100, 3, stage, 1, (10, ("a*",)))
            yield seal(Kind.DOWNLOAD, Download(1, delta, request))
    reply = trained({name: held.values() for name, held in FIRST.version.items()})
    for terms in TERMS:
        yield write_upload(reply, FIRST.version, terms, EncodeContext(0))
        yield write_upload(reply | news, FIRST.version, terms, EncodeContext(0))
    label = Opaque("words", "<U1", (1, 1), "numpy.ndarray").label(4)
    yield write_other_record({"x": MODEL["w"], label: np.ones(4, "u1")}, FIRST.version, {"x": 10})
    yield seal(Kind.MISS, Miss([("a", bytes(8))], [bytes(8)], "why"))
    yield keys.pack_keys({"ctxts": [b"a", b"b"]})[1]
    yield plan.write_plan(PLAN, 1)
    yield plan.write_masked([np.arange(count) for count in (1, *PLAN.counts)], PLAN)


def seeds():
    """Yield a valid input for each method, coder and kind of message."""
    payloads = [
        fedcomp.encode({"w": suited(spec, normal(5, 9))}, spec, seed=0)
        for spec in SPECS
        if not spec.startswith("mean_sign")
    ]
    payloads.append(fedcomp.encode({"w": normal(20, 2) @ normal(2, 30)}, "lowrank(2)"))
    for *_, kind, body, _ in map(msgpack.unpackb, [*payloads, *messages()]):
        yield bytes([kind]) + msgpack.packb(body)
    integers = np.rint(normal(120, scale=3)).astype(np.int32)
    at = np.flatnonzero(integers)
    short = ricecoder.encode(at, integers[at])
    start, *numbers = ricecoder.read_header(short, len(integers))
    long = ricecoder.MARK + np.array(numbers, "<u4").tobytes() + short[start:]
    for coded in tablecoder.encode(at, integers[at]), short, long, matrixcoder.encode(integers, 12):
        yield b"\0" + msgpack.packb([["entropy"], [["w", 0, [120], [1, 0x3F80, coded]]]])
    listed = rangecoder.encode(np.array([2, 20]), np.array([3, -1]))
    parts = [7, 2, 0x3F80, [listed, b""], [0x3F80, listed], short]
    yield b"\0" + msgpack.packb([["sketch"], [["w", 0, [8, 15], [1, *parts]]]])
    yield from (b"\4" + spec.encode() for spec in SPECS)


def mutate(data, max_size, seed):
    """Mostly change one field, since changed bytes are seldom still msgpack."""
    rng = random.Random(seed)
    try:
        body = place = msgpack.unpackb(data[1:])
        while isinstance(place[at := rng.randrange(len(place))], list) and rng.random() < 0.95:
            place = place[at]
        if isinstance(old := place[at], str):
            place[at] = atheris.Mutate(old.encode(), len(old) + 20).decode(errors="replace")
        elif isinstance(old, bytes):
            place[at] = atheris.Mutate(old, len(old) + rng.choice([0, 0, 20]))
        else:
            place[at] = rng.choice([rng.randrange(-2, 20), 2 ** rng.randrange(33) - 1, None, []])
        changed = data[:1] + msgpack.packb(body)
    except (ValueError, TypeError, KeyError, IndexError, AttributeError):
        changed = None
    return changed[:max_size] if changed and rng.random() < 0.8 else atheris.Mutate(data, max_size)


def run(data):
    check(data)  # libFuzzer would take a result as a status.


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for i, seed in enumerate(seeds()):
        assert check(seed), seed
        (corpus / f"seed-{i}").write_bytes(seed)
    atheris.Setup(sys.argv, run, custom_mutator=mutate)
    atheris.Fuzz()
