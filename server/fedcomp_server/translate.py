"""Flower's messages as the session's instructions and replies, and its outcomes as messages."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedcomp._flower import records
from fedcomp._flower.lazy import LazyArray
from fedcomp._session.messages import ErrorReply, Instruction, Record, Reply, Task
from fedcomp._uplink.reply import LazyTensor
from fedcomp._wire.labels import is_opaque, own_name

from . import privacy
from .averaging import weight_of

# What an app or another mod may answer when it is handed a packed model.
_APP_ERRORS = (
    ErrorCode.UNKNOWN,
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    ErrorCode.MOD_FAILED_PRECONDITION,
)
_INVITATION = Record({"": np.zeros(0, np.uint8)}, {}, 0, 0)


def to_instructions(messages: Sequence[Message], compress_queries: bool) -> list[Instruction]:
    """A record that several messages share is read once."""
    seen: dict[tuple[int, bool], Record] = {}

    def describe_once(record: ArrayRecord, task: Task) -> Record:
        if (key := (id(record), task is not Task.OTHER)) not in seen:
            seen[key] = describe(record, with_arrays=key[1])
        return seen[key]

    def instruction(message: Message) -> Instruction:
        content, task = message.content, records.task_of(message)
        meta = message.metadata
        task = Task.OTHER if task is Task.QUERY and not compress_queries else task
        found = {key: describe_once(r, task) for key, r in content.array_records.items()}
        if task is Task.QUERY and not any(record.arrays for record in found.values()):
            found[records.INVITATION_KEY] = _INVITATION
        norm = privacy.clipping_norm(content)
        return Instruction(meta.dst_node_id, task, found, norm, meta.message_type, message)

    return list(map(instruction, messages))


def to_reply(message: Message, weight_key: str) -> Reply | ErrorReply:
    if message.has_error():
        return to_error(message.error.reason or "", message.error.code in _APP_ERRORS, message)
    payloads = records.payloads(message.content)
    others = {
        key: describe(record)
        for key, record in message.content.array_records.items()
        if key not in payloads and key != records.MISS_KEY
    }
    weight = weight_of(message.content, weight_key)
    return Reply(payloads, others, records.miss_in(message.content), message, weight)


def to_error(reason: str, from_app: bool, source: object) -> ErrorReply:
    """Flower's ``Array.numpy`` quotes the type of an array that it cannot read."""
    return ErrorReply(reason, from_app, records.STYPE in reason, source)


def describe(record: ArrayRecord, *, with_arrays: bool = True) -> Record:
    arrays = records.to_arrays(record, opaque=True) if with_arrays else None
    shapes = {name: records.shape_of(array) for name, array in record.items()}
    shapes |= {own_name(name): None for name in arrays or () if is_opaque(name)}
    float32_bytes = sum(
        len(record[name].data) if shape is None else 4 * math.prod(shape)
        for name, shape in shapes.items()
    )
    return Record(arrays, shapes, records.serialised_bytes(record), float32_bytes)


def unpacked(content: RecordDict, found: Mapping[str, Mapping[str, LazyTensor]]) -> RecordDict:
    lazy = {key: {name: LazyArray(*x) for name, x in found[key].items()} for key in found}
    return records.replaced(content, {key: records.lazy_record(lazy[key]) for key in lazy})
