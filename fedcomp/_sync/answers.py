"""Tells on the server which sent model each payload of a reply builds on."""

from collections.abc import Mapping

from fedcomp._wire.fields import PayloadError

from .broadcast import Broadcast
from .messages import Reply, counterpart
from .uplink.reader import base_of


def sort_payloads(
    reply: Reply, sent: Mapping[str, Broadcast], format_version: int
) -> tuple[dict[str, str], dict[str, Broadcast | None]]:
    """Return the reply's key for each update, by the key sent, and the base of any other payload.

    Names come first, and then digests. The client pairs in the same sorted order, so the two agree
    even where two models are equal.
    """
    if reply.payloads and not sent:
        raise PayloadError("it holds an update that was not asked for")
    replied, wanted = [*reply.payloads, *reply.records], sorted(k for k in sent if sent[k].terms)
    named = {counterpart(key, sent, replied): key for key in reply.payloads}
    answers = {key: named[key] for key in wanted if key in named}
    others: dict[str, Broadcast | None] = {}
    for key in sorted(reply.payloads.keys() - answers.values()):
        base = base_of(reply.payloads[key])
        alike = [k for k in sent if sent[k].publication.view(format_version).digest == base]
        if base and not alike:
            raise PayloadError("it builds on another model than those that were sent")
        if free := [k for k in wanted if k in alike and k not in answers]:
            answers[free[0]] = key
        else:
            others[key] = sent[alike[0]] if alike else None
    return answers, others
