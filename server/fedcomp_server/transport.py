"""Carries exchanges over a Flower Grid."""

import copy
import time
import weakref
from collections.abc import Iterator, Sequence

from flwr.app import ArrayRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedcomp._flower import records
from fedcomp._session.exchange import Exchange
from fedcomp._session.messages import Attempt, Done, ErrorReply, Failed, Reply

from . import translate
from .run import Run


class GridTransport:
    def __init__(self, grid: Grid, run: Run) -> None:
        self._grid, self._run = grid, run
        # Flower's simulation polls at a pace of its own. Over a network, a second costs little.
        self._longest_pause = float(getattr(grid, "pull_interval", 1))
        # The id of each exchange's latest message, which is empty if that was not taken.
        self.ids: weakref.WeakKeyDictionary[Exchange, str] = weakref.WeakKeyDictionary()

    def send(self, attempts: Sequence[tuple[Exchange, Attempt]]) -> list[bool]:
        distinct = {data for _, attempt in attempts for data in attempt.payloads.values()}
        packed = {data: records.pack(data) for data in distinct}  # Flower hashes a record once.
        messages = [_message(exchange, attempt, packed) for exchange, attempt in attempts]
        ids = list(self._grid.push_messages(messages))
        if len(ids) != len(messages):
            taken = set(ids)
            ids = [
                m.metadata.message_id if m.metadata.message_id in taken else "" for m in messages
            ]
        self.ids.update(zip((exchange for exchange, _ in attempts), ids, strict=True))
        return list(map(bool, ids))

    def receive(
        self, exchanges: Sequence[Exchange]
    ) -> Iterator[tuple[Exchange, Reply | ErrorReply]]:
        asked = {self.ids[exchange]: exchange for exchange in exchanges}
        for message in self._grid.pull_messages(list(asked)) if asked else ():
            if exchange := asked.pop(message.metadata.reply_to_message_id, None):
                yield (
                    exchange,
                    translate.to_reply(message, self._run.session.config.traits.weight_key),
                )

    def wait(self, seconds: float) -> None:
        time.sleep(min(seconds, self._longest_pause))

    def deliver(self, exchange: Exchange, outcome: Done | Failed) -> Message:
        """After a resend, the reply must be made to answer the message that the app sent."""
        original, is_first = exchange.instruction.source, exchange.attempts == 1
        if isinstance(outcome, Failed):
            if not outcome.error:
                return records.refusal(original, outcome.reason)
            reply: Message = outcome.error.source
            return reply if is_first else Message(reply.error, reply_to=original)
        reply = outcome.source
        # In place, so that each payload is freed once it is parsed.
        reply.content = translate.unpacked(reply.content, self._run.tensors_of(outcome))
        return reply if is_first else Message(reply.content, reply_to=original)

    def not_taken(self, exchange: Exchange) -> Message:
        """Return the error that Flower gives for a message that the SuperLink has refused."""
        error = Error(ErrorCode.MESSAGE_UNAVAILABLE, "the SuperLink did not take the message")
        return Message(error, reply_to=exchange.instruction.source)

    def pull_strays(self, ids: Sequence[str]) -> list[Message]:
        """Return replies that no exchange waits for, with an error for any that is packed."""
        return list(map(_stray, self._grid.pull_messages(ids))) if ids else []


def _message(exchange: Exchange, attempt: Attempt, packed: dict[bytes, ArrayRecord]) -> Message:
    original: Message = exchange.instruction.source
    ours = {key: packed[data] for key, data in attempt.payloads.items()}
    content = (
        RecordDict(dict(ours)) if attempt.resumes else records.replaced(original.content, ours)
    )
    if exchange.attempts == 1:
        # The copy shares its metadata, so the caller sees the id that Flower assigns.
        message = copy.copy(original)
        message.content = content
        return message
    meta = original.metadata
    return Message(
        content, meta.dst_node_id, meta.message_type, ttl=meta.ttl, group_id=meta.group_id
    )


def _stray(reply: Message) -> Message:
    if reply.has_error() or not (records.payloads(reply.content) or records.miss_in(reply.content)):
        return reply
    reason = "fedcomp: the reply came after its timeout, and the model it builds on is gone"
    return Message(error=Error(ErrorCode.MESSAGE_UNAVAILABLE, reason), metadata=reply.metadata)  # type: ignore[call-overload,no-any-return]
