"""The versions of a model that a client may still hold, and the changes between them."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedcomp._wire.layout import Layout

from .changes import Change, cost, merge

_BOOKKEEPING = 200  # Bytes that Python spends on one tensor of one remembered version.
# Once a stale client has needed them, the changes of this many versions are kept summed, and those
# of this many such spans, and so on. The work for the next grows only as the logarithm of its age.
_SPAN = 8


@dataclass(frozen=True)
class Revision:
    """A version, and the changes to its tensors since an earlier one.

    None among a tensor's changes means that it must be sent whole. Unlisted ones did not change.
    """

    digest: bytes
    layout: Layout
    changes: Mapping[str, Sequence[Change | None]]

    @functools.cached_property
    def nbytes(self) -> int:
        coded = sum(cost(change) for found in self.changes.values() for change in found if change)
        return coded + _BOOKKEEPING * (1 + len(self.layout))


class History:
    """Versions are numbered from 0. The oldest are forgotten, to keep within a budget."""

    def __init__(self) -> None:
        self._first = self._count = self.nbytes = 0
        self._revisions: dict[int, Revision] = {}
        # By the version that they start from, and then by their length.
        self._spans: dict[int, dict[int, Revision]] = defaultdict(dict)
        self._numbers: dict[bytes, int] = {}

    def __len__(self) -> int:
        return len(self._revisions)

    def append(self, revision: Revision, budget: int) -> int:
        """Add the version that follows the last, and return its number."""
        number, self._count = self._count, self._count + 1
        self._revisions[number], self._numbers[revision.digest] = revision, number
        self.nbytes += revision.nbytes
        while self.nbytes > budget and self._first < number - 1:
            self._forget_first()
        return number

    def number_of(self, digest: bytes | None) -> int | None:
        return self._numbers.get(digest) if digest else None

    def latest_digests(self, count: int) -> list[bytes]:
        """Return those of so many versions, from the last one back."""
        return [x.digest for x in itertools.islice(reversed(self._revisions.values()), count)]

    def path(self, start: int, end: int) -> list[Revision]:
        """Return a remembered version, and then the fewest revisions that lead to a later one."""
        found = [self._revisions[start]]
        while start < end:
            length = 1
            while start % (_SPAN * length) == 0 and start + _SPAN * length <= end:
                length *= _SPAN
            found.append(self._span(start, length))
            start += length
        return found

    def _span(self, start: int, length: int) -> Revision:
        if length == 1:
            return self._revisions[start + 1]
        if length not in (spans := self._spans[start]):
            part = length // _SPAN
            spans[length] = _joined(
                [self._span(i, part) for i in range(start, start + length, part)]
            )
            self.nbytes += spans[length].nbytes
        return spans[length]

    def _forget_first(self) -> None:
        """The first version that is kept is only ever a base, so it needs no changes."""
        number, self._first = self._first, self._first + 1
        oldest, base = self._revisions.pop(number), self._revisions[self._first]
        self._revisions[self._first] = bare = replace(base, changes={})
        gone = oldest, base, *self._spans.pop(number, {}).values()
        self.nbytes += bare.nbytes - sum(revision.nbytes for revision in gone)
        if self._numbers.get(oldest.digest) == number:
            del self._numbers[oldest.digest]


def changes_along(name: str, revisions: Sequence[Revision]) -> list[Change | None]:
    return [change for revision in revisions for change in revision.changes.get(name, ())]


def _joined(revisions: Sequence[Revision]) -> Revision:
    last = revisions[-1]
    changes: dict[str, Sequence[Change | None]] = {}
    for name, tensor_spec in last.layout.items():
        if found := changes_along(name, revisions):
            usable = [change for change in found if change]
            changes[name] = merge(usable, tensor_spec) if len(usable) == len(found) else [None]
    return Revision(last.digest, last.layout, changes)
