"""Carries exchanges through the legacy API's client proxies.

Flower's server or workflow sends each first attempt, as what ``configure_*`` returned. Any later
one goes from here, before the strategy aggregates.
"""

from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters
from flwr.server.client_proxy import ClientProxy

from fedcomp._flower import records
from fedcomp._session.exchange import Exchange
from fedcomp._session.messages import Attempt, Done, ErrorReply, Failed, Reply
from fedcomp_server import translate
from fedcomp_server.run import Run

from .parameters import lazy_parameters, to_record

Ins: TypeAlias = FitIns | EvaluateIns
Answer: TypeAlias = FitRes | EvaluateRes | BaseException
Orders: TypeAlias = list[tuple[ClientProxy, Any]]
Failures: TypeAlias = list[tuple[ClientProxy, Any] | BaseException]

_REPLY_KEY = "fitres.parameters"
_MOST_THREADS = 32


@dataclass(frozen=True)
class Order:
    """What the strategy asked of one client. It is an instruction's source."""

    proxy: ClientProxy
    ins: Ins

    def packed(self, attempt: Attempt) -> Ins:
        if not attempt.payloads:
            return self.ins
        parameters = Parameters(list(attempt.payloads.values()), records.STYPE)
        return replace(self.ins, parameters=parameters)


class WatchedProxy:
    """Stands in for a proxy while Flower's server calls it, to learn the round's timeout.

    A strategy is never told that, and a resend needs it.
    """

    def __init__(self, proxy: ClientProxy) -> None:
        self.proxy = proxy
        self.timeout: float | None = None

    def fit(self, ins: FitIns, timeout: float | None, group_id: int | None) -> FitRes:
        self.timeout = timeout
        return self.proxy.fit(ins, timeout, group_id)

    def evaluate(
        self, ins: EvaluateIns, timeout: float | None, group_id: int | None
    ) -> EvaluateRes:
        self.timeout = timeout
        return self.proxy.evaluate(ins, timeout, group_id)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "proxy"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.proxy)  # So that isinstance sees the proxy's class.


class ProxyTransport:
    """For one batch. ``answers`` has what Flower's server got for the first attempts."""

    def __init__(
        self, run: Run, answers: dict[Exchange, Answer], timeout: float | None, group: int
    ) -> None:
        self._run = run
        self._answers, self._timeout, self._group = answers, timeout, group
        self._pool = futures.ThreadPoolExecutor(_MOST_THREADS)
        self._calls: dict[Exchange, futures.Future[Any]] = {}

    def close(self) -> None:
        """A call that has timed out is not waited for."""
        self._pool.shutdown(wait=False, cancel_futures=True)

    def send(self, attempts: Sequence[tuple[Exchange, Attempt]]) -> list[bool]:
        for exchange, attempt in attempts:
            order = exchange.instruction.source
            call = order.proxy.fit if isinstance(order.ins, FitIns) else order.proxy.evaluate
            arguments = order.packed(attempt), self._timeout, self._group
            self._calls[exchange] = self._pool.submit(call, *arguments)
        return [True] * len(attempts)

    def receive(
        self, exchanges: Sequence[Exchange]
    ) -> Iterator[tuple[Exchange, Reply | ErrorReply]]:
        self._calls = {e: self._calls[e] for e in exchanges if e in self._calls}
        for exchange in [e for e, call in self._calls.items() if call.done()]:
            call = self._calls.pop(exchange)
            self._answers[exchange] = call.exception() or call.result()
        for exchange in list(self._answers):
            yield exchange, _to_reply(self._answers.pop(exchange))

    def wait(self, seconds: float) -> None:
        futures.wait(self._calls.values(), seconds, futures.FIRST_COMPLETED)

    def deliver(
        self, exchange: Exchange, outcome: Done | Failed
    ) -> tuple[ClientProxy, Any] | BaseException:
        if isinstance(outcome, Failed):
            return (
                outcome.error.source
                if outcome.error
                else RuntimeError(f"fedcomp: {outcome.reason}")
            )
        for tensors in self._run.tensors_of(outcome).values():
            outcome.source.parameters = lazy_parameters(tensors)
        return exchange.instruction.source.proxy, outcome.source


def is_good(result: tuple[ClientProxy, Any] | BaseException) -> bool:
    return isinstance(result, tuple) and result[1].status.code == Code.OK


def _to_reply(answer: Answer) -> Reply | ErrorReply:
    if isinstance(answer, BaseException):
        # Flower's proxy drops the error's code, so only Flower's wording shows a node that is gone.
        reason = str(answer)
        is_gone = "unavailable" in reason.lower() or "Expected one Message" in reason
        return translate.to_error(reason, not is_gone, answer)
    if isinstance(miss := answer.metrics.get(records.MISS_KEY), bytes):
        return Reply(miss=miss, source=answer)
    if not isinstance(answer, FitRes):
        return Reply(source=answer)
    parameters = answer.parameters
    if parameters.tensor_type == records.STYPE and parameters.tensors:
        return Reply(
            {_REPLY_KEY: parameters.tensors[-1]}, source=answer, weight=answer.num_examples
        )
    return Reply(records={_REPLY_KEY: translate.describe(to_record(parameters))}, source=answer)
