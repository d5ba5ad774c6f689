"""Runs the real protocol on a sample of a model, with a stand-in for training, to count bytes.

Each update has the magnitudes of the user's one. A part of its signs lasts and the rest are drawn
afresh, and it undoes a usual share of the download's rounding, which is what steers the presets.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.sampling import weighted_median
from fedcomp._arrays.tensors import Array
from fedcomp._session.client import ClientSession, Missed, Received
from fedcomp._session.client_state import ClientState, Section
from fedcomp._session.config import Config
from fedcomp._session.exchange import Exchange
from fedcomp._session.messages import Done, Instruction, Record, Reply, Task
from fedcomp._session.server import ServerSession
from fedcomp._session.state_container import Buffer
from fedcomp._tuning import CONTENT

# Long and short tensors are sampled apart: this many of each, with about this many values in all.
_TENSORS, _VALUES = 8, 2**18
_LASTING_SHARE = 0.4
# Stiffness follows the learning rate: it is about this share of an update's size over the weights'.
_STIFFNESS = 0.03
_ROUNDS_TO_HALVE = 20  # Updates shrink as a run goes on.


class Sample(NamedTuple):
    """A tensor's values and update, and how many of the model's tensors its bytes stand for."""

    values: Array
    update: Array
    weight: float


class Exchanged(NamedTuple):
    """One client's bytes in one round, for the whole model."""

    round: int
    is_first: bool
    up: float
    down: float


def must_be_exact(x: Array) -> bool:
    return x.size <= 1 or not tensors.can_round(x)


def is_short(x: Array) -> bool:
    """Whether its shape keeps it from being a weight."""
    return x.size < CONTENT.smallest_weight or lines.is_vector(x.shape)


def sample_of(model: Mapping[str, Array], update: Mapping[str, Array]) -> list[Sample]:
    """Tensors are drawn in proportion to their size. Those that travel exactly are left out."""
    rng, found = np.random.default_rng(0), []
    floats = [n for n, x in model.items() if not must_be_exact(x) and tensors.can_round(update[n])]
    for are_short in False, True:
        names = [name for name in floats if is_short(model[name]) == are_short]
        # Ordered by how much of each moves, evenly spaced picks cover every kind of tensor.
        names.sort(key=lambda name: _moving_share(update[name]))
        ends = np.cumsum([model[name].size for name in names])
        shares = {name: float(model[name].size) for name in names}
        if len(names) > _TENSORS:
            shares = defaultdict(float)
            for at in np.searchsorted(ends, (np.arange(_TENSORS) + 0.5) / _TENSORS * ends[-1]):
                shares[names[at]] += ends[-1] / _TENSORS
        for name, values in shares.items():
            size = max(_VALUES * values / ends[-1], _VALUES / _TENSORS)
            x, change = (
                tensors.cast(y, tensors.FLOAT32) for y in _cut(model[name], update[name], size, rng)
            )
            found.append(Sample(x, change, values / x.size))
    return found


def rehearse(
    samples: Sequence[Sample],
    config: Config,
    rounds: int,
    cohort: int,
    clients: int,
    *,
    norm: float | None,
) -> list[Exchanged]:
    """Clients are told to clip if there is a ``norm``."""
    logging.disable(logging.WARNING)
    try:
        return _Rehearsal(samples, config, norm).run(rounds, cohort, clients)
    finally:
        logging.disable(logging.NOTSET)


def _moving_share(update: Array) -> float:
    magnitudes = abs(update.reshape(-1)[:: update.size // 4099 + 1].astype(float))
    return float(magnitudes.mean() ** 2 / ((magnitudes**2).mean() or 1))


def _cut(x: Array, update: Array, size: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Keep random rows and columns of the first two axes."""
    for axis in range(min(x.ndim, 2)):
        excess = x.size / size
        share = 1 / (excess**0.5 if axis == 0 and x.ndim > 1 else excess)
        if share < 1:
            kept = np.sort(rng.permutation(x.shape[axis])[: max(round(share * x.shape[axis]), 1)])
            x, update = x.take(kept, axis), update.take(kept, axis)
    return x, update


class _Storage(dict[tuple[Section, str], bytes]):
    def read(self, section: Section, name: str) -> Buffer | None:
        return self.get((section, name))

    def find(self, resume_key: bytes, digests: Sequence[bytes]) -> None:
        """A rehearsal has no earlier run."""

    def write(
        self, section: Section, name: str, pieces: Sequence[Buffer], label: object = None
    ) -> None:
        self[section, name] = b"".join(pieces)

    def remove(self, section: Section, name: str) -> None:
        self.pop((section, name), None)


class _Rehearsal:
    def __init__(self, samples: Sequence[Sample], config: Config, norm: float | None) -> None:
        self._samples, self._norm = {str(i): x for i, x in enumerate(samples)}, norm
        self._session, self._rng = ServerSession(config), np.random.default_rng(0)
        self._session.ledger.is_private = False  # These clients are made up, and we need the rows.
        self._model = {name: sample.values for name, sample in self._samples.items()}
        paces = [np.std(x.update) / (np.std(x.values + x.update) or 1) for x in samples]
        pace = weighted_median(paces, [round(x.weight * x.values.size) for x in samples])
        self._stiffness, self._size = np.float32(min(_STIFFNESS * pace, 0.005)), np.float32(1)
        self._storages: dict[int, _Storage] = defaultdict(_Storage)

    def run(self, rounds: int, cohort: int, clients: int) -> list[Exchanged]:
        found = []
        for number in range(rounds):
            self._size = np.float32(1 / (1 + number / _ROUNDS_TO_HALVE))
            records = {"": Record.of(self._model)}
            mean = {name: np.zeros_like(x) for name, x in self._model.items()}
            nodes = self._rng.choice(clients, cohort, replace=False).tolist()
            asked = [Instruction(n, Task.TRAIN, records, self._norm) for n in nodes]
            for node, exchange in zip(nodes, self._session.open(asked), strict=True):
                is_first, before = node not in self._storages, self._bytes()
                for name, tensor in self._answer(exchange, node).records[""].items():
                    mean[name] += tensor.decode() / np.float32(cohort)
                found.append(Exchanged(number, is_first, *(self._bytes() - before)))
            self._session.note_answer()
            self._model = mean
        return found

    def _bytes(self) -> Array:
        layers = self._session.ledger.layers[""]
        counts = [(layers[name].bytes_up, layers[name].bytes_down) for name in self._samples]
        return np.asarray([sample.weight for sample in self._samples.values()] @ np.array(counts))

    def _answer(self, exchange: Exchange, node: int) -> Done:
        outcome = None
        while not isinstance(outcome, Done):
            client = ClientSession(ClientState(self._storages[node], run_id=1), node)
            received = client.receive(exchange.next_attempt().payloads)
            if isinstance(received, Missed):
                outcome = exchange.step(Reply(miss=received.payload))
                continue
            assert isinstance(received, Received)
            trained = {
                name: self._trained(name, x.values()) for name, x in received.models[""].items()
            }
            outcome = exchange.step(Reply(client.reply({"": trained}, {})))
            assert isinstance(outcome, Done), outcome
        return outcome

    def _trained(self, name: str, x: Array) -> Array:
        update = self._samples[name].update
        signs = self._rng.integers(2, size=x.shape, dtype=np.int8) * 2 - 1
        fresh = np.float32((1 - _LASTING_SHARE**2) ** 0.5) * signs + np.float32(_LASTING_SHARE)
        undone = self._stiffness * (x - self._model[name]) * (update != 0)
        return np.asarray(x + self._size * (update * fresh - undone))
