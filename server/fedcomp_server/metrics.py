"""Collects a user's metrics for the report, from wherever each of Flower's APIs puts them."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

from flwr.server import History

from fedcomp._telemetry.ledger import Ledger

ON_SERVER, ON_CLIENTS, IN_TRAINING = "server evaluation", "client evaluation", "training"

_MOST_SERIES = 1000


class Metrics:
    """Keeps only numbers. Nothing that metrics hold may end a run."""

    def __init__(self, ledger: Ledger | None = None) -> None:
        self._ledger = ledger or Ledger()
        self._followed: object = None

    @property
    def series(self) -> dict[tuple[str, str], dict[int, float]]:
        """By source and name: the value after each round, counted over all starts."""
        return self._ledger.metrics

    def follow(self, found: object) -> None:
        """Watch the Result or History that Flower fills as a run goes on."""
        self.refresh()
        self._followed = found

    def go_on(self) -> None:
        """Count the next rounds from the last one that has a value."""
        self._ledger.rounds_before = max(map(max, self.series.values()), default=0)

    def is_following(self, found: object) -> bool:
        return self._followed is found

    def refresh(self) -> None:
        if isinstance(self._followed, History):
            self.note_history(self._followed)
        else:
            self.note_result(self._followed)

    def note(self, source: str, server_round: int, metrics: object) -> None:
        for key, value in metrics.items() if isinstance(metrics, Mapping) else ():
            for i, item in enumerate(value) if isinstance(value, list) else [(None, value)]:
                name = source, f"{key}" if i is None else f"{key}[{i}]"
                has_room = name in self.series or len(self.series) < _MOST_SERIES
                if has_room and (number := _number(item)) is not None:
                    points = self.series.setdefault(name, {})
                    points[self._ledger.rounds_before + server_round] = number

    def note_result(self, result: object) -> None:
        """Take what a strategy's ``start`` returned."""
        for source, attribute in (
            (ON_SERVER, "evaluate_metrics_serverapp"),
            (ON_CLIENTS, "evaluate_metrics_clientapp"),
            (IN_TRAINING, "train_metrics_clientapp"),
        ):
            for server_round, metrics in (getattr(result, attribute, None) or {}).items():
                self.note(source, server_round, metrics)

    def note_evaluation(self, source: str, server_round: int, outcome: Any) -> None:
        """Take a legacy strategy's loss and metrics, or its None."""
        for metrics in ({"loss": outcome[0]}, outcome[1]) if outcome else ():
            self.note(source, server_round, metrics)

    def note_history(self, history: History) -> None:
        sources: dict[str, Mapping[str, Any]] = {
            ON_SERVER: {"loss": history.losses_centralized, **history.metrics_centralized},
            ON_CLIENTS: {"loss": history.losses_distributed, **history.metrics_distributed},
            IN_TRAINING: history.metrics_distributed_fit,
        }
        for source, named in sources.items():
            for name, points in named.items():
                for server_round, value in points:
                    self.note(source, server_round, {name: value})


def _number(value: object) -> float | None:
    """A loss often arrives as a NumPy or torch scalar."""
    try:
        if not isinstance(value, numbers.Real) and hasattr(value, "item"):
            value = value.item()
        return float(value) if isinstance(value, numbers.Real) else None
    except OverflowError:
        return math.inf
    except (ValueError, RuntimeError, TypeError):
        return None
