"""A Grid that compresses what passes through it."""

import threading
import time
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedcomp._compressors.base import Compressor
from fedcomp._sync.settings import Settings

from .courier import Courier
from .errands import Errand, category
from .ledger import Ledger

# Polling slows as a wait goes on, down to the pace of Flower's own.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0


class CompressedGrid(Grid):
    """Wraps a Grid, for a hand-written ServerApp loop.

    The arrays in train and evaluate messages, and in train replies, travel compressed; the
    caller sends and receives ordinary messages. Clients need :func:`compression_mod`.

    Parameters
    ----------
    grid
        The Grid that the ServerApp was given.
    preset, uplink, downlink, ratio, max_upload_bytes
        As for :class:`CompressedStrategy`.

    Attributes
    ----------
    traffic
        ``bytes_up``, ``bytes_down``, ``float32_up``, ``float32_down`` and ``ratio`` so far, and
        in ``rounds`` a list with the same for each round.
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
    ) -> None:
        settings = Settings(preset, uplink, downlink, ratio, max_upload_bytes)
        self._attach(grid, settings, Ledger(settings.ratio))

    def _attach(self, grid: Grid, settings: Settings, ledger: Ledger) -> None:
        if not isinstance(grid, Grid):
            raise TypeError(f"CompressedGrid wraps a Flower Grid, not {type(grid).__name__}")
        if isinstance(grid, CompressedGrid):
            raise ValueError(
                "this grid is already compressed: use CompressedStrategy or CompressedGrid"
            )
        self._grid, self._settings, self._ledger = grid, settings, ledger
        self.traffic, self._courier = ledger.traffic, Courier(settings, ledger)
        self._lock = threading.RLock()  # The legacy server sends from a thread for each client.
        # By the id that the caller knows: the id in flight, which differs after a resend.
        self._waiting: dict[str, tuple[str, Errand]] = {}
        self._round_trains = False
        self._round_is_over = True

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        with self._lock:
            errands = self._prepare(list(messages))
            if not errands:
                return []
            ids, known = self._push(errands)
            for id_, errand in zip(known, errands, strict=True):
                if id_:
                    self._waiting[id_] = id_, errand
                else:
                    self._courier.abandon(errand)
            return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        with self._lock:
            ids = list(message_ids)
            # The caller may never wait for the rest, so those who have answered go on without.
            replies = self._pull(ids) + self._resume(ids)
            if replies and not self._waiting:
                self._end_exchange()
            return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        """Poll here, not in the wrapped Grid, so that no resend waits for the slowest node."""
        ids = list(filter(None, self.push_messages(messages)))
        errands = {id_: self._waiting[id_][1] for id_ in ids if id_ in self._waiting}
        started, replies = time.monotonic(), []
        try:
            while ids := [id_ for id_ in ids if id_ in self._waiting]:
                with self._lock:
                    in_flight = [self._waiting.get(id_, ("",))[0] for id_ in ids]
                    replies += self._pull(ids)
                    waited = time.monotonic() - started
                    is_late = timeout is not None and waited >= timeout
                    silent = [i for i in ids if i in self._waiting and not self._is_parked(i)]
                    if any(map(self._is_parked, ids)) and (is_late or not silent):
                        for id_ in silent:
                            self._give_up(id_)
                        replies += self._resume(ids)
                        started = time.monotonic()  # Each exchange has the whole timeout.
                        continue
                if is_late:
                    break
                if in_flight == [self._waiting.get(id_, ("",))[0] for id_ in ids]:
                    pause = min(_SHORTEST_PAUSE + waited / 4, _LONGEST_PAUSE)
                    time.sleep(pause if timeout is None else min(pause, timeout - waited))
        finally:
            with self._lock:
                for id_ in ids:
                    self._give_up(id_)
        with self._lock:
            if not self._waiting:
                self._end_exchange()
            asked = [errands.get(reply.metadata.reply_to_message_id) for reply in replies]
            done = [(errand, reply) for errand, reply in zip(asked, replies, strict=True) if errand]
            return self._courier.vet(done) if len(done) == len(replies) else replies

    def _prepare(self, messages: list[Message]) -> list[Errand]:
        now = time.time()
        for id_, (_, errand) in list(self._waiting.items()):
            if errand.original.metadata.created_at + errand.original.metadata.ttl < now:
                self._give_up(id_)
        if not messages:
            return []
        trains = any(category(message) == MessageType.TRAIN for message in messages)
        if not self.traffic.rounds or (trains and self._round_trains and self._round_is_over):
            self._ledger.open_round()
            self._round_trains = False
        self._round_trains |= trains
        self._round_is_over &= not trains
        return self._courier.prepare(messages)

    def _give_up(self, id_: str) -> None:
        if id_ in self._waiting:
            self._courier.abandon(self._waiting.pop(id_)[1])

    def _push(self, errands: list[Errand]) -> tuple[list[str], list[str]]:
        """Return the Grid's answer, and each errand's id, which is empty if it was not sent."""
        packed = [self._courier.packer.pack(errand) for errand in errands]
        ids = list(self._grid.push_messages(packed))
        if len(ids) == len(packed):
            return ids, ids
        sent = set(ids)
        return ids, [m.metadata.message_id if m.metadata.message_id in sent else "" for m in packed]

    def _pull(self, ids: list[str]) -> list[Message]:
        ids = [id_ for id_ in ids if not self._is_parked(id_)]
        callers = {self._waiting[id_][0] if id_ in self._waiting else id_: id_ for id_ in ids}
        replies, again = [], {}
        for reply in self._grid.pull_messages(list(callers)):
            self._round_is_over = True
            id_ = callers.get(reply.metadata.reply_to_message_id, "")
            if id_ not in self._waiting:
                replies.append(self._courier.stray(reply))
                continue
            _, errand = self._waiting.pop(id_)
            if (unpacked := self._courier.unpack(errand, reply)) is not None:
                replies.append(unpacked)
            elif errand.is_parked:
                self._waiting[id_] = "", errand
            else:
                again[id_] = errand
        return replies + self._resend(again)

    def _is_parked(self, id_: str) -> bool:
        return id_ in self._waiting and self._waiting[id_][1].is_parked

    def _resume(self, ids: list[str]) -> list[Message]:
        parked = {id_: self._waiting.pop(id_)[1] for id_ in ids if self._is_parked(id_)}
        self._courier.broker.settle(list(parked.values()))
        return self._resend(parked)

    def _resend(self, again: dict[str, Errand]) -> list[Message]:
        """Return an error reply for each errand that could not be sent."""
        replies = []
        new_ids = self._push(list(again.values()))[1] if again else []
        for (id_, errand), new_id in zip(again.items(), new_ids, strict=True):
            if new_id:
                self._waiting[id_] = new_id, errand
            else:
                replies.append(self._courier.refuse(errand, f"could not resend to {errand.node}"))
        return replies

    def _end_exchange(self) -> None:
        self._round_is_over = True
        self._ledger.report()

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
