"""One legacy round of training or evaluation, from ``configure_*`` to ``aggregate_*``."""

import contextlib
from typing import Any, cast

from flwr.app import ConfigRecord, MessageType, RecordDict
from flwr.server.client_proxy import ClientProxy

from fedcomp._flower import records
from fedcomp._sync.exchange import Exchange
from fedcomp._sync.loop import ExchangeLoop
from fedcomp._sync.messages import Instruction, Task
from fedcomp._sync.server import ServerSession
from fedcomp_server import privacy, translate

from .parameters import to_record
from .transport import Answer, Failures, Order, Orders, ProxyTransport, WatchedProxy, is_good

_KEYS = {
    Task.TRAIN: records.LEGACY_KEYS[MessageType.TRAIN],
    Task.EVALUATE: records.LEGACY_KEYS[MessageType.EVALUATE],
}


class LegacyBatch:
    """``packed`` is what Flower should send in place of the strategy's orders."""

    def __init__(self, session: ServerSession, task: Task, orders: Orders) -> None:
        if not all(hasattr(proxy, "node_id") for proxy, _ in orders):
            raise TypeError("start_server's clients cannot have mods: use a ServerApp instead")
        self._session = session
        exchanges = session.open([_instruction(task, Order(*order)) for order in orders])
        self._exchanges = {exchange.instruction.node: exchange for exchange in exchanges}
        self._proxies = [WatchedProxy(proxy) for proxy, _ in orders]
        self.packed: Orders = [
            (cast(ClientProxy, proxy), exchange.instruction.source.packed(exchange.next_attempt()))
            for proxy, exchange in zip(self._proxies, exchanges, strict=True)
        ]

    def abandon(self) -> None:
        for exchange in self._exchanges.values():
            exchange.abandon()

    def finish(
        self, server_round: int, results: Orders, failures: Failures
    ) -> tuple[Orders, Failures]:
        """Return the results and failures as the strategy should see them."""
        answers: dict[Exchange, Answer] = {}
        done: Failures = []
        for proxy, result in [*results, *(item for item in failures if isinstance(item, tuple))]:
            if exchange := self._exchanges.pop(proxy.node_id, None):
                answers[exchange] = result
            else:
                done.append((proxy, result))
        raised = [item for item in failures if isinstance(item, BaseException)]
        # Flower does not say which node raised what, so any that may lack the mod is asked.
        for exchange in self._exchanges.values():
            if raised and exchange.may_lack_mod:
                answers[exchange] = raised.pop()
            else:
                exchange.abandon()
        timeout = next(filter(None, (proxy.timeout for proxy in self._proxies)), None)
        exchanges = list(answers)
        with contextlib.closing(ProxyTransport(answers, timeout, server_round)) as transport:
            finished = ExchangeLoop(self._session, transport).finish(exchanges, timeout)
        late = [e.instruction.node for e in exchanges if e not in finished]
        done += finished.values()
        done += [
            TimeoutError(f"fedcomp: node {node} did not answer again in time") for node in late
        ]
        good: list[Any] = list(filter(is_good, done))
        return good, [*raised, *(item for item in done if not is_good(item))]


def _instruction(task: Task, order: Order) -> Instruction:
    config = RecordDict({"config": ConfigRecord({**order.ins.config})})
    return Instruction(
        order.proxy.node_id,
        task,
        {_KEYS[task]: translate.describe(to_record(order.ins.parameters))},
        privacy.clients_clip(config),
        privacy.clipping_norm(config),
        task.name.lower(),
        source=order,
    )
