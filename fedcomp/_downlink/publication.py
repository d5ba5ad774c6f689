"""One published version of a model, and the shortest way to it from what a client holds."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._control.plan import RoundPlan
from fedcomp._lattice.tensor import LatticeTensor, Version
from fedcomp._wire.layout import Layout
from fedcomp_kernels import parallel

from .changes import Change, FromPretrained, Full, LatticeDelta, cost, merge
from .history import History, Revision, changes_along

_WORTH_LOADING = 1 / 8


class Inventory(NamedTuple):
    """What a client has: a version's digest, and the hashes of its checkpoint's tensors."""

    digest: bytes | None = None
    checkpoint: frozenset[bytes] = frozenset()


class Route(NamedTuple):
    """The base to use for a client, its layout, and each tensor's changes or tie."""

    base: bytes | None
    known: Layout
    tensors: list[int | list[Change]]

    @property
    def cost(self) -> int:
        return sum(cost(change) for x in self.tensors if isinstance(x, list) for change in x)


@dataclass(frozen=True, eq=False)
class Publication:
    """The server's exact model, what clients get for it, and the way there from earlier ones."""

    exact: Mapping[str, Array]
    plan: RoundPlan
    version: Version
    revision: Revision
    history: History
    number: int  # In that history.
    origin: Mapping[str, FromPretrained]
    coded_whole: dict[bytes, Full]  # A cache, by each tensor's digest.
    _recalled: dict[tuple[str, bytes], list[Change | None]] = field(default_factory=dict)

    @property
    def digest(self) -> bytes:
        return self.revision.digest

    def versions_since(self, held: bytes | None) -> int | None:
        """Return how far behind a version is, or None if it is not remembered."""
        number = self.number if held == self.digest else self.history.number_of(held)
        return None if number is None or number > self.number else self.number - number

    def route(self, inventory: Inventory) -> Route:
        """Loading a checkpoint takes a client far longer than a usual download, so one that holds
        a version is only made to do so for a fair share of the bytes.
        """
        found = self._route(inventory)
        changes = (change for x in found.tensors if isinstance(x, list) for change in x)
        if found.base is None or not any(isinstance(x, FromPretrained) for x in changes):
            return found
        other = self._route(Inventory(inventory.digest))
        return found if found.cost < (1 - _WORTH_LOADING) * other.cost else other

    def _route(self, inventory: Inventory) -> Route:
        behind, version = self.versions_since(inventory.digest), self.version
        revisions = (
            self.history.path(self.number - behind, self.number) if behind else [self.revision]
        )

        def shortest(name: str) -> list[Change]:
            tensor, found = version[name], []
            if behind is not None:
                changes = changes_along(name, revisions[1:])
                found.append(self._shortest(tensor, changes))
                # A stale client never pays more than a new one. One plain delta is always less.
                if not inventory.checkpoint or (behind <= 1 and all(map(_is_plain, changes))):
                    return found[0]
            recalled = self._from_checkpoint(name, tensor, inventory.checkpoint)
            found.append(self._shortest(tensor, recalled))
            return min(found, key=lambda route: sum(map(cost, route)))

        names, firsts = list(version), dict[int, int]()
        ties = [firsts.setdefault(id(version[name]), i) for i, name in enumerate(names)]
        sizes = {i: version[names[i]].tensor_spec.size for i in firsts.values()}
        found = parallel.each_tensor(lambda i: shortest(names[i]), sizes)
        routes = [found.get(i, first) for i, first in enumerate(ties)]
        if behind is None:
            return Route(None, {}, routes)
        return Route(inventory.digest, revisions[0].layout, routes)

    def _from_checkpoint(
        self, name: str, tensor: LatticeTensor, checkpoint: Collection[bytes]
    ) -> list[Change | None]:
        recall, (dtype, shape) = self.origin.get(name), tensor.tensor_spec
        if not recall or recall.name not in checkpoint:
            return [None]
        if not tensors.is_float(dtype) or recall.values.shape != shape:
            return [None]
        if (key := (name, tensor.digest)) not in self._recalled:
            start = recall.apply(None, tensor.tensor_spec)
            self._recalled[key] = [recall, LatticeDelta.between(start, tensor)]
        return self._recalled[key]

    def _shortest(self, tensor: LatticeTensor, changes: list[Change | None]) -> list[Change]:
        usable = [change for change in changes if change]
        if len(usable) == len(changes):
            merged = merge(usable, tensor.tensor_spec) if len(usable) > 1 else usable
            spent = sum(map(cost, merged))
            # Coding a whole tensor just to compare is slow, and it takes 2 bits a non-zero.
            if 4 * spent <= tensor.non_zeros or spent <= cost(self._full(tensor)):
                return merged
        return [self._full(tensor)]

    def _full(self, tensor: LatticeTensor) -> Full:
        if tensor.digest not in self.coded_whole:
            self.coded_whole[tensor.digest] = Full.of(tensor)
        return self.coded_whole[tensor.digest]


def _is_plain(change: Change | None) -> bool:
    return isinstance(change, LatticeDelta) and change.stays
