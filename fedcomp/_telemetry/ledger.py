"""The one record of a run: its bytes, where they went, and how each tensor travelled."""

import contextlib
import enum
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from fedcomp import _log as log
from fedcomp._arrays.tensors import dtype_name
from fedcomp._control.plan import Reason, Treatment
from fedcomp._downlink.publication import Publication
from fedcomp._formatting import format_bytes, printable
from fedcomp._traffic import RunTraffic, Traffic
from fedcomp._uplink.fields import Base
from fedcomp._uplink.reader import Upload

from .rounds import RoundRows, step_of

# About what Flower adds to a message and its reply, before any HTTP.
FRAMING = 1400

_MOST_CLIENTS = 100_000
_MOST_EVENTS = 10_000
_LONGEST_DETAIL = 300


class Spent(enum.Enum):
    """Causes of bytes that a user may be able to remove."""

    FIRST_DOWNLOADS = enum.auto()
    FRAMING = enum.auto()
    WITHOUT_MOD = enum.auto()
    UNINVITED = enum.auto()
    QUERIES = enum.auto()
    OTHER_RECORDS = enum.auto()


@dataclass
class Layer:
    """One tensor of one record, with the treatment and any step of its latest download."""

    values: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    step: float | None = None
    treatment: Treatment = Treatment.EXACT
    dtype: str = ""


@dataclass
class Undeclared:
    """The weights that a declared mean would have made lossy: their values and bytes so far.

    ``replaced`` counts the values among them that came back as something other than a nudge.
    """

    values: int = 0
    nbytes: int = 0
    replied: int = 0
    replaced: int = 0


class Event(NamedTuple):
    round: int
    node: int
    kind: str
    detail: str


class Ledger:
    """Its size is bounded, but for a row a round.

    If it ``is_private``, it keeps nothing that tells one client's upload or one tensor's from
    another's.

    Attributes
    ----------
    rounds_before
        Those of earlier starts. The app counts its own from 1 again.
    round_began
        When the current round did, on the monotonic clock, until its figures have been given out.
    metrics
        The user's, by source and name: the value after each round.
    partitions
        The ``partition-id`` of each node that has told it.
    checkpoints
        How many of the nodes that were asked have a ``checkpoint=``, and how many have none.
    """

    def __init__(self) -> None:
        self.is_private = self.has_published = False
        self.run_id: int | None = None
        self.started: str | None = None
        self.rounds_before = 0
        self.round_began: float | None = None
        self.metrics: dict[tuple[str, str], dict[int, float]] = {}
        self.partitions: dict[int | None, str] = {}
        self.checkpoints: Counter[bool] = Counter()
        self.recoveries: Counter[int] = Counter()  # By round.
        self.largest_uploads: Counter[int] = Counter()  # The same.
        self.traffic, self.rounds, self.undeclared = RunTraffic(), RoundRows(), Undeclared()
        self.seconds: dict[int, float] = defaultdict(float)
        self.spent: Counter[Spent] = Counter()
        self.clients: dict[int | None, Traffic] = {}  # Nodes beyond the limit share the key None.
        self.layers: dict[str, dict[str, Layer]] = defaultdict(dict)
        self.events: list[Event] = []
        self.event_counts: Counter[str] = Counter()
        self._unlogged = False
        self._warned_of: set[str] = set()

    @property
    def round_index(self) -> int:
        return len(self.traffic.rounds) - 1

    @property
    def messages(self) -> int:
        return self.spent[Spent.FRAMING] // FRAMING

    def start_round(self) -> None:
        self.traffic.rounds.append(Traffic())
        self.round_began = time.monotonic()
        self.started = self.started or datetime.now(UTC).isoformat(timespec="seconds")

    def take_over(self, other: "Ledger") -> None:
        """Go on from another's totals, in place of its own. Users may be holding ``traffic``."""
        vars(self.traffic).update(vars(other.traffic))
        kept = {name: getattr(self, name) for name in ("traffic", "is_private", "run_id")}
        vars(self).update(vars(other), **kept, rounds_before=len(other.traffic.rounds))

    def is_first(self, subject: str) -> bool:
        """Whether this is the run's first occasion to speak of a subject."""
        is_new = subject not in self._warned_of
        self._warned_of.add(subject)
        return is_new

    def add(self, round_index: int, node: int, **amounts: int) -> None:
        self._unlogged = True
        tallies = [self.traffic, self.traffic.rounds[round_index]]
        if not self.is_private:
            key = node if node in self.clients or len(self.clients) < _MOST_CLIENTS else None
            tallies.append(self.clients.setdefault(key, Traffic()))
            largest = max(amounts.get("bytes_up", 0), self.largest_uploads[round_index])
            self.largest_uploads[round_index] = largest
        for tally in tallies:
            for name, amount in amounts.items():
                setattr(tally, name, getattr(tally, name) + amount)

    def note_publication(self, record: str, sent: Publication, *, is_trained: bool) -> None:
        self.has_published = True
        self.rounds.note_plan(self.round_index, record, sent, is_trained=is_trained)
        for name, held in sent.version.items() if not self.is_private else ():
            layer = self.layers[record].setdefault(name, Layer())
            layer.values, layer.step = held.tensor_spec.size, step_of(held)
            layer.treatment = sent.plan.tensors[name].download
            layer.dtype = dtype_name(held.tensor_spec.dtype)

    def note_download(self, record: str, sent: Publication, costs: Mapping[str, int]) -> None:
        for name, cost in costs.items():
            if layer := self.layers[record].get(name):
                layer.bytes_down += cost
            if sent.plan.tensors[name].download_reason is Reason.NO_MEAN:
                self.undeclared.values += sent.exact[name].size
                self.undeclared.nbytes += cost

    def note_upload(self, round_index: int, record: str, sent: Publication, upload: Upload) -> None:
        """Names that the server never sent get no row, since a client could invent any number."""
        for name, cost in upload.costs.items():
            if layer := self.layers[record].get(name):
                layer.bytes_up += cost
            if name in sent.exact and sent.plan.tensors[name].upload_reason is Reason.NO_MEAN:
                size, found = sent.exact[name].size, self.undeclared
                found.values, found.nbytes = found.values + size, found.nbytes + cost
                found.replied += size
                found.replaced += size * (upload.fields[name].base is not Base.SERVER)
        if not self.is_private:
            self.rounds.note_reply(round_index, record, upload.fields)

    def note_partition(self, node: int, partition: str | None) -> None:
        if partition is not None and node in self.clients:
            self.partitions[node] = printable(partition)

    def note_event(self, round_index: int, node: int, kind: str, detail: str = "") -> None:
        self.event_counts[kind] += 1
        self.recoveries[round_index] += 1
        if len(self.events) < _MOST_EVENTS:
            text = printable(detail[:_LONGEST_DETAIL])
            self.events.append(Event(round_index + 1, node, kind, text))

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
