"""What a client remembers between messages, and how that is written."""

import enum
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from fedcomp._arrays.batches import fetch
from fedcomp._arrays.tensors import Tensor, TensorSpec
from fedcomp._compressors.context import Slot
from fedcomp._wire.envelope import Kind, open_envelope, seal
from fedcomp._wire.fields import PayloadError, expect, reading
from fedcomp._wire.versions import FIRST_VERSION, VERSION

from . import log
from .lattice import LatticeTensor, Version, digest_of, layout_of, read_lattice
from .layout import read_layout, write_layout

Residuals: TypeAlias = dict[Slot, Tensor]


class Shelf(enum.Enum):
    """The kinds of thing that are stored. Each has one entry for a channel."""

    MODELS = enum.auto()
    PENDING_REPLIES = enum.auto()
    PENDING_NONCES = enum.auto()
    SECAGG = enum.auto()


class Storage(Protocol):
    """Where a client's bytes stay between messages. Any of them may be lost at any time."""

    def read(self, shelf: Shelf, name: str) -> bytes | None: ...

    def write(self, shelf: Shelf, name: str, data: bytes) -> None: ...

    def remove(self, shelf: Shelf, name: str) -> None: ...


@dataclass
class Memory:
    """For one channel: the version held, and the uplink's error feedback.

    Residuals are kept under the nonce of the upload that left them. Until the server says whether
    the last upload arrived, the ones from before it are kept too.
    """

    version: Version = field(default_factory=dict)
    residuals: dict[int | None, Residuals] = field(default_factory=dict)

    @property
    def digest(self) -> bytes | None:
        return digest_of(self.version) if self.version else None

    def branch(self, received: int | None, nonce: int) -> "Memory":
        """Start from the residuals of the last upload that arrived, whatever was saved since."""
        owed = self.residuals.get(received, {})
        return Memory(self.version, {received: owed, nonce: dict(owed)})


@dataclass(frozen=True)
class ClientState:
    """A storage, read and written as memories."""

    storage: Storage
    run_id: int

    def load(self, shelf: Shelf, name: str) -> Memory:
        """Damaged state is dropped; the server sends again."""
        try:
            with reading("the saved state is unusable, so the model will be downloaded whole"):
                data = self.storage.read(shelf, name)
                return Memory() if data is None else _read(data, self.run_id)
        except PayloadError as error:
            log.warn(str(error))
            return Memory()

    def save(self, shelf: Shelf, name: str, memory: Memory) -> None:
        self.storage.write(shelf, name, _write(memory, self.run_id))


def _write(memory: Memory, run_id: int) -> bytes:
    firsts: dict[int, int] = {}
    fields: list[Any] = []
    for position, held in enumerate(memory.version.values()):
        first = firsts.setdefault(id(held), position)
        fields.append(first if first != position else [held.lattice.field, held.integers])
    owed = []
    for nonce, residuals in memory.residuals.items():
        arrays = fetch({str(i): x for i, x in enumerate(residuals.values())}).values()
        if items := [[*slot, x] for slot, x in zip(residuals, arrays, strict=True) if x.any()]:
            owed.append([nonce, items])
    body = [run_id, write_layout(layout_of(memory.version), {}), fields, owed]
    # Wherever the first format will do, a client that is rolled back can still read its state.
    is_plain = not owed and all(held.lattice.in_first_format for held in memory.version.values())
    return seal(Kind.STATE, body, FIRST_VERSION if is_plain else VERSION)


def _read(data: bytes, run_id: int) -> Memory:
    envelope = open_envelope(data, Kind.STATE, 4)
    written_in, layout_field, fields, owed = envelope.body
    layout = read_layout(layout_field, {})
    held: list[LatticeTensor] = []
    for tensor_spec, item in zip(layout.values(), fields, strict=True):
        held.append(held[item] if isinstance(item, int) else _read_tensor(item, tensor_spec))
    if envelope.version == FIRST_VERSION:
        owed = [[nonce, list(map(_migrated, items))] for nonce, items in owed]
    residuals = {
        nonce: {Slot(name, role): expect(x, np.ndarray, "a residual") for name, role, x in items}
        for nonce, items in owed
    }
    # Runs in one series inherit state, but one run's rounding errors are not another's.
    return Memory(dict(zip(layout, held, strict=True)), residuals if written_in == run_id else {})


def _read_tensor(item: list[Any], tensor_spec: TensorSpec) -> LatticeTensor:
    integers = expect(item[1], np.ndarray, "the integers")
    return LatticeTensor(tensor_spec, read_lattice(item[0], tensor_spec), integers)


def _migrated(residual: list[Any]) -> list[Any]:
    """The first format wrote a residual's tensor and role as one string."""
    name, _, role = residual[0].partition("\0")
    return [name, role, residual[1]]
