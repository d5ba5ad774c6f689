"""What a run's report needs beyond its totals. Its size is bounded, but for a row a round."""

import enum
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedcomp._compressors.base import Compressor
from fedcomp._formatting import printable
from fedcomp._rate.traffic import Traffic

from .lattice import EXACT, LatticeTensor, Uniform, Version

_MOST_CLIENTS = 100_000
_MOST_EVENTS = 10_000
_LONGEST_DETAIL = 300


class Spent(enum.Enum):
    """Causes of bytes that a user may be able to remove."""

    FIRST_DOWNLOADS = enum.auto()
    ON_A_RANDOM_START = enum.auto()  # The part of those that no client could have had already.
    FRAMING = enum.auto()
    WITHOUT_MOD = enum.auto()
    OLDER_CLIENTS = enum.auto()
    QUERIES = enum.auto()
    OTHER_RECORDS = enum.auto()


@dataclass
class Layer:
    """One tensor of one record. ``step`` is that of its latest download, if it is on a lattice."""

    values: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    step: float | None = None
    is_exact: bool = False


class Steps(NamedTuple):
    """A record's uplink in one round, and the downlink's step for its largest rounded tensor."""

    uplink: Compressor | None
    downlink: float | None


class Event(NamedTuple):
    round: int
    node: int
    kind: str
    detail: str


@dataclass
class Journal:
    # Nodes beyond the limit share the key None.
    clients: dict[int | None, Traffic] = field(default_factory=dict)
    layers: dict[str, dict[str, Layer]] = field(default_factory=lambda: defaultdict(dict))
    steps: dict[int, dict[str, Steps]] = field(default_factory=lambda: defaultdict(dict))
    events: list[Event] = field(default_factory=list)
    event_counts: Counter[str] = field(default_factory=Counter)
    spent: Counter[Spent] = field(default_factory=Counter)

    def client(self, node: int) -> Traffic:
        key = node if node in self.clients or len(self.clients) < _MOST_CLIENTS else None
        return self.clients.setdefault(key, Traffic())

    def note_steps(
        self, round_index: int, record: str, version: Version, uplink: Compressor | None
    ) -> None:
        rounded = []
        for name, held in version.items():
            layer = self.layers[record].setdefault(name, Layer())
            layer.values, layer.step = (
                held.tensor_spec.size,
                _step(held),
            )
            layer.is_exact = held.lattice == EXACT
            rounded += [layer] if layer.step else []
        if uplink or record not in self.steps[round_index]:  # Training speaks for its round.
            largest = max(rounded, key=lambda layer: layer.values, default=Layer())
            self.steps[round_index][record] = Steps(uplink, largest.step)

    def note_costs(self, record: str, direction: str, costs: Mapping[str, int]) -> None:
        """Names that the server never sent get no row, since a client could invent any number."""
        for name, cost in costs.items():
            if layer := self.layers[record].get(name):
                setattr(layer, direction, getattr(layer, direction) + cost)

    def note_event(self, round_index: int, node: int, kind: str, detail: str = "") -> None:
        self.event_counts[kind] += 1
        if len(self.events) < _MOST_EVENTS:
            text = printable(detail[:_LONGEST_DETAIL])
            self.events.append(Event(round_index + 1, node, kind, text))


def _step(held: LatticeTensor) -> float | None:
    return held.lattice.step if isinstance(held.lattice, Uniform) else None
