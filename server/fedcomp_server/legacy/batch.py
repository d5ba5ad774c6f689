"""One legacy round of training or evaluation, from ``configure_*`` to ``aggregate_*``."""

import contextlib
from typing import Any, cast

from flwr.app import ConfigRecord, MessageType, RecordDict
from flwr.server.client_proxy import ClientProxy

from fedcomp._flower import records
from fedcomp._session.exchange import Exchange
from fedcomp._session.loop import ExchangeLoop
from fedcomp._session.messages import Instruction, Task
from fedcomp_server import privacy, translate
from fedcomp_server.run import Run

from .parameters import to_record
from .transport import Answer, Failures, Order, Orders, ProxyTransport, WatchedProxy, is_good

_KEYS = {
    Task.TRAIN: records.LEGACY_KEYS[MessageType.TRAIN],
    Task.EVALUATE: records.LEGACY_KEYS[MessageType.EVALUATE],
}


class LegacyBatch:
    """``packed`` is what Flower should send in place of the strategy's orders."""

    def __init__(self, run: Run, task: Task, orders: Orders) -> None:
        if not all(hasattr(proxy, "node_id") for proxy, _ in orders):
            raise TypeError("start_server's clients cannot have mods: use a ServerApp instead")
        self._run, instructions = run, [_instruction(task, Order(*order)) for order in orders]
        for proxy, _ in orders[:1]:
            run.session.note_run(getattr(proxy, "run_id", None))
        exchanges = run.session.open(instructions, is_whole=True)
        self._proxies = [WatchedProxy(proxy) for proxy, _ in orders]
        # A strategy may sample a client twice, so each order is known by its own stand-in.
        self._exchanges = dict(zip(map(id, self._proxies), exchanges, strict=True))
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
            if exchange := self._take(proxy):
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
        with contextlib.closing(
            ProxyTransport(self._run, answers, timeout, server_round)
        ) as transport:
            finished = ExchangeLoop(self._run.session, transport).finish(exchanges, timeout)
        late = [e.instruction.node for e in exchanges if e not in finished]
        done += finished.values()
        done += [
            TimeoutError(f"fedcomp: node {node} did not answer again in time") for node in late
        ]
        good: list[Any] = list(filter(is_good, done))
        return good, [*raised, *(item for item in done if not is_good(item))]

    def _take(self, proxy: ClientProxy) -> Exchange | None:
        """A workflow that keeps one proxy for each node gives back that one for all its results."""
        same_node = (k for k, e in self._exchanges.items() if e.instruction.node == proxy.node_id)
        key = id(proxy) if id(proxy) in self._exchanges else next(same_node, None)
        return None if key is None else self._exchanges.pop(key)


def _instruction(task: Task, order: Order) -> Instruction:
    config = RecordDict({"config": ConfigRecord({**order.ins.config})})
    return Instruction(
        order.proxy.node_id,
        task,
        {_KEYS[task]: translate.describe(to_record(order.ins.parameters))},
        privacy.clipping_norm(config),
        task.name.lower(),
        source=order,
    )
