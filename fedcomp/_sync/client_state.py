"""What a client remembers between messages, and how that is written."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from fedcomp._arrays.batches import fetch
from fedcomp._arrays.tensors import Tensor, TensorSpec
from fedcomp._compressors.context import Slot
from fedcomp._wire.envelope import Kind, open_envelope, seal
from fedcomp._wire.fields import PayloadError, expect, reading
from fedcomp._wire.versions import FIRST_VERSION, VERSION
from fedcomp_kernels import parallel

from . import log, state_container
from .lattice import LatticeTensor, Version, digest_of, layout_of, read_lattice
from .layout import read_layout, write_layout
from .state_container import Buffer

Residuals: TypeAlias = dict[Slot, Tensor]

# From this many bytes of integers, copying them into an envelope would be slow.
_LARGE = 2**23


class Shelf(enum.Enum):
    """The kinds of thing that are stored. Each has one entry for a channel."""

    MODELS = enum.auto()
    PENDING_REPLIES = enum.auto()
    PENDING_NONCES = enum.auto()
    SECAGG = enum.auto()


class Storage(Protocol):
    """Where a client's bytes stay between messages. Any of them may be lost at any time."""

    def read(self, shelf: Shelf, name: str) -> Buffer | None: ...

    def write(self, shelf: Shelf, name: str, pieces: Sequence[Buffer]) -> None: ...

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


def _write(memory: Memory, run_id: int) -> list[Buffer]:
    distinct = {id(held): held for held in memory.version.values()}
    is_large = sum(held.integers.nbytes for held in distinct.values()) >= _LARGE
    firsts: dict[int, int] = {}
    fields: list[Any] = []
    for position, held in enumerate(memory.version.values()):
        integers = held.integers
        stored = [integers.itemsize, len(integers), held.digest] if is_large else [integers]
        first = firsts.setdefault(id(held), position)
        fields.append(first if first != position else [held.lattice.field, *stored])
    owed = []
    for nonce, residuals in memory.residuals.items():
        arrays = fetch({str(i): x for i, x in enumerate(residuals.values())}).values()
        if items := [[*slot, x] for slot, x in zip(residuals, arrays, strict=True) if x.any()]:
            owed.append([nonce, items])
    body = [run_id, write_layout(layout_of(memory.version), {}), fields, owed]
    if is_large:
        arrays_apart = [held.integers for held in distinct.values()]
        return list(state_container.pieces(seal(Kind.STATE, body, VERSION), arrays_apart))
    # Wherever the first format will do, a client that is rolled back can still read its state.
    is_plain = not owed and all(held.lattice.in_first_format for held in memory.version.values())
    return [seal(Kind.STATE, body, FIRST_VERSION if is_plain else VERSION)]


def _read(data: Buffer, run_id: int) -> Memory:
    container = state_container.Reader(data)
    envelope = open_envelope(container.envelope, Kind.STATE, 4)
    written_in, layout_field, fields, owed = envelope.body
    layout = read_layout(layout_field, {})
    stored = [
        (tensor_spec, item, item[1] if len(item) == 2 else container.next_array(*item[1:3]))
        for tensor_spec, item in zip(layout.values(), fields, strict=True)
        if not isinstance(item, int)
    ]
    own = iter(parallel.each(lambda found: _read_tensor(*found), stored, len(data)))
    held: list[LatticeTensor] = []
    for item in fields:
        held.append(held[item] if isinstance(item, int) else next(own))
    if envelope.version == FIRST_VERSION:
        owed = [[nonce, list(map(_migrated, items))] for nonce, items in owed]
    residuals = {
        nonce: {Slot(name, role): expect(x, np.ndarray, "a residual") for name, role, x in items}
        for nonce, items in owed
    }
    # Runs in one series inherit state, but one run's rounding errors are not another's.
    return Memory(dict(zip(layout, held, strict=True)), residuals if written_in == run_id else {})


def _read_tensor(tensor_spec: TensorSpec, item: list[Any], integers: object) -> LatticeTensor:
    lattice = read_lattice(item[0], tensor_spec)
    held = LatticeTensor(tensor_spec, lattice, expect(integers, np.ndarray, "the integers"))
    if item[3:] not in ([], [held.digest]):
        raise PayloadError("a tensor's integers are damaged")
    return held


def _migrated(residual: list[Any]) -> list[Any]:
    """The first format wrote a residual's tensor and role as one string."""
    name, _, role = residual[0].partition("\0")
    return [name, role, residual[1]]
