"""What the server keeps in ``state_dir``, so that another process can go on with its run.

The user saves the model. This saves what clients hold, what the controller has measured, and the
ledger. The user's model is always rounded afresh, so nothing here can change it.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

import fedcomp
from fedcomp import _log as log
from fedcomp._arrays.tensors import Array
from fedcomp._control.saved import SavedController, restored_controller, saved_controller
from fedcomp._control.traits import Aggregation, StrategyTraits
from fedcomp._downlink.message import ModelDelta, write_delta
from fedcomp._downlink.publication import Inventory, Publication
from fedcomp._downlink.publisher import Publisher
from fedcomp._telemetry.ledger import Event, Layer, Ledger, Spent
from fedcomp._traffic import Traffic
from fedcomp._wire.envelope import PROTOCOL_VERSION, Kind, seal, unseal

from .matching import Matcher, Users
from .model import TrackedModel
from .state_folder import StateFolder


class Progress(msgspec.Struct):
    """What a session has learnt, beside its models and its ledger.

    Attributes
    ----------
    batches
        How many it has sent, so that no seed is used twice.
    readers
        What has been seen to read the replies.
    budget
        The ``vars`` of the one for a fixed ratio, if there is one.
    """

    batches: int
    traits: StrategyTraits
    readers: Aggregation | None
    budget: dict[str, Any]


class Saved(NamedTuple):
    progress: Progress
    matchers: dict[str, Matcher]

    def is_continued_by(self, channel: str, model: Mapping[str, Array]) -> bool:
        """Whether this is one of the models of a record, a few rounds earlier or later."""
        tracked = self.matchers[channel].models() if channel in self.matchers else []
        return any(found.controller.is_continued_by(model) for found, _ in tracked)


@dataclass
class _Chain:
    """Downloads as a client would get them that never misses a round: a whole one, and changes.

    ``spent`` is the bytes of the changes, and ``digest`` that of the version at the end.
    """

    pieces: list[str]
    whole_bytes: int
    digest: bytes
    spent: int = 0


class _Model(msgspec.Struct):
    key: str
    slot: int
    chains: list[_Chain]
    controller: str
    nodes: list[str]
    actions: list[str]


class _Ledger(msgspec.Struct):
    """Each list has the names of pieces."""

    rounds: list[str]
    clients: list[str]
    layers: list[str]
    events: list[str]
    metrics: list[str]
    spent: dict[Spent, int]
    event_counts: dict[str, int]
    started: str | None


class _Release(msgspec.Struct):
    release: str


class _Index(_Release):
    resume_key: bytes
    progress: Progress
    models: list[_Model]
    ledger: _Ledger


@dataclass
class StateDir:
    """Neither loading nor saving ever ends a run.

    ``resume_key`` is a secret of the folder's runs, under which nodes keep their models.
    """

    path: Path
    resume_key: bytes = field(default_factory=lambda: secrets.token_bytes(8))

    def __post_init__(self) -> None:
        self._folder, self._has_failed = StateFolder(self.path), False
        self._chains: dict[TrackedModel, list[_Chain]] = {}

    def load(self, ledger: Ledger, seed: int) -> Saved | None:
        """Return what was saved, if it can be used. ``ledger`` then has the totals so far."""
        try:
            if self._folder.is_empty:
                return None
            data = self._folder.index()
            if (found := msgspec.msgpack.decode(data, type=_Release).release) != _release():
                raise ValueError(f"fedcomp {found} wrote it, and this is {_release()}")
            index = msgspec.msgpack.decode(data, type=_Index)
            matchers = {model.key: Matcher(model.key, seed) for model in index.models}
            for model in index.models:
                users = Users(set(self._folder.get_list(model.nodes, int)), set(model.actions))
                tracked = self._load_model(model, seed + index.progress.batches)
                matchers[model.key].restore(tracked, users)
            ledger.take_over(self._load_ledger(index.ledger))
        except Exception as error:  # It is only a cache, whatever has happened to it.
            self.give_up(f"cannot be used ({error})")
            return None
        self.resume_key = index.resume_key
        return Saved(index.progress, matchers)

    def give_up(self, reason: str) -> None:
        log.warn(
            f"the state in {self.path} {reason}. It is replaced, and each node downloads the "
            "whole model once"
        )
        self._folder, self._chains = StateFolder(self.path), {}

    def save(self, saved: Saved, ledger: Ledger, *, is_final: bool) -> None:
        """The last save of a run also has the latest round's samples, which are large."""
        try:
            tracked = [item for matcher in saved.matchers.values() for item in matcher.models()]
            models = {x: self._save_model(x, users, is_final=is_final) for x, users in tracked}
            totals = self._save_ledger(ledger)
            index = _Index(_release(), self.resume_key, saved.progress, [*models.values()], totals)
            self._folder.commit(msgspec.msgpack.encode(index))
            self._chains = {x: model.chains for x, model in models.items()}
        except (OSError, ValueError) as error:
            if not self._has_failed:
                log.warn(
                    f"the state could not be saved in {self.path} ({error}). The run goes on, but "
                    "resuming it may cost a whole download"
                )
            self._has_failed = True

    def _save_model(self, model: TrackedModel, users: Users, *, is_final: bool) -> _Model:
        assert model.last
        chains = self._extended(self._chains.get(model, []), model.last)
        self._folder.keep([name for chain in chains for name in chain.pieces])
        controller = saved_controller(model.controller, model.last.plan, with_probes=is_final)
        return _Model(
            model.key,
            model.slot,
            chains,
            self._folder.put(msgspec.msgpack.encode(controller)),
            self._folder.put_list(sorted(users.nodes)),
            sorted(users.actions),
        )

    def _extended(self, chains: list[_Chain], last: Publication) -> list[_Chain]:
        """A new chain begins once the changes outweigh a whole download. The one before it stays,
        for the nodes that are some rounds behind.
        """
        if chains and last.versions_since(chains[-1].digest) is None:
            chains = []
        if chains and (chain := chains[-1]).digest != last.digest:
            data = _download(last, chain.digest)
            pieces, spent = [*chain.pieces, self._folder.put(data)], chain.spent + len(data)
            chains = [*chains[:-1], _Chain(pieces, chain.whole_bytes, last.digest, spent)]
        if not chains or chains[-1].spent > chains[-1].whole_bytes:
            data = _download(last, None)
            chains = [*chains[-1:], _Chain([self._folder.put(data)], len(data), last.digest)]
        return chains

    def _load_model(self, saved: _Model, seed: int) -> TrackedModel:
        names = [name for i, chain in enumerate(saved.chains) for name in chain.pieces[i > 0 :]]
        for chain in saved.chains[1:]:
            self._folder.get(chain.pieces[0])  # It will be needed after the next restart.
        deltas = (unseal(self._folder.get(name), Kind.DOWNLOAD, ModelDelta) for name in names)
        publisher = Publisher.replaying(deltas, seed)
        assert publisher.last
        found = msgspec.msgpack.decode(self._folder.get(saved.controller), type=SavedController)
        controller = restored_controller(found, publisher.last)
        model = TrackedModel(saved.key, saved.slot, publisher, controller, is_interrupted=True)
        self._chains[model] = saved.chains
        return model

    def _save_ledger(self, ledger: Ledger) -> _Ledger:
        rounds = [(x, ledger.seconds.get(i, 0)) for i, x in enumerate(ledger.traffic.rounds)]
        clients = [(n, ledger.partitions.get(n), tally) for n, tally in ledger.clients.items()]
        layers = [(key, *item) for key, named in ledger.layers.items() for item in named.items()]
        metrics = sorted((*x, *key) for key, found in ledger.metrics.items() for x in found.items())
        lists: tuple[Sequence[Any], ...] = rounds, clients, layers, ledger.events, metrics
        rounds_, clients_, layers_, events, metrics_ = map(self._folder.put_list, lists)
        spent, counts = dict(ledger.spent), dict(ledger.event_counts)
        return _Ledger(rounds_, clients_, layers_, events, metrics_, spent, counts, ledger.started)

    def _load_ledger(self, saved: _Ledger) -> Ledger:
        ledger, read = Ledger(), self._folder.get_list
        for tally, seconds in read(saved.rounds, tuple[Traffic, float]):
            ledger.traffic.append(tally)
            ledger.seconds[ledger.round_index] = seconds
        if ledger.traffic.rounds and not ledger.traffic.rounds[-1].bytes_down:
            ledger.seconds.pop(ledger.round_index)  # It was saved as it began, and never ended.
            ledger.traffic.rounds.pop()
        for node, name, tally in read(saved.clients, tuple[int | None, str | None, Traffic]):
            ledger.clients[node] = tally
            ledger.partitions |= {node: name} if name else {}
        for key, tensor, layer in read(saved.layers, tuple[str, str, Layer]):
            ledger.layers[key][tensor] = layer
        for number, value, source, metric in read(saved.metrics, tuple[int, float, str, str]):
            ledger.metrics.setdefault((source, metric), {})[number] = value
        ledger.events += read(saved.events, Event)
        ledger.started = saved.started
        ledger.spent.update(saved.spent)
        ledger.event_counts.update(saved.event_counts)
        return ledger


def _release() -> str:
    return f"{fedcomp.__version__} (protocol {PROTOCOL_VERSION})"


def _download(publication: Publication, base: bytes | None) -> bytes:
    return seal(Kind.DOWNLOAD, write_delta(publication, Inventory(base))[0])
