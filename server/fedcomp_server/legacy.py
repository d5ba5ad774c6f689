"""Carries the instructions and results of ``flwr.server.strategy``, which never sees a Grid."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeAlias

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters
from flwr.common.constant import ErrorCode
from flwr.server.client_proxy import ClientProxy

from fedcomp._sync.settings import Settings
from fedcomp_client import records
from fedcomp_client.lazy import NUMPY

from .courier import Courier
from .errands import Errand, category
from .ledger import Ledger

Orders: TypeAlias = list[tuple[ClientProxy, Any]]
Failures: TypeAlias = list[tuple[ClientProxy, Any] | BaseException]

_MOST_THREADS = 32


class LegacyCourier:
    """Packs what ``configure_*`` returns, and unpacks what ``aggregate_*`` is given.

    Flower's server and its workflows send the first attempt. Any later one goes from here,
    through the client's proxy, before the strategy aggregates.
    """

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._courier = Courier(settings, ledger)
        self._open: dict[str, dict[int, tuple[ClientProxy, FitIns | EvaluateIns, Errand]]] = {}

    def pack(self, kind: str, orders: Orders) -> Orders:
        for *_, errand in self._open.pop(kind, {}).values():
            self._courier.abandon(errand)
        if not all(hasattr(proxy, "node_id") for proxy, _ in orders):
            raise TypeError("start_server's clients cannot have mods: use a ServerApp instead")
        messages = [
            Message(
                RecordDict(
                    {
                        records.LEGACY_KEYS[kind]: to_record(ins.parameters),
                        "config": ConfigRecord(ins.config),
                    }
                ),
                proxy.node_id,
                kind,
            )
            for proxy, ins in orders
        ]
        errands = zip(orders, self._courier.prepare(messages), strict=True)
        self._open[kind] = {errand.node: (*order, errand) for order, errand in errands}
        return [
            (proxy, self._packed(ins, errand)) for proxy, ins, errand in self._open[kind].values()
        ]

    def unpack(
        self, kind: str, server_round: int, results: Orders, failures: Failures
    ) -> tuple[Orders, Failures]:
        waiting = self._open.pop(kind, {})
        answered = [*results, *(item for item in failures if isinstance(item, tuple))]
        outcomes = {proxy.node_id: res for proxy, res in answered if proxy.node_id in waiting}
        done: Failures = [item for item in answered if item[0].node_id not in waiting]
        raised = [item for item in failures if isinstance(item, BaseException)]
        # Flower does not say which node raised what, so any that may lack the mod is asked.
        for node in waiting.keys() - outcomes.keys():
            if raised and self._courier.is_unproven(waiting[node][2]):
                outcomes[node] = raised.pop()
            else:
                self._courier.abandon(waiting[node][2])
        settled, last, parked = [], {}, []
        while outcomes:
            again = {}
            for node, outcome in outcomes.items():
                proxy, ins, errand = waiting[node]
                if not errand.reply_keys:  # Later results have no metrics of the app's.
                    last[node] = outcome
                if (
                    reply := self._courier.unpack(errand, _to_message(outcome, errand))
                ) is not None:
                    settled.append((errand, reply))
                elif errand.is_parked:
                    parked.append(waiting[node])
                else:
                    again[node] = proxy, self._packed(ins, errand)
            if not again:
                self._courier.broker.settle([errand for *_, errand in parked])
                again = {e.node: (proxy, self._packed(ins, e)) for proxy, ins, e in parked}
                parked = []
            outcomes = dict(zip(again, _send(list(again.values()), server_round), strict=True))
        for (errand, _), reply in zip(settled, self._courier.vet(settled), strict=True):
            done.append(_from_message(reply, waiting[errand.node][0], last[errand.node]))
        good = [item for item in done if isinstance(item, tuple) and item[1].status.code == Code.OK]
        chosen = set(map(id, good))
        return good, [*raised, *(item for item in done if id(item) not in chosen)]

    def _packed(self, ins: FitIns | EvaluateIns, errand: Errand) -> FitIns | EvaluateIns:
        payloads = records.payloads(self._courier.packer.pack(errand).content)
        if not payloads:
            return ins
        return replace(ins, parameters=Parameters(list(payloads.values()), records.STYPE))


def _send(orders: Sequence[tuple[ClientProxy, Any]], server_round: int) -> list[Any]:
    def send(order: tuple[ClientProxy, Any]) -> FitRes | EvaluateRes | Exception:
        proxy, ins = order
        try:
            if isinstance(ins, FitIns):
                return proxy.fit(ins, None, server_round)
            return proxy.evaluate(ins, None, server_round)
        except Exception as error:
            return error

    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        return list(pool.map(send, orders))


def to_record(parameters: Parameters) -> ArrayRecord:
    arrays = [Array("", (), parameters.tensor_type, data) for data in parameters.tensors]
    return ArrayRecord({str(i): array for i, array in enumerate(arrays)})


def _to_message(outcome: FitRes | EvaluateRes | BaseException, errand: Errand) -> Message:
    if isinstance(outcome, BaseException):
        # Flower's proxy drops the error's code, and keeps only its text.
        reason = str(outcome)
        is_gone = "unavailable" in reason.lower() or "Expected one Message" in reason
        code = ErrorCode.NODE_UNAVAILABLE if is_gone else ErrorCode.CLIENT_APP_RAISED_EXCEPTION
        return Message(Error(code, reason), reply_to=errand.original)
    content = RecordDict()
    if isinstance(miss := outcome.metrics.get(records.MISS_KEY), bytes):
        content = records.miss_content(miss, None)
    elif category(errand.original) == MessageType.TRAIN and isinstance(outcome, FitRes):
        content["fitres.parameters"] = to_record(outcome.parameters)
    return Message(content, reply_to=errand.original)


def _from_message(
    reply: Message, proxy: ClientProxy, outcome: FitRes | EvaluateRes | BaseException
) -> tuple[ClientProxy, Any] | BaseException:
    if isinstance(outcome, BaseException) or reply.has_error():
        return RuntimeError(reply.error.reason)
    if isinstance(outcome, FitRes) and outcome.parameters.tensor_type == records.STYPE:
        (record,) = reply.content.array_records.values()
        outcome.parameters = Parameters([array.data for array in record.values()], NUMPY)
    return proxy, outcome
