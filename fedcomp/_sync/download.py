"""The message that brings a client to the published version, and the one that says it cannot."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fedcomp_kernels import parallel

from .._entries import Methods
from .._wire.envelope import MAX_BYTES, Kind, seal, unseal
from .._wire.fields import PayloadError, expect, expect_int, expect_list, reading
from .._wire.shorthand import costs, lengthen, shorten
from .changes import read_change
from .checkpoints import Checkpoint
from .lattice import Held, Version, digest_of, layout_of
from .layout import Layout, read_layout, write_layout
from .proposals import Stage

if TYPE_CHECKING:
    from .publisher import Publication


# Sent in place of a first download. The client answers as it does to one that it cannot apply.
QUESTION = seal(Kind.QUESTION, [])


class Terms(NamedTuple):
    """How to reply: the uplink's spec if any, a number new to this exchange, and a cap in bytes.

    ``received`` is that number for the last upload that the server took from this client.
    """

    uplink: str | None
    nonce: int
    cap: int | None = None
    received: int | None = None
    stage: Stage | None = None


class Holding(NamedTuple):
    """What a client has: a version's digest, and the hashes of its checkpoint's tensors."""

    digest: bytes | None = None
    checkpoint: frozenset[bytes] = frozenset()


@dataclass(frozen=True)
class Download:
    version: Version
    terms: Terms


def write_download(
    publication: "Publication", holding: Holding, terms: Terms
) -> tuple[bytes, dict[str, int]]:
    """Return the message, and the bytes that each tensor takes in it."""
    base, known, routes = publication.route(*holding)
    methods = Methods()
    fields = [
        route if isinstance(route, int) else [x for change in route for x in change.write(methods)]
        for route in routes
    ]
    layout = write_layout(layout_of(publication.version), known)
    target, items = (
        (None, None) if base == publication.digest else (publication.digest, shorten(fields, []))
    )
    said = terms if terms.stage else terms[:-1]
    data = seal(Kind.DOWNLOAD, [base, target, layout, methods.specs(), items, *said])
    return data, costs(items or [], publication.version)


def read_download(
    data: bytes, held: Version, checkpoint: Checkpoint | None = None, max_bytes: int = MAX_BYTES
) -> Download:
    """Apply a download to the version held. The result is the server's version, or an error."""
    if data == QUESTION:
        raise PayloadError("the server asked what is held here")
    body = unseal(data, Kind.DOWNLOAD, 10, last_is_optional=True)
    base, target, layout, specs, fields, uplink, nonce, cap, received, stage = body
    if base is None:
        held = {}
    elif expect(base, bytes, "the base") != digest_of(held):
        raise PayloadError("the download is a difference from a version that is not held here")
    version = held
    if fields is not None:
        forms = read_layout(layout, layout_of(held))
        if (size := sum(form.nbytes for form in forms.values())) > max_bytes:
            raise PayloadError(f"the model would take {size} bytes, over the limit of {max_bytes}")
        version = _apply(held, forms, Methods().learn(specs), fields, checkpoint or Checkpoint())
    if digest_of(version) != expect(base if fields is None else target, bytes, "the target"):
        raise PayloadError("the download did not give the version that the server published")
    terms = Terms(
        None if uplink is None else expect(uplink, str, "the uplink"),
        expect(nonce, int, "the nonce"),
        None if cap is None else expect(cap, int, "the cap"),
        None if received is None else expect(received, int, "the last nonce"),
        None if stage is None else Stage.read(stage),
    )
    return Download(version, terms)


def _apply(
    held: Version, layout: Layout, methods: Methods, fields: object, checkpoint: Checkpoint
) -> Version:
    items = dict(zip(layout, lengthen(fields, len(layout), []), strict=True))

    def advance(name: str) -> Held:
        form = layout[name]
        with reading(f"tensor {name!r}"):
            tensor = held[name] if name in held and held[name].form == form else None
            for start in range(0, len(items[name]), 3):
                field = expect_list(items[name][start : start + 3], 3, "a change")
                tensor = read_change(field, tensor, form, methods, checkpoint).apply(tensor, form)
            if tensor is None:
                raise PayloadError("it is neither held nor sent")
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
            if version[name].form != layout[name]:
                raise PayloadError(f"{name!r} is tied to a tensor of another dtype or shape")
    return {name: version[name] for name in names}


def write_miss(held: dict[str, bytes | None], checkpoint: Checkpoint, reason: str) -> bytes:
    """Tell the server which version of each record is held, so that it can send again."""
    pairs = [[key, digest] for key, digest in held.items()]
    return seal(Kind.MISS, [pairs, list(checkpoint.tensors), reason])


def read_miss(data: bytes) -> tuple[dict[str, Holding], str]:
    pairs, hashes, reason = unseal(data, Kind.MISS, 3)
    checkpoint = frozenset(expect(h, bytes, "a hash") for h in expect(hashes, list, "the hashes"))
    held = {}
    for pair in expect(pairs, list, "the versions held"):
        key, digest = expect_list(pair, 2, "a version held")
        digest = None if digest is None else expect(digest, bytes, "a digest")
        held[expect(key, str, "a key")] = Holding(digest, checkpoint)
    return held, expect(reason, str, "the reason")
