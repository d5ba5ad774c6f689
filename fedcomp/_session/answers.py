"""Reads a reply's packed records, each against the sent model that it builds on."""

from collections.abc import Mapping
from typing import NamedTuple

from fedcomp._uplink.fields import UploadBody
from fedcomp._uplink.reader import Upload
from fedcomp._uplink.reply import LazyTensor, checked_values
from fedcomp._wire.envelope import Kind, unseal
from fedcomp._wire.fields import PayloadError

from .broadcast import Broadcast
from .messages import Reply, counterpart


class Answers(NamedTuple):
    """The reply's key for each update, by the key that was sent, and every record's body."""

    updates: dict[str, str]
    bodies: dict[str, UploadBody]


def named_updates(reply: Reply, sent: Mapping[str, Broadcast]) -> dict[str, str]:
    """Return the reply's key for each sent record that it answers by name, or as its only one."""
    if reply.payloads and not sent:
        raise PayloadError("it holds an update that was not asked for")
    replied = [*reply.payloads, *reply.records]
    named = {counterpart(key, sent, replied): key for key in reply.payloads}
    return {key: named[key] for key in sorted(sent) if sent[key].terms and key in named}


def open_answers(reply: Reply, sent: Mapping[str, Broadcast]) -> Answers:
    """Pair by name, and then by digest.

    The client pairs in the same sorted order, so the two agree even where two models are equal.
    """
    updates = named_updates(reply, sent)
    bodies = {key: unseal(data, Kind.UPLOAD, UploadBody) for key, data in reply.payloads.items()}
    for key in sorted(bodies.keys() - updates.values()):
        alike = (k for k in sorted(sent) if sent[k].publication.digest == bodies[key].base)
        if free := [k for k in alike if sent[k].terms and k not in updates]:
            updates[free[0]] = key
    return Answers(updates, bodies)


def read_other_record(body: UploadBody, sent: Mapping[str, Broadcast]) -> dict[str, LazyTensor]:
    """Read an echo of a sent model, or a record that has no counterpart."""
    if body.base is None:
        return checked_values(Upload(body, {}, {}, None))
    for broadcast in sent.values():
        if broadcast.publication.digest == body.base:
            return checked_values(broadcast.open_update(body, None))
    raise PayloadError("it builds on another model than those that were sent")
