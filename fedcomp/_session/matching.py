"""Decides which model a message continues, where an app sends several under one record's name."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import sample, stride_for
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._downlink.publisher import Publisher
from fedcomp._tuning import MATCH

from .model import TrackedModel
from .wire import MOST_SLOTS

# A few values of each of a model's largest tensors, by name and shape.
_Fingerprint: TypeAlias = dict[tuple[str, Shape], Array]
_TENSORS, _VALUES = 8, 256
_MOST_FINGERPRINTS = 256
# One record's models may take this many bytes together, or as many as it has slots if that is more.
_MOST_BYTES = 2**31
# When there is no room, a model that has not been used for this many batches gives up its place.
_IDLE_BATCHES = 256


class Group(NamedTuple):
    """A model, the nodes that get it in one batch, and what their messages ask."""

    model: Mapping[str, Array]
    nodes: Collection[int]
    actions: Collection[str] = ("",)
    is_trained: bool = True


class Users(NamedTuple):
    """The nodes that hold a model, and the actions under which it has been sent."""

    nodes: set[int]
    actions: set[str]


@dataclass
class _Use:
    """A tracked model's latest fingerprint and batch, its memory, and who has been sent it."""

    fingerprint: _Fingerprint
    batch: int = 0
    nbytes: int = 0
    nodes: set[int] = field(default_factory=set)
    actions: set[str] = field(default_factory=set)


