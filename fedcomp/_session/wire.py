"""The messages between the two sessions, but for uploads. ``docs/format.md`` specifies them."""

from typing import Annotated, TypeAlias

import msgspec

from fedcomp._downlink.message import ModelDelta
from fedcomp._uplink.terms import Terms

from .proposals import Stage

# A client keeps this many models under one record's name.
MOST_SLOTS = 8
_Slot: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=MOST_SLOTS)]


class Request(msgspec.Struct, array_like=True, frozen=True):
    """How to reply.

    Attributes
    ----------
    nonce
        A number that is new to this exchange.
    terms
        None if no update is wanted.
    cap
        The most bytes that the reply's arrays may take.
    received
        The nonce of the last upload that the server took from this client.
    stage
        For an uplink whose clients share a norm.
    seed
        What the client's rounding follows from, in a run that must be repeatable.
    rounded_values
        If records without a counterpart may be fine: to how many bits, and the patterns that
        stay exact.
    """

    nonce: int
    terms: Terms | None = None
    cap: Annotated[int, msgspec.Meta(gt=0)] | None = None
    received: int | None = None
    stage: Stage | None = None
    seed: int | None = None
    rounded_values: tuple[Annotated[int, msgspec.Meta(ge=2, le=20)], tuple[str, ...]] | None = None


class Download(msgspec.Struct, array_like=True):
    """One record for one client, which keeps the model in that ``slot``.

    With a ``resume_key``, it also keeps it where a later run that knows that secret can find it.
    """

    slot: _Slot
    model: ModelDelta
    request: Request
    resume_key: bytes | None = None


class Question(msgspec.Struct, array_like=True):
    """Sent in place of a first download. The client answers as to one that it cannot apply.

    It may find one of these ``versions`` on its disk, from an earlier run with this ``resume_key``.
    """

    slot: _Slot = 0
    resume_key: bytes | None = None
    versions: list[bytes] = []


class Miss(msgspec.Struct, array_like=True):
    """A client's word that it could not apply a download.

    It gives the digest that it holds for each record, and the hashes of its checkpoint's tensors.
    Those are None if it has every model from an earlier run, and so has not looked.
    With a ``refusal``, sending again would not help.
    """

    held: list[tuple[str, bytes | None]]
    checkpoint: list[bytes] | None
    reason: str
    refusal: str | None = None
