"""A lineage for each client or group that is sent a model of its own, under one cap on memory."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array

from .lineage import Lineage

# One record's lineages may take this many bytes together, or this many times one of them.
_MOST_BYTES, _FEWEST_LINEAGES = 2**31, 8
# When there is no room, one that has not been used for this many batches gives up its place.
_IDLE_BATCHES = 256


class Group(NamedTuple):
    """A model, and the nodes that get it in one batch."""

    model: Mapping[str, Array]
    nodes: Collection[int]


@dataclass
class _Kept:
    batch: int
    nbytes: int
    nodes: set[int]


class GroupLineages:
    """Clients keep a model of each shape in its own slot, so they can go back and forth.

    A group that finds no room gets a lineage for one batch, and so a first download each time.
    """

    def __init__(self, new_lineage: Callable[[int], Lineage], new_slot: Callable[[], int]) -> None:
        self._new_lineage, self._new_slot = new_lineage, new_slot
        self._kept: OrderedDict[Lineage, _Kept] = OrderedDict()
        self._by_node: dict[tuple[int, int], Lineage] = {}  # By node and slot.
        self._by_slot: dict[int, set[Lineage]] = defaultdict(set)
        self._slots: dict[Hashable, int] = {}
        self._origins: dict[int, Lineage] = {}
        self._batch = self._nbytes = 0

    @property
    def lineages(self) -> list[Lineage]:
        return list(self._kept)

    def take_over(self, shared: Lineage) -> None:
        """Let groups go on from the last model that all clients had in common."""
        if last := shared.publisher.last:
            self._slots[_shapes(last.exact)], self._origins[shared.slot] = shared.slot, shared

    def continued_by(self, group: Group) -> Lineage | None:
        """Return the lineage that last served all of a group's nodes a model of this shape."""
        slot = self._slots.get(_shapes(group.model), -1)
        found = {self._by_node.get((node, slot)) for node in group.nodes} - {None}
        return found.pop() if len(found) == 1 else None

    def assign(self, groups: Sequence[Group], *, is_first: bool) -> list[Lineage]:
        """Return a different lineage for each group. The largest groups choose first."""
        self._batch += 1
        slots = [self._slot(group.model) for group in groups]
        rivals, chosen = Counter(slots), dict[int, Lineage]()
        for i in sorted(range(len(groups)), key=lambda i: -len(groups[i].nodes)):
            group, slot = groups[i], slots[i]
            votes = Counter(filter(None, (self._by_node.get((n, slot)) for n in group.nodes)))
            if rivals[slot] == len(self._by_slot[slot]) == 1:
                votes.update(self._by_slot[slot])
            lineage = max(votes, key=votes.__getitem__, default=None)
            if lineage is None or self._kept[lineage].batch == self._batch:
                parent = lineage or self._origins.get(slot)
                lineage = self._admit(group.model, slot, parent, is_first=is_first)
            chosen[i] = lineage
            if lineage in self._kept:
                self._note_use(lineage, group)
        return [chosen[i] for i in range(len(groups))]

    def _slot(self, model: Mapping[str, Array]) -> int:
        if (shapes := _shapes(model)) in self._slots:
            return self._slots[shapes]
        if (slot := self._new_slot()) not in self._slots.values():  # The last slot is shared.
            self._slots[shapes] = slot
        return slot

    def _admit(
        self, model: Mapping[str, Array], slot: int, parent: Lineage | None, *, is_first: bool
    ) -> Lineage:
        lineage = self._new_lineage(slot)
        nbytes = lineage.most_bytes(model)
        room = max(_MOST_BYTES, _FEWEST_LINEAGES * nbytes) - nbytes
        while self._nbytes > room:
            oldest = next(iter(self._kept))
            if self._kept[oldest].batch > self._batch - _IDLE_BATCHES:
                lineage.serve_a_group(None, is_first=False)
                return lineage
            self._forget(oldest)
        lineage.serve_a_group(parent, is_first=is_first)
        self._kept[lineage] = _Kept(self._batch, 0, set())
        self._by_slot[slot].add(lineage)
        return lineage

    def _note_use(self, lineage: Lineage, group: Group) -> None:
        kept, nbytes = self._kept[lineage], lineage.most_bytes(group.model)
        self._nbytes += nbytes - kept.nbytes
        kept.batch, kept.nbytes = self._batch, nbytes
        self._kept.move_to_end(lineage)
        for node in set(group.nodes) - kept.nodes:
            if left := self._by_node.get((node, lineage.slot)):
                self._kept[left].nodes.remove(node)
                if not self._kept[left].nodes and self._kept[left].batch < self._batch:
                    self._forget(left)
            self._by_node[node, lineage.slot] = lineage
            kept.nodes.add(node)

    def _forget(self, lineage: Lineage) -> None:
        kept = self._kept.pop(lineage)
        self._nbytes -= kept.nbytes
        self._by_slot[lineage.slot].remove(lineage)
        for node in kept.nodes:
            del self._by_node[node, lineage.slot]


def _shapes(model: Mapping[str, Array]) -> Hashable:
    """Only floats count, since byte arrays change their length from round to round."""
    return tuple((name, x.shape) for name, x in model.items() if tensors.is_float(x.dtype))
