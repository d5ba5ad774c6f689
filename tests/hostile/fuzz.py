"""Feeds bytes to each reader, with the checksum mended. scripts/fuzz runs it under libFuzzer."""

import contextlib
import dataclasses
import math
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
    from fedcomp._rate.controller import DownlinkTarget
    from fedcomp._secagg.folded import SummedFold
    from fedcomp._sync import proposals
    from fedcomp._sync.folding.adoption import adopt
    from fedcomp._sync.folding.shared import SharedFold
    from fedcomp._sync.tensor_roles import Role
    from fedcomp._uplink.guide import Protection, UplinkGuide
    from fedcomp._uplink.other_records import write_record
    from fedcomp._wire.versions import VERSION

    import fedcomp
    from fedcomp._compressors.context import EncodeContext
    from fedcomp._compressors.shared_norm import Proposal
    from fedcomp._downlink import message as download
    from fedcomp._downlink.checkpoints import Checkpoint
    from fedcomp._downlink.publisher import Publisher
    from fedcomp._secagg import keys, plan
    from fedcomp._uplink.reader import Upload
    from fedcomp._uplink.writer import write_upload
    from fedcomp._wire.envelope import Kind
    from fedcomp._wire.labels import Opaque

import msgpack
import numpy as np
import xxhash

from fedcomp_kernels.coders import matrixcoder, ricecoder, tablecoder
from helpers import SPECS, normal, suited

MODEL = {
    "w": normal(33, 34),
    "folded": normal(32, 40, seed=6),
    "running_var": np.exp(normal(20)),
    "n": np.arange(3),
    "uneven": normal(17, 17, seed=1) * np.exp(normal(17, 1, scale=4)),
    "mixed": normal(300, seed=2, dtype=float) ** 9,
    "pruned": normal(17, 17, seed=3),
    "counts": np.rint(normal(9, scale=50)),
    "moment": normal(12, seed=4),
    "text": np.arange(40, dtype=np.uint8),
}
MOVED = {name: x + (1 if name in ("n", "counts", "text") else x / 50) for name, x in MODEL.items()}
MOVED |= {"pruned": MOVED["pruned"] * (abs(MODEL["pruned"]) > 0.3), "moment": normal(12, seed=5)}
ROLES = {"uneven": Role.UNEVEN, "mixed": Role.MIXED}
FOLD = SharedFold(3, {"folded": 2})
GUIDE = UplinkGuide(Protection.FULL, {"w": 0.5}, 1, ROLES, 7, 0.4, FOLD, {"pruned"})
UPLINK = fedcomp.from_spec("entropy(3)")
FIRST = Publisher().publish(MODEL, DownlinkTarget(2, 1, min_bytes=0))
PACES = np.float32([[1e-5], *[[1e-4]] * 9, *[[0.01]] * 22])
REPLY = MOVED | {
    "w": FIRST.version["w"].values() + normal(33, 34, seed=7) ** 3 * PACES[-1] * np.arange(34),
    "folded": FIRST.version["folded"].values() + normal(32, 40, seed=8) * PACES,
}
REPLY["w"] = REPLY["w"].astype(np.float32)
ROOM = 2**16
SHAPES = {"w": (9, 17), "running_var": (20,), "n": (3,)}
SIZES = {name: math.prod(shape) for name, shape in SHAPES.items()}
PLAN = plan.Plan(
    fedcomp.from_spec("max_norm(3, k=50)"), 2, 5, 9, False, [0.5, "fine", "kept"], SIZES
)


def read_upload(data):
    opened = Upload(data, FIRST.exact, FIRST.version, lambda _: UPLINK, FOLD)
    found = [(opened.decode(n), opened.role(n), opened.is_dense(n)) for n in opened.layout]
    return found, opened.weak_lines()


def read_download(data):
    version = download.read_download(
        data, lambda _: FIRST.version, Checkpoint(lambda: MODEL), ROOM
    ).version
    return [held.values() for held in version.values()]


def read_plan(data):
    found, _ = plan.read_plan(data, SHAPES)
    return found.counts, found.widths


READERS = {
    Kind.TENSORS: lambda data: fedcomp.decode(data, max_bytes=ROOM),
    Kind.DOWNLOAD: read_download,
    Kind.UPLOAD: read_upload,
    Kind.MISS: download.read_miss,
    Kind.PROPOSAL: lambda data: proposals.read_proposal(data, FIRST.version),
    Kind.PLAN: read_plan,
    Kind.MASKED: lambda data: plan.read_masked(data, PLAN),
    Kind.KEYS: keys.unpack_keys,
}


def check(data):
    """The first byte chooses the reader, and the rest is a payload's body, or a spec.

    A body may end with notes, which go into the trailer.
    """
    kind, body = (data[0] if data else 0) % len(Kind), data[1:]
    allowed = fedcomp.PayloadError if kind in READERS else ValueError
    try:
        if kind in READERS:
            start = b"\x95\xa2fc" + bytes([VERSION, kind]) + with_trailer(body)
            READERS[kind](start + b"\xc4\x08" + xxhash.xxh3_64_digest(start))
        else:
            compressor = fedcomp.from_spec(body.decode(errors="replace"))
            assert fedcomp.from_spec(str(compressor)) == compressor
    except allowed as error:
        check_cause(error)
        return False
    return True


def with_trailer(data):
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(body := msgpack.unpackb(data), list) and body and isinstance(body[-1], dict):
            return msgpack.packb(body[:-1]) + b"\x93" + bytes([VERSION]) + msgpack.packb(body[-1])
    return data


