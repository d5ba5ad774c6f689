"""The message that brings a client to the published version, and the one that says it cannot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from fedcomp._payload.methods import Methods
from fedcomp._sync import log
from fedcomp._sync.lattice import LatticeTensor, Version, digest_of, layout_of
from fedcomp._sync.layout import Layout, read_layout, write_layout
from fedcomp._sync.proposals import Stage
from fedcomp._sync.uplink.guide import UplinkGuide
from fedcomp._wire.envelope import MAX_BYTES, Kind, open_envelope, seal
from fedcomp._wire.fields import PayloadError, expect, expect_int, expect_list, reading
from fedcomp._wire.frames import may_patch
from fedcomp._wire.shorthand import costs, lengthen, shorten
from fedcomp_kernels import parallel

from .changes import read_change
from .checkpoints import Checkpoint

if TYPE_CHECKING:
    from .publication import Publication


# Sent in place of a first download. The client answers as it does to one that it cannot apply.
QUESTION = seal(Kind.QUESTION, [])
# A client keeps this many models under one record's name.
MOST_SLOTS = 8


class UploadRequest(NamedTuple):
    """How to reply: the uplink's spec if any, a number new to this exchange, and a cap in bytes.

    ``received`` is that number for the last upload that the server took from this client.
    """

    uplink: str | None
    nonce: int
    cap: int | None = None
    received: int | None = None
    stage: Stage | None = None


class ClientInventory(NamedTuple):
    """What a client has: a version's digest, and the hashes of its checkpoint's tensors."""

    digest: bytes | None = None
    checkpoint: frozenset[bytes] = frozenset()


@dataclass(frozen=True)
class Download:
    """``server_reads`` is the newest format that the server can be answered in."""

    version: Version
    request: UploadRequest
    server_reads: int
    guide: UplinkGuide


class Miss(NamedTuple):
    """A client's word that it could not apply a download, and what it has for each record.

    With a ``refusal``, sending again would not help.
    """

    inventories: dict[str, ClientInventory]
    reason: str
    refusal: str | None
    reads: int


def write_download(
    publication: "Publication",
    inventory: ClientInventory,
    request: UploadRequest,
    format_version: int,
    notes: Mapping[str, Any],
) -> tuple[bytes, dict[str, int]]:
    """Return the message, and the bytes that each tensor takes in it."""
    base, known, routes = publication.route(*inventory, format_version)
    digest = publication.view(format_version).digest
    methods = Methods()
    fields = [
        route if isinstance(route, int) else [x for change in route for x in change.write(methods)]
        for route in routes
    ]
    layout = write_layout(layout_of(publication.version), known)
    target, items = (None, None) if base == digest else (digest, shorten(fields, []))
    asked = request if request.stage else request[:-1]
    body = [base, target, layout, methods.specs(), items, *asked]
    data = seal(Kind.DOWNLOAD, body, format_version, notes)
    return data, costs(items or [], publication.version)


def read_download(
    data: bytes,
    held_in: Callable[[int], Version],
    checkpoint: Checkpoint | None = None,
    max_bytes: int = MAX_BYTES,
) -> Download:
    """Apply a download to the version in its slot. The result is the server's, or an error."""
    if data == QUESTION:
        raise PayloadError("the server asked what is held here")
    envelope = open_envelope(data, Kind.DOWNLOAD, 10, last_is_optional=True)
    base, target, layout, specs, fields, uplink, nonce, cap, received, stage = envelope.body
    notes = envelope.notes
    held = held_in(expect_int(notes.get("slot", 0), 0, MOST_SLOTS - 1, "the slot"))
    uplink = notes.get("uplink", uplink)
    if base is None:
        held = {}
    elif expect(base, bytes, "the base") != digest_of(held):
        raise PayloadError("the download is a difference from a version that is not held here")
    version = held
    if fields is not None:
        tensor_specs = read_layout(layout, layout_of(held))
        if (size := sum(tensor_spec.nbytes for tensor_spec in tensor_specs.values())) > max_bytes:
            raise PayloadError(f"the model would take {size} bytes, over the limit of {max_bytes}")
        version = _apply(
            held, tensor_specs, Methods().learn(specs), fields, checkpoint or Checkpoint()
        )
    if digest_of(version) != expect(base if fields is None else target, bytes, "the target"):
        raise PayloadError("the download did not give the version that the server published")
    request = UploadRequest(
        None if uplink is None else expect(uplink, str, "the uplink"),
        expect(nonce, int, "the nonce"),
        None if cap is None else expect(cap, int, "the cap"),
        None if received is None else expect(received, int, "the last nonce"),
        None if stage is None else Stage.read(stage),
    )
    return Download(version, request, envelope.reads, UplinkGuide.read(notes, list(version)))


def _apply(
    held: Version, layout: Layout, methods: Methods, fields: object, checkpoint: Checkpoint
) -> Version:
    items = dict(zip(layout, lengthen(fields, len(layout), []), strict=True))

    def advance(name: str) -> LatticeTensor:
        tensor_spec = layout[name]
        with reading(f"tensor {name!r}"):
            tensor = held.get(name)
            if tensor and tensor.tensor_spec != tensor_spec:
                tensor = tensor if may_patch(tensor.tensor_spec, tensor_spec) else None
            for start in range(0, len(items[name]), 3):
                field = expect_list(items[name][start : start + 3], 3, "a change")
                tensor = read_change(field, tensor, tensor_spec, methods, checkpoint).apply(
                    tensor, tensor_spec
                )
            if tensor is None or tensor.tensor_spec != tensor_spec:
                raise PayloadError("it is neither held nor sent")
        tensor.digest  # noqa: B018  It is cached, and quickest here: in a thread, and in the cache.
        return tensor

    own = [name for name, item in items.items() if isinstance(item, list)]
    version = dict(
        zip(own, parallel.each(advance, own, sum(layout[name].size for name in own)), strict=True)
    )
    names = list(layout)
    for i, name in enumerate(names):
        if name not in version:
            version[name] = version[
                names[expect_int(items[name], 0, i - 1, f"the tie of {name!r}")]
            ]
            if version[name].tensor_spec != layout[name]:
                raise PayloadError(f"{name!r} is tied to a tensor of another dtype or shape")
    return {name: version[name] for name in names}


def write_miss(held: dict[str, bytes | None], checkpoint: Checkpoint, reason: str) -> bytes:
    """Tell the server which version of each record is held, so that it can send again."""
    pairs = [[key, digest] for key, digest in held.items()]
    try:
        hashes, notes = list(checkpoint.tensors), {}
    except Exception as error:  # It is the user's function that loads it.
        hashes, notes = [], {"refusal": f"this client's checkpoint could not be loaded: {error!r}"}
        log.warn(notes["refusal"])
    return seal(Kind.MISS, [pairs, hashes, reason], notes=notes)


def read_miss(data: bytes) -> Miss:
    (pairs, hashes, reason), _, reads, notes = open_envelope(data, Kind.MISS, 3)
    checkpoint = frozenset(expect(h, bytes, "a hash") for h in expect(hashes, list, "the hashes"))
    inventories = {}
    for pair in expect(pairs, list, "the versions held"):
        key, digest = expect_list(pair, 2, "a version held")
        digest = None if digest is None else expect(digest, bytes, "a digest")
        inventories[expect(key, str, "a key")] = ClientInventory(digest, checkpoint)
    refusal = expect(notes["refusal"], str, "the refusal") if "refusal" in notes else None
    return Miss(inventories, expect(reason, str, "the reason"), refusal, reads)