class Matcher:
    """A model continues the nearest of those that its nodes hold or that were sent lately.

    One model may move any distance in a round, so a jump by itself proves nothing. It is another
    model if the nearest is taken in the same batch, if it jumps back to an earlier one, or if it is
    far away and comes under a new action. So is one that is only evaluated, by nodes that each
    train their own.
    """

    def __init__(self, key: str, seed: int = 0) -> None:
        self._key, self._seed = key, seed
        self._uses: OrderedDict[TrackedModel, _Use] = OrderedDict()  # The latest is last.
        self._held: dict[tuple[int, int], TrackedModel] = {}  # By node and slot.
        self._earlier: deque[_Fingerprint] = deque(maxlen=_MOST_FINGERPRINTS)
        self._batch = self._slots = self._nbytes = 0

    def match(self, groups: Sequence[Group]) -> list[TrackedModel]:
        """Return a different model for each group. The largest groups choose first.

        A group that finds no room gets one for this batch alone, and so a first download.
        """
        self._batch += 1
        lately = [model for model, _ in zip(reversed(self._uses), range(MOST_SLOTS), strict=False)]
        fingerprints = [_fingerprint(group.model) for group in groups]
        chosen: dict[int, TrackedModel] = {}
        for i in sorted(range(len(groups)), key=lambda i: -len(groups[i].nodes)):
            chosen[i] = self._choose(groups[i], fingerprints[i], lately)
            lately = lately or list(self._uses)
        for i, model in chosen.items():
            if model in self._uses:
                self._note_use(model, groups[i], fingerprints[i])
        return [chosen[i] for i in range(len(groups))]

    def models(self) -> list[tuple[TrackedModel, Users]]:
        """Return those that are tracked, with the latest last."""
        return [(model, Users(use.nodes, use.actions)) for model, use in self._uses.items()]

    def restore(self, model: TrackedModel, users: Users) -> None:
        """Track one of the :meth:`models` of an earlier process."""
        assert model.last
        group = Group(model.last.exact, users.nodes, users.actions)
        fingerprint, self._slots = _fingerprint(group.model), max(self._slots, model.slot + 1)
        self._uses[model] = _Use(fingerprint)
        self._note_use(model, group, fingerprint)

    def _choose(
        self, group: Group, fingerprint: _Fingerprint, lately: list[TrackedModel]
    ) -> TrackedModel:
        places = ((node, slot) for node in group.nodes for slot in range(self._used_slots))
        own = dict.fromkeys(filter(None, map(self._held.get, places)))
        candidates = [model for model in (*own, *lately) if model in self._uses]
        if not candidates:
            return self._admit(self._new_model(), group, fingerprint)
        distances = [_distance(fingerprint, self._uses[model].fingerprint) for model in candidates]
        # Leaving a model of their own costs the nodes a download, so another must be far nearer.
        handicaps = [1 if model in own else MATCH.nearer for model in candidates]
        best = int(np.argmin(np.multiply(distances, handicaps)))
        nearest, distance = candidates[best], distances[best]
        use, is_far = self._uses[nearest], distance > MATCH.far
        if use.batch == self._batch:
            other = self._new_model() if is_far else nearest.fork(nearest.slot)
            return self._admit(other, group, fingerprint)
        if is_far and use.actions.isdisjoint(group.actions):
            return self._admit(self._new_model(), group, fingerprint)
        if not group.is_trained and self._would_displace_most(nearest, group):
            return self._admit(nearest.fork(self._new_slot()), group, fingerprint)
        if nearest.is_interrupted:  # A checkpoint may well be one of its own earlier models.
            self._earlier.clear()
        if distance > MATCH.same and self._has_come_back(fingerprint, distance):
            # Nodes that go back and forth need to keep both.
            slot = self._new_slot() if nearest in own else nearest.slot
            return self._admit(nearest.fork(slot), group, fingerprint)
        if distance > MATCH.same:
            self._earlier.append(use.fingerprint)
        use.batch = self._batch
        return nearest

    def _would_displace_most(self, model: TrackedModel, group: Group) -> bool:
        held = [self._held.get((node, model.slot), model) for node in group.nodes]
        return len(set(held)) > 2 and 2 * held.count(model) < len(held)

    def _has_come_back(self, fingerprint: _Fingerprint, distance: float) -> bool:
        sums = (itertools.accumulate(_terms(fingerprint, old)) for old in self._earlier)
        # Most are ruled out by their first tensor.
        return any(all(MATCH.nearer * part < distance for part in each) for each in sums)

    @property
    def _used_slots(self) -> int:
        return min(self._slots, MOST_SLOTS)

    def _new_slot(self) -> int:
        """The last slot is shared."""
        self._slots += 1
        return self._used_slots - 1

    def _new_model(self) -> TrackedModel:
        return TrackedModel(self._key, self._new_slot(), Publisher(self._seed))

    def _admit(self, model: TrackedModel, group: Group, fingerprint: _Fingerprint) -> TrackedModel:
        nbytes = model.most_bytes(group.model)
        while self._nbytes + nbytes > max(_MOST_BYTES, MOST_SLOTS * nbytes):
            oldest = next(iter(self._uses))
            if self._uses[oldest].batch > self._batch - _IDLE_BATCHES:
                return TrackedModel(self._key, model.slot, Publisher(self._seed))
            self._forget(oldest)
        self._uses[model] = _Use(fingerprint, self._batch, nbytes)
        self._nbytes += nbytes
        return model

    def _note_use(self, model: TrackedModel, group: Group, fingerprint: _Fingerprint) -> None:
        use, nbytes = self._uses[model], model.most_bytes(group.model)
        self._nbytes += nbytes - use.nbytes
        use.fingerprint, use.nbytes = fingerprint, nbytes
        use.actions.update(group.actions)
        self._uses.move_to_end(model)
        for node in set(group.nodes) - use.nodes:
            if left := self._held.get((node, model.slot)):
                self._uses[left].nodes.remove(node)
                if not self._uses[left].nodes and self._uses[left].batch < self._batch:
                    self._forget(left)
            self._held[node, model.slot] = model
            use.nodes.add(node)

    def _forget(self, model: TrackedModel) -> None:
        use = self._uses.pop(model)
        self._nbytes -= use.nbytes
        for node in use.nodes:
            del self._held[node, model.slot]


def _fingerprint(model: Mapping[str, Array]) -> _Fingerprint:
    floats = [name for name, x in model.items() if tensors.is_float(x.dtype) and x.size]
    found = {}
    for name in sorted(floats, key=lambda name: -model[name].size)[:_TENSORS]:
        values = sample(model[name], stride_for(model[name].shape, _VALUES))
        found[name, model[name].shape] = np.nan_to_num(values, posinf=0, neginf=0).clip(
            -1e150, 1e150
        )
    return found


def _distance(a: _Fingerprint, b: _Fingerprint) -> float:
    """Return the mean relative distance between entries. A tensor that one lacks is at 1."""
    return sum(_terms(a, b))


def _terms(a: _Fingerprint, b: _Fingerprint) -> Iterator[float]:
    count = max(len(a.keys() | b.keys()), 1)
    yield len(a.keys() ^ b.keys()) / count
    for key in filter(b.__contains__, a):
        sizes = abs(a[key]) + abs(b[key])
        yield float(np.mean(abs(a[key] - b[key]) / np.where(sizes > 0, sizes, 1))) / count
