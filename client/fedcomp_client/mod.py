"""The client mod."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from flwr.app import Context, Message

from fedcomp._downlink.checkpoints import Checkpoint
from fedcomp._flower import records
from fedcomp._flower.supervision import supervisor
from fedcomp._session.client import ClientSession, Missed, Refusal, Resumed
from fedcomp._session.messages import Task
from fedcomp._spec import options

from . import devices
from .storage import state_of

CAP_KEY = "fedcomp-max-upload-bytes"

_Next: TypeAlias = Callable[[Message, Context], Message]


def compression_mod(message: Message, context: Context, call_next: _Next) -> Message:
    """Unpack the server's model for the app, and compress the app's reply.

    List it first: ``ClientApp(mods=[compression_mod, ...])``. It takes its settings from the
    server, and does nothing to a message that is not compressed. The node config can cap the
    bytes of each training reply's arrays with ``fedcomp-max-upload-bytes``.
    """
    return _handle(message, context, call_next, Checkpoint())


def compression_mod_with(
    *, checkpoint: Callable[[Context], Mapping[str, Any]]
) -> Callable[[Message, Context, _Next], Message]:
    """Return :func:`compression_mod` for a client that already has the starting model.

    Parameters
    ----------
    checkpoint
        Returns arrays or tensors by name, such as a ``state_dict``. It is called only when a
        whole model would otherwise be downloaded. Tensors are matched by their values, so names
        may differ, and any that the server did not start from are ignored.
    """
    if not callable(checkpoint):
        raise TypeError("checkpoint must be a function from the Context to named arrays")

    def mod(message: Message, context: Context, call_next: _Next) -> Message:
        load = functools.partial(checkpoint, context)
        return _handle(message, context, call_next, Checkpoint(load))

    supervisor().note_mod(mod)
    return mod


def _handle(
    message: Message, context: Context, call_next: _Next, checkpoint: Checkpoint
) -> Message:
    node = message.metadata.dst_node_id
    partition = context.node_config.get(records.PARTITION_KEY)
    with devices.for_one_message() as device:
        state = state_of(context)
        session = ClientSession(state, node, checkpoint, records.channel, partition, device)
        try:
            return _answer(session, message, context, call_next)
        except Refusal as refusal:
            return records.refusal(message, str(refusal))


def _answer(
    session: ClientSession, message: Message, context: Context, call_next: _Next
) -> Message:
    payloads = records.payloads(message.content) if message.has_content() else {}
    received = session.receive(payloads)
    if isinstance(received, Missed):
        return Message(records.miss_content(received.payload, message.content), reply_to=message)
    trains = records.task_of(message) is Task.TRAIN
    cap = _cap(context) if trains else None
    if isinstance(received, Resumed):
        held = {key: records.from_version(version) for key, version in received.reply.items()}
        reply = Message(records.answer(held), reply_to=message)
    else:
        if payloads:
            sent = {key: records.from_version(v) for key, v in received.models.items()}
            message.content = records.replaced(message.content, sent)
            message.content.pop(records.INVITATION_KEY, None)
        reply = call_next(message, context)
    if reply.has_error() or not (payloads or cap):
        return reply

    found = reply.content.array_records
    wanted = {
        key: records.to_arrays(found[key], live=True, opaque=True)
        for key in session.wanted(found, trains=trains)
    }
    models = {key: arrays for key, arrays in wanted.items() if arrays}
    others = {key: records.serialised_bytes(found[key]) for key in found if key not in models}
    packed = session.reply(models, others, cap)
    reply.content = records.replaced(reply.content, {k: records.pack(p) for k, p in packed.items()})
    return reply


def _cap(context: Context) -> int | None:
    try:
        return options.cap(CAP_KEY, context.node_config.get(CAP_KEY))
    except ValueError as error:
        raise Refusal(f"this client cannot use its settings: {error}") from error
