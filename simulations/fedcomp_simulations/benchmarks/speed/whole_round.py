"""A whole round of FedAvg, plain and compressed, without its training and its network."""

import contextlib
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeAlias

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._control.plan import Setting
from fedcomp._session.config import Config
from fedcomp.testing import Federation
from fedcomp.testing._flower_internals import Objects, deflate, inflate
from fedcomp_kernels import parallel
from fedcomp_server.run import Run

from . import checks
from .checks import row
from .shapes import Shapes
from .synthetic import SyntheticClient

# The bits a value that the default preset spends on gpt-finetune.
UPLINK_BITS, _DOWNLINK_BITS = 0.54, 0.43
# Earlier rounds carry the first download, and settle the steps.
_WARM_UP, _STEADY = 4, 3
# From this many values, a plain round needs no warm-up.
_LARGE = 2**28
# A machine's speed drifts. So for a model whose runs take seconds, the two take turns, and the pair
# with the median ratio is shown.
_PAIRS, _FEW, _MANY = 5, 2**20, 2**25

Around: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]


class Round(NamedTuple):
    """A round's seconds and bytes. A client's figures are the mean over clients."""

    server: float
    server_flower: float
    client: float
    client_flower: float
    bytes_up: float
    bytes_down: float

    def seconds(self, clients: int) -> float:
        return self.server + self.server_flower + clients * (self.client + self.client_flower)


def report(title: str, shapes: Shapes, clients: int, device: str = "cpu") -> Iterator[str]:
    app = SyntheticClient(shapes, device)
    pairs = [
        (
            steady_round(app, clients, compressed=True, around=app.counting_waits),
            steady_round(app, clients, compressed=False),
        )
        for _ in range(_PAIRS if _FEW <= app.size < _MANY else 1)
    ]
    pairs.sort(key=lambda pair: pair[0].seconds(clients) / pair[1].seconds(clients))
    ours, plain = pairs[len(pairs) // 2]
    yield (
        f"A round of {title}: {app.size:,} values in {len(shapes)} tensors, {clients} clients, "
        f"on {device} with {parallel.threads()} host threads, without training"
    )
    yield row("", "plain", "fedcomp", "speed-up")
    lines = {
        "the server": [r.server + r.server_flower for r in (plain, ours)],
        "  without Flower's serialisation": [r.server for r in (plain, ours)],
        "one client": [r.client + r.client_flower for r in (plain, ours)],
        "  without Flower's serialisation ": [r.client for r in (plain, ours)],
        "the server and all clients": [r.seconds(clients) for r in (plain, ours)],
    }
    for label, (before, after) in lines.items():
        yield row(label, f"{before:.3f} s", f"{after:.3f} s", f"{before / after:.2f}x")
    for label, sizes in ("up", (plain[4], ours[4])), ("down", (plain[5], ours[5])):
        yield row(f"bits a value, {label}", *(f"{8 * size / app.size:.2f}" for size in sizes))
    if steady := app.waits[-_STEADY * clients :]:
        yield row("waits for the device in one message, at most", "", str(max(steady)))
    yield f"  {_verdict(plain, ours)}"


def _verdict(plain: Round, ours: Round) -> str:
    """Clients work at the same time, each on a link of its own."""
    added = ours.seconds(1) - plain.seconds(1)
    if added <= 0:
        return "Compression wins on a link of any speed."
    saved = plain.bytes_up + plain.bytes_down - ours.bytes_up - ours.bytes_down
    return f"Compression wins where a client's link is under {8e-6 * saved / added:,.0f} Mbit/s."


def steady_round(
    client: SyntheticClient,
    clients: int,
    *,
    compressed: bool,
    around: Around = contextlib.nullcontext,
) -> Round:
    """Return each figure's median over the steady rounds. Each message is handled in ``around``."""
    clock, rounds = _Clock(), []
    app = ClientApp(mods=[fedcomp.compression_mod] if compressed else [])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client.load(message.content.array_records["arrays"], compressed=compressed)
        with clock.of("training"):
            client.train()
        arrays = client.reply(compressed=compressed)
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    grid = _TimedFederation(app, clients, clock, around)

    def end_round(server_round: int, arrays: ArrayRecord) -> None:
        spent = clock.drain()
        each = spent["client"], spent["client_flower"], grid.bytes_up, grid.bytes_down
        rounds.append(Round(spent["server"], spent["server_flower"], *(x / clients for x in each)))
        grid.bytes_up = grid.bytes_down = 0

    warm_up, steady = (_WARM_UP if compressed else 1), _STEADY
    if client.size >= _MANY and not compressed:  # Such a round is long and steady.
        warm_up, steady = int(client.size < _LARGE), 1
    count = warm_up + steady
    last = federate(grid, client.restart(), count, end_round, compressed=compressed)
    checks.require(client.has_learnt(last, count), "the whole round")
    return Round(*map(statistics.median, zip(*rounds[-steady:], strict=True)))


def federate(
    grid: Federation,
    first: ArrayRecord,
    rounds: int,
    end_round: Callable[[int, ArrayRecord], None] | None = None,
    *,
    compressed: bool,
) -> ArrayRecord:
    """Run FedAvg quietly, and return the last model."""
    logging.disable(logging.WARNING)
    try:
        inner = FedAvg(fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
        strategy = _AtFixedRates(inner) if compressed else inner
        return strategy.start(grid, first, rounds, evaluate_fn=end_round).arrays
    finally:
        logging.disable(logging.NOTSET)


@dataclass(frozen=True)
class _FixedRates(Config):
    """The default preset, held to the rates of real training. Random updates would be cheaper."""

    @property
    def fixed_uplink(self) -> Setting:
        return UPLINK_BITS

    @property
    def fixed_downlink(self) -> Setting:
        return _DOWNLINK_BITS


class _AtFixedRates(fedcomp.CompressedStrategy):
    def __init__(self, inner: FedAvg) -> None:
        super().__init__(inner)
        self._run = Run(_FixedRates(*(getattr(self._config, f.name) for f in fields(Config))))


class _Clock:
    """Gives every moment to one account, which is the server's unless it is told otherwise."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._account, self._since = "server", time.perf_counter_ns()

    @contextlib.contextmanager
    def of(self, account: str) -> Iterator[None]:
        before = self._switch(account)
        yield
        self._switch(before)

    def drain(self) -> dict[str, float]:
        self._switch(self._account)
        spent, self._spent = self._spent, Counter()
        return {key: spent[key] / 1e9 for key in Round._fields}

    def _switch(self, account: str) -> str:
        before, now = self._account, time.perf_counter_ns()
        self._spent[before] += now - self._since
        self._account, self._since = account, now
        return before


class _TimedFederation(Federation):
    """Charges serialisation to the side that pays it. A model for many clients is written once."""

    def __init__(self, app: ClientApp, clients: int, clock: _Clock, around: Around) -> None:
        super().__init__(app, clients)
        self._clock, self._around = clock, around

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids: list[str] = []
        sent: Objects = {}
        for message in messages:
            ids.append(next(self._ids))
            with self._clock.of("server_flower"):
                root, sent = deflate(message, ids[-1], sent)
            with self._clock.of("client_flower"):
                received = inflate(root, sent, ids[-1])
                with self._clock.of("idle"), self._around(), self._clock.of("client"):
                    reply = self._handle(received)
                root, answered = deflate(reply, next(self._ids), {})
                del received, reply
            with self._clock.of("server_flower"):
                self._replies[ids[-1]] = inflate(root, answered, next(self._ids))
            self.bytes_down += sum(map(len, sent.values()))
            self.bytes_up += sum(map(len, answered.values()))
        return ids
