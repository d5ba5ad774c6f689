"""The one loop that drives exchanges, over whatever carries their messages."""

import threading
import time
from collections.abc import Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from .exchange import Exchange, Phase
from .messages import Attempt, Done, ErrorReply, Failed, Pending, Reply
from .server import ServerSession

_Result = TypeVar("_Result")
_Result_co = TypeVar("_Result_co", covariant=True)

# Polling slows as a wait goes on, but adds no more than this share to it.
_SHORTEST_PAUSE, _SHARE_OF_THE_WAIT = 0.05, 1 / 50


class Transport(Protocol[_Result_co]):
    """Carries attempts to clients and their replies back."""

    def send(self, attempts: Sequence[tuple[Exchange, Attempt]]) -> Sequence[bool]:
        """Return whether each was sent."""

    def receive(
        self, exchanges: Sequence[Exchange]
    ) -> Iterable[tuple[Exchange, Reply | ErrorReply]]:
        """Give the replies that have come for these exchanges' latest attempts, without waiting."""

    def wait(self, seconds: float) -> None:
        """Pause for at most this long."""

    def deliver(self, exchange: Exchange, outcome: Done | Failed) -> _Result_co:
        """Return an outcome as the app should see it."""


class ExchangeLoop(Generic[_Result]):
    """Hold ``lock`` around every call but :meth:`finish`, if several threads share the loop."""

    def __init__(self, session: ServerSession, transport: Transport[_Result]) -> None:
        self._session, self._transport = session, transport
        self.lock = threading.RLock()

    def start(self, exchanges: Sequence[Exchange]) -> None:
        """Send the first attempts. An exchange whose message is not taken gets no reply."""
        for exchange in self._send(exchanges):
            exchange.abandon()

    def poll(self, exchanges: Sequence[Exchange]) -> dict[Exchange, _Result]:
        """Return what has finished. An agreement goes on without those who have not answered."""
        return self._collect(exchanges, {}) | self._resume(exchanges)

    def finish(
        self, exchanges: Sequence[Exchange], timeout: float | None
    ) -> dict[Exchange, _Result]:
        """Return the results in the order that they came. Those that come too late are left out.

        A client is served again as soon as it says that it must be, without waiting for the others.
        Each stage of an agreement has the whole timeout, as has a batch that is repeated exactly.
        """
        results: dict[Exchange, _Result] = {}
        outcomes: dict[Exchange, Done | Failed] = {}
        try:
            self._wait(exchanges, timeout, results, outcomes)
            with self.lock:
                is_repeated = self._session.repeat_exactly(exchanges, outcomes)
                if is_repeated:
                    results, outcomes = self._resend(exchanges), {}
            if is_repeated:
                self._wait(exchanges, timeout, results, outcomes)
        finally:
            with self.lock:
                for exchange in _open(exchanges):
                    exchange.abandon()
                self._session.note_answer()
        with self.lock:
            done = {e: outcome for e, outcome in outcomes.items() if isinstance(outcome, Done)}
            for exchange, failed in self._session.refuse_misshapen(done).items():
                results[exchange] = self._transport.deliver(exchange, failed)
        return results

    def _wait(
        self,
        exchanges: Sequence[Exchange],
        timeout: float | None,
        results: dict[Exchange, _Result],
        outcomes: dict[Exchange, Done | Failed],
    ) -> None:
        """Add to the ``results`` and ``outcomes`` until every exchange has ended."""
        started = time.monotonic()
        while exchanges := _open(exchanges):
            with self.lock:
                before = [(exchange.phase, exchange.attempts) for exchange in exchanges]
                results |= self._collect(exchanges, outcomes)
                waited = time.monotonic() - started
                is_late = timeout is not None and waited >= timeout
                has_progressed = before != [(e.phase, e.attempts) for e in exchanges]
                silent = _in_flight(exchanges)
                for exchange in silent if is_late else ():
                    exchange.abandon()
                if is_late or not silent:
                    results |= self._resume(exchanges)
                    started = time.monotonic()
                    continue
            if not has_progressed:
                pause = max(_SHORTEST_PAUSE, _SHARE_OF_THE_WAIT * waited)
                self._transport.wait(pause if timeout is None else min(pause, timeout - waited))

    def _collect(
        self, exchanges: Sequence[Exchange], outcomes: dict[Exchange, Done | Failed]
    ) -> dict[Exchange, _Result]:
        results, again = {}, []
        for exchange, reply in self._transport.receive(_in_flight(exchanges)):
            self._session.note_answer()
            with self._session.ledger.timing():
                outcome = exchange.step(reply)
            if outcome is Pending.RESEND:
                again.append(exchange)
            elif not isinstance(outcome, Pending):
                results[exchange] = self._transport.deliver(exchange, outcome)
                outcomes[exchange] = outcome
        return results | self._resend(again)

    def _resume(self, exchanges: Sequence[Exchange]) -> dict[Exchange, _Result]:
        waiting = [exchange for exchange in exchanges if exchange.phase is Phase.WAITING]
        for exchange in waiting:
            exchange.resume()
        return self._resend(waiting)

    def _resend(self, exchanges: Sequence[Exchange]) -> dict[Exchange, _Result]:
        """Return an error for each exchange that could not be sent."""
        return {
            e: self._transport.deliver(e, e.refuse(f"could not resend to {e.instruction.node}"))
            for e in self._send(exchanges)
        }

    def _send(self, exchanges: Sequence[Exchange]) -> list[Exchange]:
        """Send each exchange's next attempt, and return those that were not taken."""
        with self._session.ledger.timing():
            attempts = [(exchange, exchange.next_attempt()) for exchange in exchanges]
        sent = self._transport.send(attempts) if attempts else []
        return [exchange for exchange, is_sent in zip(exchanges, sent, strict=True) if not is_sent]


def _open(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return [exchange for exchange in exchanges if exchange.phase is not Phase.FINISHED]


def _in_flight(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return [exchange for exchange in _open(exchanges) if exchange.phase is not Phase.WAITING]
