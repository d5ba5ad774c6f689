"""Keeps a run's traffic by round, and reports it."""

from logging import INFO, WARNING

from flwr.common import log

from fedcomp._sync.budget import Budget
from fedcomp._sync.traffic import RunTraffic, Traffic
from fedcomp._words import format_bytes

from .journal import Journal

# For a run that does not say when it ends.
_ROUNDS_TO_CHECK_RATIO = 30, 100, 1000


class Ledger:
    """The bytes so far, and the budget that they are held to, if there is one."""

    def __init__(self, ratio: float | None, planned_rounds: int | None = None) -> None:
        self.traffic, self.journal = RunTraffic(), Journal()
        self.budget = Budget(ratio, planned_rounds) if ratio else None
        self._planned_rounds, self._unreported = planned_rounds, False

    def open_round(self) -> None:
        self.report()
        if self.budget and self.traffic.rounds:
            self.budget.advance(self.traffic.rounds)
        if not self._planned_rounds and len(self.traffic.rounds) in _ROUNDS_TO_CHECK_RATIO:
            self.check_ratio()
        self.traffic.rounds.append(Traffic())

    def add(self, round_index: int, node: int, **amounts: int) -> None:
        self._unreported = True
        for tally in self.traffic, self.traffic.rounds[round_index], self.journal.client(node):
            for name, amount in amounts.items():
                setattr(tally, name, getattr(tally, name) + amount)

    def report(self) -> None:
        """Log the current round's figures, if anything has moved since the last line."""
        if self._unreported:
            self._unreported = False
            latest = self.traffic.rounds[-1]
            log(
                INFO,
                "fedcomp: round %d: %s up, %s down, %.1fx fewer bytes in total (%.1fx so far)",
                len(self.traffic.rounds),
                format_bytes(latest.bytes_up),
                format_bytes(latest.bytes_down),
                latest.ratio,
                self.traffic.ratio,
            )

    def check_ratio(self) -> None:
        if self.budget and (miss := self.budget.miss(self.traffic)):
            log(WARNING, "fedcomp: %s", miss)
