"""One published version of a model, and the shortest way to it from what a client holds."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._sync.lattice import EXACT, LatticeTensor, Version, digest_of
from fedcomp._sync.layout import Layout
from fedcomp._sync.opaque import is_opaque
from fedcomp._sync.tensor_roles import Role
from fedcomp._wire.versions import FIRST_VERSION
from fedcomp_kernels import parallel

from .changes import (
    Change,
    FoldedDelta,
    FromPretrained,
    Full,
    LatticeDelta,
    Patch,
    cost,
    for_first_format,
    merge,
)
from .history import History, Revision, changes_along


class View(NamedTuple):
    """A version as the readers of one format hold it. The values are the same in every format."""

    version: Version
    digest: bytes


class Route(NamedTuple):
    """The base to use for a client, its layout, and each tensor's changes or tie."""

    base: bytes | None
    known: Layout
    tensors: list[int | list[Change]]


@dataclass(frozen=True, eq=False)
class Publication:
    """The server's exact model, what clients get for it, and the way there from earlier ones."""

    exact: Mapping[str, Array]
    version: Version
    roles: Mapping[str, Role]
    with_zeros: frozenset[str]
    revision: Revision
    history: History
    number: int  # In that history.
    origin: Mapping[str, FromPretrained]
    coded_whole: dict[bytes, Full]  # A cache, by each tensor's digest.
    _recalled: dict[tuple[str, bytes], list[Change | None]] = field(default_factory=dict)

    @property
    def digest(self) -> bytes:
        return self.revision.digest

    @functools.cached_property
    def first_format_surplus(self) -> int:
        """About the bytes that the first format wastes, by carrying tensors as they are."""
        exact = (t.tensor_spec for t in self.version.values() if t.lattice == EXACT)
        newer = (self.version[name].tensor_spec.nbytes for name in self.revision.newer)
        return sum(newer) + sum(t.size // 2 for t in exact)  # Frames save about 4 bits a value.

    @functools.cached_property
    def has_opaque(self) -> bool:
        return any(map(is_opaque, self.version))

    def view(self, format_version: int) -> View:
        if format_version == FIRST_VERSION and self.revision.newer:
            return self._first_format_view
        return View(self.version, self.digest)

    def versions_since(self, held: bytes | None) -> int | None:
        """Return how far behind a version is, or None if it is not remembered."""
        number = self.number if held == self.digest else self.history.number_of(held)
        return None if number is None or number > self.number else self.number - number

    def route(
        self, held: bytes | None, checkpoint: Collection[bytes], format_version: int
    ) -> Route:
        behind = self.versions_since(held)
        revisions = (
            self.history.path(self.number - behind, self.number) if behind else [self.revision]
        )
        holds_newer = held == revisions[0].digest
        if format_version == FIRST_VERSION and holds_newer and revisions[0].newer:
            behind = None
        version = self.view(format_version).version

        def shortest(name: str) -> list[Change]:
            tensor, found = version[name], []
            is_plain = False
            if behind is not None:
                changes = _changes(name, revisions, holds_newer, format_version)
                found.append(self._shortest(tensor, changes))
                is_plain = behind <= 1 and all(
                    isinstance(change, LatticeDelta) and change.stays for change in changes
                )
            # A stale client never pays more than a new one. One plain delta is always less.
            if behind is None or (checkpoint and not is_plain):
                recalled = self._from_checkpoint(name, tensor, checkpoint)
                found.append(self._shortest(tensor, recalled))
            route = min(found, key=lambda route: sum(map(cost, route)))
            if format_version == FIRST_VERSION:
                return [for_first_format(change, tensor.tensor_spec) for change in route]
            return route

        names, firsts = list(version), dict[int, int]()
        ties = [firsts.setdefault(id(version[name]), i) for i, name in enumerate(names)]
        size = sum(tensor.tensor_spec.size for tensor in version.values())
        found = iter(parallel.each(shortest, [names[i] for i in firsts.values()], size))
        routes = [next(found) if first == i else first for i, first in enumerate(ties)]
        if behind is None:
            return Route(None, {}, routes)
        return Route(held, revisions[0].layout, routes)

    @functools.cached_property
    def _first_format_view(self) -> View:
        revision = self.revision
        distinct = {id(tensor): tensor for tensor in map(self.version.__getitem__, revision.newer)}
        plain = {key: LatticeTensor.nearest(t.values(), EXACT) for key, t in distinct.items()}
        version = {name: plain.get(id(tensor), tensor) for name, tensor in self.version.items()}
        self.history.add_alias(self.number, digest := digest_of(version))
        return View(version, digest)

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
            merged = merge(usable, tensor.tensor_spec)
            spent = sum(map(cost, merged))
            # Coding a whole tensor just to compare is slow, and it takes 2 bits a non-zero.
            if 4 * spent <= tensor.non_zeros or spent <= cost(self._full(tensor)):
                return merged
        return [self._full(tensor)]

    def _full(self, tensor: LatticeTensor) -> Full:
        if tensor.digest not in self.coded_whole:
            self.coded_whole[tensor.digest] = Full.of(tensor)
        return self.coded_whole[tensor.digest]


def _changes(
    name: str, revisions: Sequence[Revision], holds_newer: bool, format_version: int
) -> list[Change | None]:
    """Return a tensor's changes since the first revision, if the client can follow them."""
    changes = changes_along(name, revisions[1:])
    if format_version == FIRST_VERSION:
        is_lost = bool(changes) and any(name in revision.newer for revision in revisions)
        is_lost = is_lost or any(isinstance(change, FoldedDelta | Patch) for change in changes)
    else:
        is_lost = not holds_newer and name in revisions[0].newer
    return [None] if is_lost else changes
