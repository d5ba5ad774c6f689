"""What a driver gives the server's session, and the outcomes that it gets back.

``source`` is always the driver's own object, such as a Flower message. It is never looked into.
"""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from fedcomp._arrays.tensors import Array, Shape, TensorSpec, npy_bytes
from fedcomp._uplink.reply import LazyTensor
from fedcomp._wire.labels import is_opaque, own_name, own_spec
from fedcomp._wire.layout import Layout


class Task(enum.Enum):
    """What a message asks of a client. The arrays of any ``OTHER`` are left as they are."""

    TRAIN = enum.auto()
    EVALUATE = enum.auto()
    QUERY = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True, eq=False)
class Record:
    """A set of named arrays, as it would travel without fedcomp.

    Attributes
    ----------
    arrays
        None if they are not to be compressed.
    shapes
        None for opaque bytes.
    nbytes, float32_bytes
        The serialised size, and the size with every array as float32.
    """

    arrays: Mapping[str, Array] | None
    shapes: Mapping[str, Shape | None]
    nbytes: int
    float32_bytes: int

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> "Record":
        return replace(
            cls.of_layout({n: TensorSpec.of(x) for n, x in arrays.items()}), arrays=arrays
        )

    @classmethod
    def of_layout(cls, layout: Layout) -> "Record":
        layout = {name: own_spec(name, tensor_spec) for name, tensor_spec in layout.items()}
        shapes = {own_name(n): None if is_opaque(n) else t.shape for n, t in layout.items()}
        sizes = [
            (t.size, t.size) if is_opaque(n) else (npy_bytes(t), 4 * t.size)
            for n, t in layout.items()
        ]
        return cls(None, shapes, sum(size for size, _ in sizes), sum(size for _, size in sizes))


@dataclass(frozen=True)
class Instruction:
    """One of the app's messages. Messages that share a model should share its Record.

    Attributes
    ----------
    clipping_norm
        The value in its config under a key by which Flower tells clients to clip their updates.
    handler
        The type of message, which chooses the client's function.
    """

    node: int
    task: Task
    records: Mapping[str, Record]
    clipping_norm: float | None = None
    handler: str = "train"
    source: Any = field(default=None, repr=False)

    @property
    def action(self) -> str:
        """The name after the type, as in ``train.critic``."""
        return self.handler.partition(".")[2]


class Attempt(NamedTuple):
    """The packed records of a message. If it ``resumes``, the app's other records stay out."""

    payloads: Mapping[str, bytes]
    resumes: bool


@dataclass(frozen=True)
class Reply:
    """A client's answer: its packed records and its other ones, or else a miss.

    ``weight`` is what it will count for in the strategy's mean, if it says.
    """

    payloads: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    records: Mapping[str, Record] = field(default_factory=dict)
    miss: bytes | None = None
    source: Any = field(default=None, repr=False)
    weight: float | None = None


@dataclass(frozen=True)
class ErrorReply:
    """An error in place of a client's answer.

    Attributes
    ----------
    from_app
        The client's code failed, rather than the way to it.
    read_payload
        It failed because something other than the mod tried to read a payload as an array.
    """

    reason: str
    from_app: bool
    read_payload: bool = False
    source: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Done:
    """The app's reply, which is ``source`` with these records unpacked.

    ``updates`` has the keys of those that answer a model, each with the publication that it
    answers. If it ``is_unchanged``, there is one, and they all came back as they were sent.
    """

    records: Mapping[str, Mapping[str, LazyTensor]]
    shapes: frozenset[tuple[str, Shape | None]]
    source: Any = field(repr=False)
    updates: Mapping[str, object] = field(default_factory=dict)
    is_unchanged: bool = False


@dataclass(frozen=True)
class Failed:
    """There is no reply. ``error`` is the client's own, unless the server refused it."""

    reason: str
    error: ErrorReply | None = None


class Pending(enum.Enum):
    """The outcomes of a step after which an exchange goes on."""

    RESEND = enum.auto()
    WAITING = enum.auto()  # For the rest of its batch to propose a norm.


Outcome: TypeAlias = Done | Failed | Pending


def counterpart(key: str, sent: Collection[str], replied: Collection[str]) -> str | None:
    """Return the key of the sent record that a reply's record answers, if there is one."""
    if key in sent:
        return key
    return next(iter(sent)) if len(sent) == len(replied) == 1 else None
