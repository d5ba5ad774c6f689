"""What a client remembers between messages, and how that is written."""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import msgspec
import numpy as np

from fedcomp import _log as log
from fedcomp._arrays.batches import fetch
from fedcomp._arrays.tensors import Tensor
from fedcomp._compressors.context import Slot
from fedcomp._lattice.lattices import read_lattice
from fedcomp._lattice.tensor import LatticeTensor, Version, digest_of, layout_of
from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import PayloadError, expect, reading
from fedcomp._wire.layout import read_layout, write_layout

from . import state_container
from .state_container import Buffer

Residuals: TypeAlias = dict[Slot, Tensor]


class Section(enum.Enum):
    """The kinds of thing that are stored. Each has one entry for a channel."""

    MODELS = enum.auto()
    RESIDUALS = enum.auto()
    PENDING_REPLIES = enum.auto()
    PENDING_NONCES = enum.auto()
    SECAGG = enum.auto()


class Label(NamedTuple):
    """The digest of a model to store, and any key under which later runs may ask for it."""

    digest: bytes
    resume_key: bytes | None


class Storage(Protocol):
    """Where a client's bytes stay between messages. Any of them may be lost at any time."""

    def read(self, section: Section, name: str) -> Buffer | None: ...

    def write(
        self, section: Section, name: str, pieces: Sequence[Buffer], label: Label | None = None
    ) -> None: ...

    def find(self, resume_key: bytes, digests: Sequence[bytes]) -> Buffer | None:
        """Return the first of these models that any run with this key has left here."""

    def remove(self, section: Section, name: str) -> None: ...


@dataclass
class Memory:
    """For one channel: the version held, and the uplink's error feedback.

    Residuals are kept under the nonce of the upload that left them. Until the server says whether
    the last upload arrived, the ones from before it are kept too.
    """

    version: Version = field(default_factory=dict)
    residuals: dict[int | None, Residuals] = field(default_factory=dict)

    @functools.cached_property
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

    def load(self, section: Section, name: str) -> Memory:
        return self._load(lambda: self.storage.read(section, name))

    def find(self, resume_key: bytes | None, digests: Sequence[bytes]) -> Version:
        """Return one of these versions from an earlier run, or an empty one."""
        found = self._load(lambda: self.storage.find(resume_key, digests) if resume_key else None)
        return found.version if found.digest in digests else {}

    def save(self, section: Section, name: str, memory: Memory) -> None:
        self.storage.write(section, name, _write(memory, self.run_id))

    def save_model(self, name: str, version: Version, resume_key: bytes | None) -> None:
        """Its bytes have nothing of this run or node, so that others can share them."""
        label = Label(digest_of(version), resume_key)
        self.storage.write(Section.MODELS, name, _write(Memory(version), 0), label)

    def _load(self, read: Callable[[], Buffer | None]) -> Memory:
        """Damaged state is dropped; the server sends again."""
        try:
            with reading("the saved state is unusable, so the model will be downloaded whole"):
                data = read()
                return Memory() if data is None else _read(data, self.run_id)
        except PayloadError as error:
            log.warn(str(error))
            return Memory()


class _StoredTensor(msgspec.Struct, array_like=True):
    """Its ``count`` integers of ``width`` bytes follow the envelope."""

    lattice: Any
    bounds: bytes | None
    width: int
    count: int


class _State(msgspec.Struct, array_like=True):
    """A tensor may be a tie. ``residuals`` has, by nonce, each one's tensor, role and array."""

    run_id: int
    digest: bytes | None
    layout: list[Any] | None
    tensors: list[_StoredTensor | int]
    residuals: list[tuple[int | None, list[tuple[str, str, Any]]]]


def _write(memory: Memory, run_id: int) -> list[Buffer]:
    firsts, layout = dict[int, int](), write_layout(layout_of(memory.version), {})
    state, arrays = _State(run_id, memory.digest, layout, [], []), []
    for position, held in enumerate(memory.version.values()):
        if (first := firsts.setdefault(id(held), position)) != position:
            state.tensors.append(first)
            continue
        arrays.append(x := held.integers)
        state.tensors.append(_StoredTensor(held.lattice.field, held.bounds, x.itemsize, len(x)))
    for nonce, residuals in memory.residuals.items():
        owed = fetch({str(i): x for i, x in enumerate(residuals.values())}).values()
        if items := [(*slot, x) for slot, x in zip(residuals, owed, strict=True) if x.any()]:
            state.residuals.append((nonce, items))
    return list(state_container.pieces(seal(Kind.STATE, state), arrays))


def _read(data: Buffer, run_id: int) -> Memory:
    container = state_container.Reader(data)
    state = unseal(container.envelope, Kind.STATE, _State)
    layout = read_layout(state.layout, {})
    held: list[LatticeTensor] = []
    for tensor_spec, item in zip(layout.values(), state.tensors, strict=True):
        if isinstance(item, int):
            held.append(held[item])
        else:
            integers = container.next_array(item.width, item.count)
            lattice = read_lattice(item.lattice, tensor_spec)
            held.append(LatticeTensor(tensor_spec, lattice, integers, item.bounds))
    residuals = {
        nonce: {Slot(name, role): expect(x, np.ndarray, "a residual") for name, role, x in items}
        for nonce, items in state.residuals
        # Runs in one series inherit state, but one run's rounding errors are not another's.
        if state.run_id == run_id
    }
    memory = Memory(dict(zip(layout, held, strict=True)), residuals)
    if memory.digest != state.digest:
        raise PayloadError("a tensor's integers are damaged")
    return memory
