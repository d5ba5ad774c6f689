"""The Grid that Flower's SecAgg+ workflow talks to when its vectors are compressed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, MessageType
from flwr.common import ndarray_to_bytes
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.serverapp import Grid

from fedcomp._flower import records
from fedcomp._flower.secagg import PLAN_KEY, WEIGHT_KEY, weight_in
from fedcomp._sync.downlink.publisher import Publication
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
    published: Publication | None = None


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
            self._count("bytes_down", messages)
            return self._count("bytes_up", self._grid.send_and_receive(messages, timeout=timeout))
        for message in messages:
            plan = write_plan(self.round.plan, self.round.received[message.metadata.dst_node_id])
            message.content[PLAN_KEY] = ConfigRecord({PLAN_KEY: plan})
        self._count("bytes_down", messages)
        replies = self._exchange(messages, timeout)
        self._count("bytes_up", replies.values())
        return [self._widened(e, r) if r.has_content() else r for e, r in replies.items()]

    def _start(self, messages: list[Message]) -> list[Exchange]:
        exchanges, key = super()._start(messages), records.LEGACY_KEYS[MessageType.TRAIN]
        for exchange in exchanges:
            if key in exchange.broadcasts:
                self.round.published = exchange.broadcasts[key].publication
        return exchanges

    def _log_round(self) -> None:
        """A round has four batches or more, so its line is logged when the next round starts."""

    def _count(self, direction: str, messages: Iterable[Message]) -> list[Message]:
        """Keys, shares and masked vectors all travel in configs."""
        messages = list(messages)
        for message in filter(Message.has_content, messages):
            meta, configs = message.metadata, message.content.config_records
            node = meta.dst_node_id if direction == "bytes_down" else meta.src_node_id
            ours = [dict(configs[key]) for key in (RECORD_KEY_CONFIGS, PLAN_KEY) if key in configs]
            size = sum(map(packed_length, ours))
            self._run.ledger.add(self._run.ledger.round_index, node, **{direction: size})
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
        self._run.ledger.add(exchange.round_index, node, float32_up=4 * sum(plan.sizes.values()))
        return reply