def check_cause(error):
    """Readers wrap any failure, so look underneath for Numba's bounds check or a huge array."""
    assert str(error)
    while error := error.__cause__:
        assert not isinstance(error, MemoryError)
        assert str(error) != "index is out of bounds"


def folded_download():
    """Return the download that follows a round in which a row was weak."""
    publisher, target = Publisher(), DownlinkTarget(2, 1, min_bytes=0)
    first, fold = publisher.publish(MODEL, target), SharedFold(FOLD.seed, FOLD.columns)
    data = write_upload(REPLY, first.version, UPLINK, GUIDE, EncodeContext(0), VERSION)
    upload = Upload(data, first.exact, first.version, lambda _: UPLINK, fold)
    weak = upload.weak_lines()["folded"]
    found = adopt(upload.decode("folded"), MODEL["folded"], first.version["folded"], 2, 3, weak)
    second = publisher.publish(MODEL | {"folded": found.exact}, target, adopted={"folded": found})
    request = download.UploadRequest("entropy", 7)
    held = download.ClientInventory(first.digest)
    return data, download.write_download(second, held, request, VERSION, {})[0]


def other_kinds():
    """Return a download with a patch and frames, an upload of deltas, and a record of values."""
    publisher, target = Publisher(), DownlinkTarget(2, 1, min_bytes=0)
    first = publisher.publish(MODEL, target)
    news = {"text": np.tile(MODEL["text"], 3), "ids": np.arange(200)}
    guide = UplinkGuide(Protection.FULL, dense=0.4, deltas={"w"}, exact_values=["a*"])
    held, request = download.ClientInventory(first.digest), download.UploadRequest("entropy", 7)
    second, deltas = (
        publisher.publish(MODEL | news, target),
        {"w": MODEL["w"].T.reshape(33, 34) / 99},
    )
    label = Opaque("words", "<U1", (1, 1), "numpy.ndarray").label(4)
    return [
        download.write_download(second, held, request, VERSION, guide.write(list(MODEL)))[0],
        write_upload(deltas | news, first.version, UPLINK, guide, EncodeContext(0), VERSION),
        write_record({"x": MODEL["w"], label: np.ones(4, np.uint8)}, first.version, ["x"]),
    ]


def seeds():
    """Yield a valid input for each method, coder and kind of message."""
    payloads = [
        fedcomp.encode({"w": suited(spec, normal(5, 9))}, spec, seed=0)
        for spec in SPECS
        if not spec.startswith("mean_sign")
    ]
    payloads.append(fedcomp.encode({"w": normal(20, 2) @ normal(2, 30)}, "lowrank(2)"))
    for compressor in None, fedcomp.from_spec("topk(0.5)"), fedcomp.from_spec("raw"):
        publisher = Publisher(compressor)
        first = publisher.publish(MODEL, DownlinkTarget(2, 1, min_bytes=0))
        second = publisher.publish(MOVED, DownlinkTarget(2, 1, min_bytes=0))
        for held in {None, first.digest} & {None, FIRST.digest}:
            terms = download.UploadRequest("entropy", 7, 100, 3)
            payloads.append(
                download.write_download(
                    second,
                    download.ClientInventory(held),
                    terms,
                    VERSION,
                    GUIDE.write(list(MODEL)) | {"slot": 1},
                )[0]
            )
    for guide, version in (GUIDE, VERSION), (UplinkGuide(), 1):
        payloads.append(
            write_upload(MOVED, FIRST.version, UPLINK, guide, EncodeContext(0), version)
        )
    payloads += other_kinds()
    payloads.append(download.write_miss({"a": bytes(8)}, Checkpoint(lambda: MODEL), "why"))
    payloads.append(proposals.write_proposal(Proposal(2, {("w", 99): np.arange(99) % 3})))
    terms = terms._replace(stage=proposals.Stage(2, True, 4, 5, payloads[-1]))
    payloads.append(
        download.write_download(
            FIRST,
            download.ClientInventory(FIRST.digest),
            terms,
            VERSION,
            GUIDE.write(list(MODEL)) | {"slot": 1},
        )[0]
    )
    payloads += [*folded_download(), keys.pack_keys({"ctxts": [b"a", b"b"]})[1]]
    summed = SummedFold(SharedFold(1, {"w": 2}), {"w": np.arange(26) < 2}, frozenset(["n"]))
    payloads += [plan.write_plan(x, 1) for x in (PLAN, dataclasses.replace(PLAN, fold=summed))]
    payloads.append(plan.write_masked([np.arange(count) for count in (1, *PLAN.counts)], PLAN))
    for *_, kind, body, trailer in map(msgpack.unpackb, payloads):
        notes = trailer[1:-1] if isinstance(trailer, list) else []
        yield bytes([kind]) + msgpack.packb(body + notes)
    integers = np.rint(normal(120, scale=3)).astype(np.int32)
    at = np.flatnonzero(integers)
    sparse = (coder.encode(at, integers[at]) for coder in (tablecoder, ricecoder))
    for coded in *sparse, matrixcoder.encode(integers, 12):
        yield b"\0" + msgpack.packb([["entropy"], [["w", 0, [120], [1, 0x3F80, coded]]]])
    yield from (b"\4" + spec.encode() for spec in SPECS)


def pick(place, rng):
    return rng.choice(list(place)) if isinstance(place, dict) else rng.randrange(len(place))


def mutate(data, max_size, seed):
    """Mostly change one field, since changed bytes are seldom still msgpack."""
    rng = random.Random(seed)
    try:
        body = place = msgpack.unpackb(data[1:])
        while isinstance(place[at := pick(place, rng)], list | dict) and rng.random() < 0.95:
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
