"""A Grid that compresses what passes through it."""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedcomp._compressors.base import Compressor
from fedcomp._flower.supervision import supervisor
from fedcomp._session.config import Config
from fedcomp._session.exchange import Exchange, Phase
from fedcomp._session.loop import ExchangeLoop
from fedcomp._telemetry.live import OnRound

from . import translate
from .callers import result_so_far, strategy_using
from .run import Run
from .traits import traits_of
from .transport import GridTransport


class CompressedGrid(Grid):
    """Wraps a Grid, for a hand-written ServerApp loop.

    The arrays in train and evaluate messages, and in their replies, travel compressed; the
    caller sends and receives ordinary messages. Clients need :func:`compression_mod`.

    Parameters
    ----------
    grid
        The Grid that the ServerApp was given.
    preset, uplink, downlink, ratio, max_upload_bytes, exact, seed, compress_queries, aggregation
        As for :class:`CompressedStrategy`.
    state_dir, on_round
        The same. A Grid cannot tell whether evaluation will follow, so it calls ``on_round`` as
        soon as a round's training replies are in.

    Attributes
    ----------
    traffic
        ``bytes_up`` and ``bytes_down`` so far; ``plain_up``, ``plain_down`` and the ``saving``
        against those; ``float32_up``, ``float32_down`` and the ``ratio`` against those; and in
        ``rounds`` a list with the same for each round.
    """

    def __init__(
        self,
        grid: Grid,
        *,
        preset: str = "balanced",
        uplink: Compressor | str | None = None,
        downlink: Compressor | str | None = None,
        ratio: float | str | None = None,
        max_upload_bytes: int | str | None = None,
        exact: Sequence[str] | str | None = None,
        seed: int | str | None = None,
        compress_queries: bool | str = False,
        aggregation: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        on_round: OnRound | None = None,
    ) -> None:
        options = supervisor().options(
            "CompressedGrid",
            preset=preset,
            uplink=uplink,
            downlink=downlink,
            ratio=ratio,
            max_upload_bytes=max_upload_bytes,
            exact=exact,
            seed=seed,
            compress_queries=compress_queries,
            aggregation=aggregation,
            state_dir=state_dir,
            on_round=on_round,
        )
        config = Config.build(**options)
        self._attach(grid, Run(config), sends_whole_rounds=False)
        self._run.begin(config.traits)

    def _attach(self, grid: Grid, run: Run, *, sends_whole_rounds: bool) -> None:
        """A wrapper that ``sends_whole_rounds`` knows its strategy. Any other must look for it."""
        if not isinstance(grid, Grid):
            raise TypeError(f"CompressedGrid wraps a Flower Grid, not {type(grid).__name__}")
        if isinstance(grid, CompressedGrid):
            raise ValueError(
                "this grid is already compressed: use CompressedStrategy or CompressedGrid"
            )
        self._grid, self._run, self.traffic = grid, run, run.ledger.traffic
        self._transport, self._sends_whole_rounds = GridTransport(grid, run), sends_whole_rounds
        self._strategy: object = None
        with contextlib.suppress(Exception):  # A Grid of the user's own may have no run.
            run.session.note_run(grid.run.run_id)
        self._loop = ExchangeLoop(run.session, self._transport)
        # By the id that the caller knows, which is that of the first attempt.
        self._open: dict[str, Exchange] = {}

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        with self._loop.lock:
            return [self._transport.ids[exchange] for exchange in self._start(list(messages))]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with self._loop.lock:
            ids = dict.fromkeys(message_ids)
            strays = self._transport.pull_strays([id_ for id_ in ids if id_ not in self._open])
            results = self._loop.poll([self._open[id_] for id_ in ids if id_ in self._open])
            if results:
                self._close_finished()
            return [*strays, *results.values()]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return list(self._exchange(list(messages), timeout).values())

    def _exchange(self, messages: list[Message], timeout: float | None) -> dict[Exchange, Message]:
        with self._loop.lock:  # The legacy server sends from a thread for each client.
            exchanges = self._start(messages)
            refused = {
                e: self._transport.not_taken(e) for e in exchanges if not self._transport.ids[e]
            }
        try:
            return self._loop.finish(exchanges, timeout) | refused
        finally:
            with self._loop.lock:
                self._close_finished()

    def _start(self, messages: list[Message]) -> list[Exchange]:
        for id_, exchange in list(self._open.items()):
            meta = exchange.instruction.source.metadata
            if meta.created_at + meta.ttl < time.time() and exchange.phase is not Phase.FINISHED:
                self._open.pop(id_).abandon()
        session, is_whole = self._run.session, self._sends_whole_rounds
        if not is_whole and (strategy := strategy_using(self)) not in (None, self._strategy):
            session.serve(
                replace(traits_of(strategy), takes_only_the_mean=False, equal_shapes=False)
            )
            self._strategy = strategy
        self._follow_metrics()
        instructions = translate.to_instructions(messages, session.config.compress_queries)
        self._before_sending(exchanges := session.open(instructions, is_whole=is_whole))
        self._loop.start(exchanges)
        self._open |= {id_: e for e in exchanges if (id_ := self._transport.ids[e])}
        return exchanges

    def _follow_metrics(self) -> None:
        """Looking at a frame keeps its variables alive, so a strategy's own Grid looks once."""
        metrics, ledger = self._run.metrics, self._run.ledger
        may_be_new = not self._sends_whole_rounds or metrics.is_following(None)
        if may_be_new and (found := result_so_far()) and not metrics.is_following(found):
            metrics.follow(found)
            ledger.rounds_before = len(ledger.traffic.rounds)
        if self._run.session.config.state_dir:
            metrics.refresh()

    def _before_sending(self, exchanges: Sequence[Exchange]) -> None:
        """A subclass may add to the messages, once their models have been published."""

    def _close_finished(self) -> None:
        self._open = {id_: e for id_, e in self._open.items() if e.phase is not Phase.FINISHED}
        if not self._open:
            self._log_round()

    def _log_round(self) -> None:
        self._run.session.pause()

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        return self._grid.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def get_node_ids(self) -> Iterable[int]:
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._grid.get_nodes()
