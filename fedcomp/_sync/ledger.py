"""Keeps a run's traffic by round, and logs it."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from fedcomp._formatting import format_bytes
from fedcomp._rate.traffic import RunTraffic

from . import log
from .journal import Journal


class Ledger:
    """The bytes so far, the journal that says where they went, and the ``seconds`` by round."""

    def __init__(self) -> None:
        self.traffic, self.journal = RunTraffic(), Journal()
        self.seconds: dict[int, float] = defaultdict(float)
        self._unlogged = False
        self._warned_of: set[str] = set()

    def is_first(self, subject: str) -> bool:
        """Whether this is the run's first occasion to warn of a subject."""
        is_new = subject not in self._warned_of
        self._warned_of.add(subject)
        return is_new

    @property
    def round_index(self) -> int:
        return len(self.traffic.rounds) - 1

    def add(self, round_index: int, node: int, **amounts: int) -> None:
        self._unlogged = True
        for tally in self.traffic, self.traffic.rounds[round_index], self.journal.client(node):
            for name, amount in amounts.items():
                setattr(tally, name, getattr(tally, name) + amount)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        """Count what is done within as fedcomp's time on the server."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[self.round_index] += time.perf_counter() - start

    def log_round(self) -> None:
        """Log the current round's figures, if anything has moved since the last line."""
        if self._unlogged:
            self._unlogged = False
            latest = self.traffic.rounds[-1]
            log.info(
                f"round {len(self.traffic.rounds)}: {format_bytes(latest.bytes_up)} up, "
                f"{format_bytes(latest.bytes_down)} down, {latest.saving:.1f}x fewer bytes in "
                f"total ({self.traffic.saving:.1f}x so far)"
            )
