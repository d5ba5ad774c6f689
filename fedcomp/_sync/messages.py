"""What a driver gives the server's session, and the outcomes that it gets back.

``source`` is always the driver's own object, such as a Flower message. It is never looked into.
"""

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from fedcomp._arrays.tensors import Array, Shape, TensorSpec, npy_bytes

from .layout import Layout
from .opaque import is_opaque, own_name
from .uplink.mean import Summand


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
    clients_clip, clipping_norm
        Whether it tells the client to clip its update, and the length that then bounds it.
    handler
        The type of message, which chooses the client's function.
    """

    node: int
    task: Task
    records: Mapping[str, Record]
    clients_clip: bool = False
    clipping_norm: float | None = None
    handler: str = "train"
    source: Any = field(default=None, repr=False)


class Attempt(NamedTuple):
    """The packed records of a message. If it ``resumes``, the app's other records stay out."""

    payloads: Mapping[str, bytes]
    resumes: bool


@dataclass(frozen=True)
class Reply:
    """A client's answer: its packed records and its other ones, or else a miss.

    ``weight`` is what it will count for in the strategy's mean, if that is known.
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
    from_mod
        A mod may have refused, such as ours under the node's own cap.
    read_payload
        It failed because something other than the mod tried to read a payload as an array.
    """

    reason: str
    from_app: bool
    from_mod: bool = False
    read_payload: bool = False
    source: Any = field(default=None, repr=False)


class LazyTensor(NamedTuple):
    """A tensor that has been checked, and is decoded afresh whenever it is read.

    With a ``summand``, it is in a running mean too.
    """

    tensor_spec: TensorSpec
    decode: Callable[[], Array]
    summand: Summand | None = None


@dataclass(frozen=True)
class Done:
    """The app's reply, which is ``source`` with these records unpacked."""

    records: Mapping[str, Mapping[str, LazyTensor]]
    shapes: frozenset[tuple[str, Shape | None]]
    source: Any = field(repr=False)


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
