"""Flower's messages as the session's instructions and replies, and its outcomes as messages."""

import math
from collections.abc import Mapping, Sequence

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedcomp._flower import records
from fedcomp._flower.lazy import LazyArray
from fedcomp._sync.messages import ErrorReply, Instruction, LazyTensor, Record, Reply, Task

from . import privacy
from .averaging import weight_of

# What an app or another mod may answer when it is handed a packed model.
_APP_ERRORS = (
    ErrorCode.UNKNOWN,
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION,
    ErrorCode.MOD_FAILED_PRECONDITION,
)


def to_instructions(messages: Sequence[Message]) -> list[Instruction]:
    """A record that several messages share is read once."""
    seen: dict[tuple[int, bool], Record] = {}

    def describe_once(record: ArrayRecord, task: Task) -> Record:
        if (key := (id(record), task is not Task.OTHER)) not in seen:
            seen[key] = describe(record, with_arrays=key[1])
        return seen[key]

    return [
        Instruction(
            message.metadata.dst_node_id,
            task,
            {key: describe_once(r, task) for key, r in message.content.array_records.items()},
            privacy.clients_clip(message.content),
            privacy.clipping_norm(message.content),
            source=message,
        )
        for message, task in zip(messages, map(records.task_of, messages), strict=True)
    ]


def to_reply(message: Message, weight_key: str | None = None) -> Reply | ErrorReply:
    if message.has_error():
        reason, code = message.error.reason or "", message.error.code
        return to_error(
            reason, code in _APP_ERRORS, code == ErrorCode.MOD_FAILED_PRECONDITION, message
        )
    payloads = records.payloads(message.content)
    others = {
        key: describe(record)
        for key, record in message.content.array_records.items()
        if key not in payloads and key != records.MISS_KEY
    }
    weight = weight_of(message.content, weight_key)
    return Reply(payloads, others, records.miss_in(message.content), message, weight)


def to_error(reason: str, from_app: bool, from_mod: bool, source: object) -> ErrorReply:
    """Flower's ``Array.numpy`` quotes the type of an array that it cannot read."""
    return ErrorReply(reason, from_app, from_mod, records.STYPE in reason, source)


def describe(record: ArrayRecord, *, with_arrays: bool = True) -> Record:
    shapes = {name: records.shape_of(array) for name, array in record.items()}
    float32_bytes = sum(
        len(record[name].data) if shape is None else 4 * math.prod(shape)
        for name, shape in shapes.items()
    )
    arrays = records.to_arrays(record) if with_arrays else None
    return Record(arrays, shapes, records.serialised_bytes(record), float32_bytes)


def unpacked(content: RecordDict, found: Mapping[str, Mapping[str, LazyTensor]]) -> RecordDict:
    return records.replaced(content, {key: lazy_record(tensors) for key, tensors in found.items()})


def lazy_record(tensors: Mapping[str, LazyTensor]) -> ArrayRecord:
    record = ArrayRecord()
    for name, tensor in tensors.items():
        record[name] = LazyArray(*tensor)
    return record
