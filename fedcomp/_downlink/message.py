"""The part of a download that brings a client from what it holds to the published version."""

from typing import Any

import msgspec

from fedcomp._lattice.tensor import LatticeTensor, Version, digest_of, layout_of
from fedcomp._payload.methods import Methods
from fedcomp._wire.envelope import MAX_BYTES
from fedcomp._wire.fields import PayloadError, expect_int, expect_list, reading
from fedcomp._wire.frames import may_patch
from fedcomp._wire.layout import Layout, read_layout, write_layout
from fedcomp._wire.shorthand import costs, lengthen, shorten
from fedcomp_kernels import parallel

from .changes import ITEMS, Change, read_change
from .checkpoints import Checkpoint
from .device import Device
from .publication import Inventory, Publication


class ModelDelta(msgspec.Struct, array_like=True, frozen=True):
    """From the version whose digest is ``base``, or from nothing, to that of ``target``.

    ``target`` and ``tensors`` are None if the client holds the model already.
    """

    base: bytes | None
    target: bytes | None
    layout: list[Any] | None
    specs: list[str]
    tensors: list[Any] | None


def write_delta(
    publication: Publication, inventory: Inventory
) -> tuple[ModelDelta, dict[str, int]]:
    """Return the delta, and the bytes that each tensor takes in it."""
    base, known, routes = publication.route(inventory)
    if base == publication.digest:
        return ModelDelta(base, None, None, [], None), {}
    methods = Methods()
    fields = [
        route if isinstance(route, int) else [x for change in route for x in change.write(methods)]
        for route in routes
    ]
    layout, items = write_layout(layout_of(publication.version), known), shorten(fields, [])
    delta = ModelDelta(base, publication.digest, layout, methods.specs(), items)
    return delta, costs(items, publication.version)


def apply_delta(
    delta: ModelDelta,
    held: Version,
    checkpoint: Checkpoint,
    max_bytes: int = MAX_BYTES,
    applied: dict[str, list[Change]] | None = None,
    device: Device | None = None,
) -> Version:
    """Return the version that the server published, or raise PayloadError.

    Each tensor's changes are listed in ``applied``. A ``device`` takes those that it can.
    """
    if delta.base is None:
        held = {}
    elif delta.base != digest_of(held):
        raise PayloadError("the download is a difference from a version that is not held here")
    version = held
    if delta.tensors is not None:
        layout = read_layout(delta.layout, layout_of(held))
        if (size := sum(tensor_spec.nbytes for tensor_spec in layout.values())) > max_bytes:
            raise PayloadError(f"the model would take {size} bytes, over the limit of {max_bytes}")
        methods, changes = Methods().learn(delta.specs), {} if applied is None else applied
        version = _apply(held, layout, methods, delta.tensors, checkpoint, changes, device)
    if digest_of(version) != (delta.base if delta.tensors is None else delta.target):
        raise PayloadError("the download did not give the version that the server published")
    return version


def _apply(
    held: Version,
    layout: Layout,
    methods: Methods,
    fields: object,
    checkpoint: Checkpoint,
    applied: dict[str, list[Change]],
    device: Device | None,
) -> Version:
    items = dict(zip(layout, lengthen(fields, len(layout), []), strict=True))

    def change_at(name: str, start: int, tensor: LatticeTensor | None) -> Change:
        field = expect_list(items[name][start : start + ITEMS], ITEMS, "a change")
        return read_change(field, tensor, layout[name], methods, checkpoint)

    def only_change(name: str) -> Change:
        with reading(f"tensor {name!r}"):
            return change_at(name, 0, held[name])

    def advance(name: str) -> LatticeTensor:
        tensor_spec, tensor = layout[name], held.get(name)
        with reading(f"tensor {name!r}"):
            if tensor and tensor.tensor_spec != tensor_spec:
                tensor = tensor if may_patch(tensor.tensor_spec, tensor_spec) else None
            for start in range(0, len(items[name]), ITEMS):
                applied.setdefault(name, []).append(change := change_at(name, start, tensor))
                tensor = change.apply(tensor, tensor_spec)
            if tensor is None or tensor.tensor_spec != tensor_spec:
                raise PayloadError("it is neither held nor sent")
        return tensor

    own, names = [name for name, item in items.items() if isinstance(item, list)], list(layout)
    kept = (name for name in own if name in held and held[name].tensor_spec == layout[name])
    single = (name for name in kept if len(items[name]) == ITEMS)
    version = device.apply({name: held[name] for name in single}, only_change) if device else {}
    version |= parallel.each_tensor(advance, {n: layout[n].size for n in own if n not in version})
    for i, name in enumerate(names):
        if name not in version:
            first = names[expect_int(items[name], 0, i - 1, f"the tie of {name!r}")]
            if layout[first] != layout[name]:
                raise PayloadError(f"{name!r} is tied to a tensor of another dtype or shape")
            version[name] = version[first]
    return {name: version[name] for name in names}
