"""The Grid that Flower's SecAgg+ workflow talks to when its vectors are compressed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType
from flwr.common import ndarray_to_bytes
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.serverapp import Grid

from fedcomp._arrays.tensors import TensorSpec, npy_bytes
from fedcomp._flower import records
from fedcomp._flower.secagg import PLAN_KEY, WEIGHT_KEY, weight_in
from fedcomp._sync.broadcast import Broadcast
from fedcomp._sync.exchange import Exchange
from fedcomp._sync.secagg.plan import Plan, read_masked, write_plan
from fedcomp._wire.envelope import packed_length
from fedcomp_server.grid import CompressedGrid
from fedcomp_server.run import Run


@dataclass
class Round:
    """What the workflow's strategy and its Grid both need to know."""

    plan: Plan
    received: Mapping[int, int | None]
    broadcast: Broadcast | None = None


class SecureGrid(CompressedGrid):
    """Sends the model as any CompressedGrid does, and widens masked replies for the workflow."""

    round: Round

    def __init__(self, grid: Grid, run: Run) -> None:
        self._attach(grid, run)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        config = messages[0].content.config_records.get(RECORD_KEY_CONFIGS) if messages else None
        if config is None:
            return super().send_and_receive(messages, timeout=timeout)
        if config[Key.STAGE] == Stage.SETUP:
            self._run.session.start_round()
        if config[Key.STAGE] != Stage.COLLECT_MASKED_VECTORS:
            self._count("down", messages)
            return self._count("up", self._grid.send_and_receive(messages, timeout=timeout))
        is_on = self._run.session.config.preset != "off"
        for message in messages if is_on else ():
            plan = write_plan(self.round.plan, self.round.received[message.metadata.dst_node_id])
            message.content[PLAN_KEY] = ConfigRecord({PLAN_KEY: plan})
        self._count("down", messages)
        replies = self._exchange(messages, timeout)
        self._count("up", replies.values())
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

    def _count(self, direction: str, messages: Iterable[Message]) -> list[Message]:
        """Keys, shares and masked vectors all travel in configs."""
        messages = list(messages)
        for message in filter(Message.has_content, messages):
            meta, configs = message.metadata, message.content.config_records
            node = meta.dst_node_id if direction == "down" else meta.src_node_id
            stock, plan = (
                packed_length(dict(configs[key])) if key in configs else 0
                for key in (RECORD_KEY_CONFIGS, PLAN_KEY)
            )
            amounts = {f"bytes_{direction}": stock + plan, f"plain_{direction}": stock}
            self._run.ledger.add(self._run.ledger.round_index, node, **amounts)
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
