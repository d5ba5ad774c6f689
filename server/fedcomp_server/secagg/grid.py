"""The Grid that Flower's SecAgg+ workflow talks to when its vectors are compressed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from flwr.app import ConfigRecord, Error, Message, MessageType
from flwr.common import ndarray_to_bytes
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.serverapp import Grid

from fedcomp._arrays.tensors import TensorSpec, npy_bytes
from fedcomp._flower import records
from fedcomp._flower.secagg import PLAN_KEY, READS_KEY, WEIGHT_KEY, deflated, inflated, weight_in
from fedcomp._formatting import printable
from fedcomp._sync import log
from fedcomp._sync.broadcast import Broadcast
from fedcomp._sync.exchange import Exchange
from fedcomp._sync.secagg.plan import Plan, read_masked, write_plan
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.versions import FIRST_VERSION, VERSION
from fedcomp_server.grid import CompressedGrid
from fedcomp_server.run import Run


@dataclass
class Round:
    """What the workflow's strategy and its Grid both need to know.

    ``settle`` gives the final plan, once it is known whether every client can fold.
    """

    plan: Plan
    received: Mapping[int, int | None]
    settle: Callable[[bool], Plan]
    broadcast: Broadcast | None = None


class SecureGrid(CompressedGrid):
    """Sends the model as any CompressedGrid does, and widens masked replies for the workflow."""

    round: Round

    def __init__(self, grid: Grid, run: Run) -> None:
        self._attach(grid, run)
        self._newer: set[int] = set()  # This round's nodes that read more than the first format.

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        config = messages[0].content.config_records.get(RECORD_KEY_CONFIGS) if messages else None
        if config is None:
            return super().send_and_receive(messages, timeout=timeout)
        is_on = self._run.session.config.preset != "off"
        if config[Key.STAGE] == Stage.SETUP:
            self._run.session.start_round()
            self._newer.clear()
        self._count("plain_down", messages)
        for message in messages if is_on else ():
            self._pack(message)
        if config[Key.STAGE] != Stage.COLLECT_MASKED_VECTORS:
            self._count("bytes_down", messages)
            found = self._count("bytes_up", self._grid.send_and_receive(messages, timeout=timeout))
            asked = {message.metadata.dst_node_id: message for message in messages}
            unpacked = (self._unpacked(x, asked[x.metadata.src_node_id]) for x in found)
            return self._count("plain_up", unpacked)
        if is_on:
            self._attach_plan(messages)
        self._count("bytes_down", messages)
        replies = self._exchange(messages, timeout)
        self._count("plain_up", self._count("bytes_up", replies.values()))
        for exchange, reply in replies.items():
            if is_on and reply.has_content():
                replies[exchange] = self._widened(exchange, reply)
            if replies[exchange].has_content():
                values = sum(
                    record.float32_bytes for record in exchange.instruction.records.values()
                )
                self._run.ledger.add(
                    exchange.round_index, exchange.instruction.node, float32_up=values
                )
        return list(replies.values())

    def _start(self, messages: list[Message]) -> list[Exchange]:
        exchanges, key = super()._start(messages), records.LEGACY_KEYS[MessageType.TRAIN]
        for exchange in exchanges:
            if key in exchange.broadcasts:
                self.round.broadcast = exchange.broadcasts[key]
        return exchanges

    def _log_round(self) -> None:
        """A round has four batches or more, so its line is logged when the next round starts."""

    def _pack(self, message: Message) -> None:
        """Each round's setup asks which nodes are newer, so any may be rolled back."""
        config = message.content.config_records[RECORD_KEY_CONFIGS]
        if config[Key.STAGE] == Stage.SETUP:
            config[READS_KEY] = VERSION
        elif message.metadata.dst_node_id in self._newer:
            message.content[RECORD_KEY_CONFIGS] = deflated(config)

    def _unpacked(self, reply: Message, asked: Message) -> Message:
        configs = reply.content.config_records if reply.has_content() else {}
        if RECORD_KEY_CONFIGS not in configs:
            return reply
        node, reads = reply.metadata.src_node_id, configs[RECORD_KEY_CONFIGS].pop(READS_KEY, None)
        if isinstance(reads, int) and reads > FIRST_VERSION:
            self._newer.add(node)
            self._run.session.note_format(node, reads)
        try:
            configs[RECORD_KEY_CONFIGS] = inflated(configs[RECORD_KEY_CONFIGS])
        except ValueError as error:
            log.warn(reason := printable(f"the reply of node {node} was dropped: {error}"))
            return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=asked)
        return reply

    def _attach_plan(self, messages: list[Message]) -> None:
        nodes = [message.metadata.dst_node_id for message in messages]
        self.round.plan = self.round.settle(self._newer.issuperset(nodes))
        for node, message in zip(nodes, messages, strict=True):
            plan = write_plan(self.round.plan, self.round.received[node])
            message.content[PLAN_KEY] = ConfigRecord({PLAN_KEY: plan})

    def _count(self, amount: str, messages: Iterable[Message]) -> list[Message]:
        """Keys, shares and masked vectors all travel in configs."""
        messages = list(messages)
        for message in filter(Message.has_content, messages):
            meta, configs = message.metadata, message.content.config_records
            node = meta.dst_node_id if amount.endswith("down") else meta.src_node_id
            keys = configs.keys() & {RECORD_KEY_CONFIGS, PLAN_KEY}
            size = sum(packed_length(dict(configs[key])) for key in keys)
            self._run.ledger.add(self._run.ledger.round_index, node, **{amount: size})
        return messages

    def _widened(self, exchange: Exchange, reply: Message) -> Message:
        """A refused reply is a dropout to the workflow, which then removes that client's masks."""
        node, plan = exchange.instruction.node, self.round.plan
        config = reply.content.config_records.get(RECORD_KEY_CONFIGS, ConfigRecord())
        try:
            if not isinstance(data := config.get(Key.MASKED_PARAMETERS), bytes):
                raise ValueError("it needs fedcomp.secure_mod in place of secaggplus_mod")
            weight_in(reply.content.metric_records.get(WEIGHT_KEY))
            vectors = read_masked(data, plan)
        except ValueError as error:
            failed = exchange.refuse(f"the reply of node {node} was dropped: {error}")
            return self._transport.deliver(exchange, failed)
        config[Key.MASKED_PARAMETERS] = list(map(ndarray_to_bytes, vectors))
        # Stock SecAgg+ would have sent its weight and every value as int64, in place of this.
        stock = sum(
            npy_bytes(TensorSpec(np.dtype(np.int64), (n,))) for n in (1, *plan.sizes.values())
        )
        self._run.ledger.add(exchange.round_index, node, plain_up=stock - len(data))
        return reply
