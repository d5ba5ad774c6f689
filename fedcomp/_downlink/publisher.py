"""Turns a sequence of exact models into versions that clients can follow without drift."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._control.plan import Conditions, RoundPlan
from fedcomp._lattice.tensor import Version, digest_of, layout_of
from fedcomp._wire.integers import is_rice
from fedcomp_kernels import parallel

from .changes import Change, FromPretrained, LatticeDelta
from .checkpoints import WORTH_ASKING, Checkpoint, name_of
from .gaps import close_gaps
from .history import History, Revision
from .message import ModelDelta, apply_delta
from .publication import Publication
from .rounding import Rounded, rounded

# History may take as much memory as the model, or this much if that is more.
_LEAST_HISTORY = 2**24
# A tensor that Rice codes suit has them compared with another coder once in this many versions.
_VERSIONS_A_TRIAL = 8


class Publisher:
    """Owns one model's versions. ``last`` is the latest."""

    def __init__(self, seed: int = 0, least_history: int = _LEAST_HISTORY) -> None:
        self.last: Publication | None = None
        self._seed, self._history, self._least_history = seed, History(), least_history
        # The first model, while clients may have it too.
        self._origin: dict[str, FromPretrained] = {}

    @classmethod
    def replaying(cls, deltas: Iterable[ModelDelta], seed: int) -> "Publisher":
        """Return one that has published the versions to which these downloads lead, in turn.

        The last version stands in for the exact model, and has an empty plan.
        """
        publisher = cls(seed)
        version: Version = {}
        for delta in deltas:
            held, applied = version, dict[str, list[Change]]()
            version = apply_delta(delta, held, Checkpoint(), applied=applied)
            changes = {
                name: applied.get(name) or [None] if name in held else [None]
                for name, tensor in version.items()
                if tensor is not held.get(name)
            }
            revision = Revision(digest_of(version), layout_of(version), changes)
            number = publisher._history.append(revision, publisher._budget(revision))
        values = {name: tensor.values() for name, tensor in version.items()}
        plan, history = RoundPlan(Conditions(), {}, 0), publisher._history
        publisher.last = Publication(values, plan, version, revision, history, number, {}, {})
        return publisher

    def publish(
        self, model: Mapping[str, Array], plan: RoundPlan, ties: Mapping[str, str]
    ) -> Publication:
        """The model's arrays must not change afterwards. ``ties`` maps repeats to their first."""
        last = self.last
        if last and last.exact is model and last.plan.downlink == plan.downlink:
            self.last = replace(last, plan=plan)
            return self.last
        held = last.version if last else {}
        distinct = {name: x for name, x in model.items() if name not in ties}
        found: dict[str, Rounded] = {}
        if isinstance(compressor := plan.conditions.downlink, Compressor):
            found = close_gaps(distinct, plan, held, compressor, self._seed)

        tried = _suited_by_rice(last) if last else set()

        def advance(name: str) -> Rounded:
            own = model[name], plan.tensors[name], plan.fine_bits, held.get(name)
            return rounded(*own, is_tried=name in tried)

        found |= parallel.each_tensor(
            advance, {name: x.size for name, x in distinct.items() if name not in found}
        )
        for name, first in ties.items():
            was_tied = name in held and held[name] is held.get(first)
            found[name] = found[first] if was_tied else Rounded(found[first].tensor, [None])
        version = {name: found[name].tensor for name in model}
        changes = {name: new.changes for name, new in found.items() if new.changes}
        revision = Revision(digest_of(version), layout_of(version), changes)
        coded = last.coded_whole if last else {}
        if not (last and last.plan.tensors):
            self._remember_origin(distinct)
        self._seed += 1
        self.last = Publication(
            model,
            plan,
            version,
            revision,
            self._history,
            self._history.append(revision, self._budget(revision)),
            self._origin,
            {t.digest: coded[t.digest] for t in version.values() if t.digest in coded},
        )
        return self.last

    def fork(self) -> "Publisher":
        """Return another that starts from the last version, so that its clients get differences."""
        other = Publisher(self._seed, least_history=0)
        if self.last:
            history = other._history
            number = history.append(replace(self.last.revision, changes={}), 0)
            other.last = replace(self.last, history=history, number=number, _recalled={})
            other._origin = self._origin
        return other

    def afresh(self) -> "Publisher":
        """Return another that has published nothing."""
        return Publisher(self._seed, self._least_history)

    def forget_origin(self) -> None:
        """Free the first model, and stop asking new clients whether they have it."""
        self._origin.clear()

    def _budget(self, revision: Revision) -> int:
        return max(self._least_history, sum(x.nbytes for x in revision.layout.values()))

    def _remember_origin(self, model: Mapping[str, Array]) -> None:
        floats = {name: x for name, x in model.items() if x.size > 1 and tensors.can_round(x)}
        if sum(x.size for x in floats.values()) >= WORTH_ASKING:
            self._origin.update({n: FromPretrained(name_of(x), x) for n, x in floats.items()})


def _suited_by_rice(last: Publication) -> set[str]:
    """Return the tensors whose last change was in Rice codes, but for those whose turn has come."""
    return {
        name
        for turn, (name, changes) in enumerate(last.revision.changes.items(), last.number)
        if turn % _VERSIONS_A_TRIAL
        if isinstance(change := changes[-1], LatticeDelta) and change.stays and is_rice(change.data)
    }
