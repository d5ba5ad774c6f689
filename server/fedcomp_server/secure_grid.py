"""The Grid that Flower's SecAgg+ workflow talks to when its vectors are compressed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flwr.app import ConfigRecord, Message, MessageType
from flwr.common import ndarray_to_bytes
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.serverapp import Grid

from fedcomp._secure.plan import Plan, read_masked, write_plan
from fedcomp._sync.publisher import Publication
from fedcomp._sync.settings import Settings
from fedcomp._wire.envelope import packed_length
from fedcomp_client import records
from fedcomp_client.secure import PLAN_KEY, WEIGHT_KEY, weight_in

from .errands import Errand
from .grid import CompressedGrid
from .ledger import Ledger


@dataclass
class Round:
    """What the workflow's strategy and its Grid both need to know."""

    plan: Plan
    received: Mapping[int, int | None]
    published: Publication | None = None


class SecureGrid(CompressedGrid):
    """Sends the model as any CompressedGrid does, and widens masked replies for the workflow."""

    round: Round

    def __init__(self, grid: Grid, settings: Settings, ledger: Ledger) -> None:
        self._attach(grid, settings, ledger)
        self._errands: dict[int, Errand] = {}

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        config = messages[0].content.config_records.get(RECORD_KEY_CONFIGS) if messages else None
        if config is None:
            return super().send_and_receive(messages, timeout=timeout)
        if config[Key.STAGE] == Stage.SETUP:
            self._ledger.open_round()
            self._round_trains = False
        if config[Key.STAGE] != Stage.COLLECT_MASKED_VECTORS:
            self._count("bytes_down", messages)
            return self._count("bytes_up", self._grid.send_and_receive(messages, timeout=timeout))
        for message in messages:
            plan = write_plan(self.round.plan, self.round.received[message.metadata.dst_node_id])
            message.content[PLAN_KEY] = ConfigRecord({PLAN_KEY: plan})
        self._count("bytes_down", messages)
        replies = self._count("bytes_up", super().send_and_receive(messages, timeout=timeout))
        errands, self._errands = self._errands, {}
        return [
            reply
            if reply.has_error()
            else self._widened(errands[reply.metadata.src_node_id], reply)
            for reply in replies
        ]

    def _prepare(self, messages: list[Message]) -> list[Errand]:
        errands, key = super()._prepare(messages), records.LEGACY_KEYS[MessageType.TRAIN]
        for errand in errands:
            if key in errand.models:
                self._errands[errand.node], self.round.published = errand, errand.models[key]
        return errands

    def _end_exchange(self) -> None:
        """A round has four exchanges or more, so its line waits for the next round."""
        self._round_is_over = True

    def _count(self, direction: str, messages: Iterable[Message]) -> list[Message]:
        """Keys, shares and masked vectors all travel in configs."""
        messages = list(messages)
        for message in filter(Message.has_content, messages):
            meta, configs = message.metadata, message.content.config_records
            node = meta.dst_node_id if direction == "bytes_down" else meta.src_node_id
            ours = [dict(configs[key]) for key in (RECORD_KEY_CONFIGS, PLAN_KEY) if key in configs]
            size = sum(map(packed_length, ours))
            self._ledger.add(len(self.traffic.rounds) - 1, node, **{direction: size})
        return messages

    def _widened(self, errand: Errand, reply: Message) -> Message:
        """A refused reply is a dropout to the workflow, which then removes that client's masks."""
        config = reply.content.config_records.get(RECORD_KEY_CONFIGS, ConfigRecord())
        if not isinstance(data := config.get(Key.MASKED_PARAMETERS), bytes):
            reason = f"node {errand.node} needs fedcomp.secure_mod in place of secaggplus_mod"
            return self._courier.refuse(errand, reason)
        try:
            weight_in(reply.content.metric_records.get(WEIGHT_KEY))
            vectors = read_masked(data, self.round.plan)
        except ValueError as error:
            return self._courier.refuse(
                errand, f"the reply of node {errand.node} was dropped: {error}"
            )
        config[Key.MASKED_PARAMETERS] = list(map(ndarray_to_bytes, vectors))
        self._ledger.add(
            errand.round_index, errand.node, float32_up=4 * sum(self.round.plan.sizes.values())
        )
        return reply
