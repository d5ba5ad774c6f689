"""The Grid that Flower's SecAgg+ workflow talks to when its vectors are compressed."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from flwr.app import ConfigRecord, Error, Message, MessageType
from flwr.common import ndarray_to_bytes
from flwr.common.constant import ErrorCode
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.serverapp import Grid

from fedcomp import _log as log
from fedcomp._arrays.tensors import Array, TensorSpec, npy_bytes
from fedcomp._downlink.publication import Publication
from fedcomp._flower import records
from fedcomp._flower.secagg import (
    BOTH_MODS,
    PLAN_KEY,
    PROTOCOL_KEY,
    WEIGHT_KEY,
    deflated,
    inflated,
    weight_in,
)
from fedcomp._formatting import printable
from fedcomp._secagg.layouts import Cohort, Layouts
from fedcomp._secagg.plan import Plan, read_masked, write_plan
from fedcomp._secagg.vectors import combine
from fedcomp._session.exchange import Exchange
from fedcomp._session.nodes import Nodes
from fedcomp._wire.envelope import PROTOCOL_VERSION, packed_length
from fedcomp_server.grid import CompressedGrid
from fedcomp_server.run import Run

_NEEDS_OUR_MOD = "it needs fedcomp.secure_mod, of the server's release, in place of secaggplus_mod"


class SecureGrid(CompressedGrid):
    """Sends the model as any CompressedGrid does, and widens masked replies for the workflow.

    ``plan`` and ``publication`` are those of the latest round whose vectors were collected.
    Set ``cohort`` before each round.
    """

    plan: Plan
    publication: Publication

    def __init__(self, grid: Grid, run: Run, layouts: Layouts) -> None:
        self._attach(grid, run, sends_whole_rounds=True)
        self._layouts, self._nodes, self.cohort = layouts, Nodes(), Cohort(0, ())
        self._is_on = run.session.config.preset != "off"

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        messages = list(messages)
        if not (stage := _stage_of(messages)):
            return super().send_and_receive(messages, timeout=timeout)
        if stage == Stage.SETUP:
            self._run.session.start_round()
        self._count("plain_down", messages, messages)
        for message in messages if self._is_on else ():
            config = message.content.config_records[RECORD_KEY_CONFIGS]
            if stage == Stage.SETUP:
                config[PROTOCOL_KEY] = PROTOCOL_VERSION
            else:
                message.content[RECORD_KEY_CONFIGS] = deflated(config)
        if stage == Stage.COLLECT_MASKED_VECTORS:
            return self._collect(messages, timeout)
        self._count("bytes_down", messages, messages)
        replies = list(self._grid.send_and_receive(messages, timeout=timeout))
        # The SuperLink answers for a node that is offline, so a reply's source says nothing.
        by_node = {message.metadata.dst_node_id: message for message in messages}
        errors = [reply for reply in replies if reply.has_error()]
        if any(BOTH_MODS in (reply.error.reason or "") for reply in errors):
            raise ValueError(BOTH_MODS)
        replies = [reply for reply in replies if reply.has_content()]
        asked = [by_node[reply.metadata.src_node_id] for reply in replies]
        self._count("bytes_up", replies, asked)
        if self._is_on:
            replies = [self._unpacked(*pair, stage) for pair in zip(replies, asked, strict=True)]
            if stage == Stage.SETUP and replies and all(reply.has_error() for reply in replies):
                raise ValueError(f"no client can take part: {replies[0].error.reason}")
        self._count("plain_up", replies, asked)
        return [*replies, *errors]

    def mean_of(self, sums: Sequence[Array], weights: Mapping[int, int]) -> dict[str, Array]:
        """Return the mean model, from the latest sum and the weight of each node that is in it."""
        plan, ledger = self.plan, self._run.ledger
        total = combine(plan, sums, sum(map(plan.counted, weights.values())), self.publication)
        self._layouts.learn(self.publication, plan, total, weights)
        for node in weights:
            self._nodes.seen(node).received[PLAN_KEY] = plan.round
        if total.has_wrapped:
            ledger.note_event(ledger.round_index, 0, "overflow")
            log.warn(
                "the clients' mean update was several times as large as the last, and did not fit "
                "its secure sum. The weights skip this round, and later sums are wider"
            )
        if plan.clipping_norm:
            self._remark_on_weights(set(weights.values()))
        return total.model

    def _remark_on_weights(self, weights: set[int]) -> None:
        unit, ledger = self.plan.unit, self._run.ledger
        if len(weights) > 1 and max(weights) > unit and ledger.is_first("max_weight"):
            log.warn(f"num_examples above the workflow's max_weight count as {unit:g}")
        elif len(weights) == 1 and unit > 1 and ledger.is_first("equal weights"):
            log.info(
                "the clients have equal weights. If they always do, give SecAggPlusWorkflow "
                f"max_weight=1, which saves {math.log2(unit):.0f} bits on each uploaded value"
            )

    def _collect(self, messages: list[Message], timeout: float | None) -> list[Message]:
        replies, ledger = self._exchange(messages, timeout), self._run.ledger
        self._count("bytes_down", messages, messages)
        for amount in "bytes_up", "plain_up":
            self._count(amount, replies.values(), [e.instruction.source for e in replies])
        for exchange, reply in replies.items():
            if self._is_on and reply.has_content():
                replies[exchange] = self._widened(exchange, reply)
            if replies[exchange].has_content():
                values = sum(x.float32_bytes for x in exchange.instruction.records.values())
                ledger.add(exchange.round_index, exchange.instruction.node, float32_up=values)
        return list(replies.values())

    def _before_sending(self, exchanges: Sequence[Exchange]) -> None:
        """The plan follows the controller's, which comes with the model's publication."""
        messages: list[Message] = [exchange.instruction.source for exchange in exchanges]
        if not self._is_on or _stage_of(messages) != Stage.COLLECT_MASKED_VECTORS:
            return
        self.publication = (
            exchanges[0].broadcasts[records.LEGACY_KEYS[MessageType.TRAIN]].publication
        )
        nodes = [message.metadata.dst_node_id for message in messages]
        self.plan = self._layouts.plan(self.publication, self.cohort._replace(nodes=nodes))
        for message in messages:
            received = self._nodes.seen(message.metadata.dst_node_id).received.get(PLAN_KEY)
            message.content[PLAN_KEY] = ConfigRecord({PLAN_KEY: write_plan(self.plan, received)})

    def _log_round(self) -> None:
        """A round has four batches or more, so its line is logged when the next round starts."""

    def _unpacked(self, reply: Message, asked: Message, stage: object) -> Message:
        configs = reply.content.config_records
        try:
            config = configs.get(RECORD_KEY_CONFIGS, ConfigRecord())
            if stage == Stage.SETUP and config.pop(PROTOCOL_KEY, None) != PROTOCOL_VERSION:
                raise ValueError(_NEEDS_OUR_MOD)
            configs[RECORD_KEY_CONFIGS] = inflated(config)
        except ValueError as error:
            node = asked.metadata.dst_node_id
            log.warn(reason := printable(f"the reply of node {node} was dropped: {error}"))
            return Message(Error(ErrorCode.UNKNOWN, reason), reply_to=asked)
        return reply

    def _count(self, amount: str, messages: Iterable[Message], asked: Iterable[Message]) -> None:
        """Keys, shares and masked vectors all travel in configs."""
        ledger = self._run.ledger
        for message, original in zip(messages, asked, strict=True):
            configs = message.content.config_records if message.has_content() else {}
            keys = configs.keys() & {RECORD_KEY_CONFIGS, PLAN_KEY}
            size = sum(packed_length(dict(configs[key])) for key in keys)
            ledger.add(ledger.round_index, original.metadata.dst_node_id, **{amount: size})

    def _widened(self, exchange: Exchange, reply: Message) -> Message:
        """A refused reply is a dropout to the workflow, which then removes that client's masks."""
        node = exchange.instruction.node
        config = reply.content.config_records.get(RECORD_KEY_CONFIGS, ConfigRecord())
        try:
            if not isinstance(data := config.get(Key.MASKED_PARAMETERS), bytes):
                raise ValueError(_NEEDS_OUR_MOD)
            weight_in(reply.content.metric_records.get(WEIGHT_KEY))
            vectors = read_masked(data, self.plan)
        except ValueError as error:
            failed = exchange.refuse(f"the reply of node {node} was dropped: {error}")
            return self._transport.deliver(exchange, failed)
        config[Key.MASKED_PARAMETERS] = list(map(ndarray_to_bytes, vectors))
        # Stock SecAgg+ would have sent its weight and every value as int64, in place of this.
        sizes = 1, *self.plan.sizes.values()
        stock = sum(npy_bytes(TensorSpec(np.dtype(np.int64), (size,))) for size in sizes)
        self._run.ledger.add(exchange.round_index, node, plain_up=stock - len(data))
        return reply


def _stage_of(messages: Sequence[Message]) -> object:
    config = messages[0].content.config_records.get(RECORD_KEY_CONFIGS) if messages else None
    return config and config[Key.STAGE]
