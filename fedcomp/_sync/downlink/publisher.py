"""The server's side of downloads: publishes versions of a model and remembers how they differ."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, Shape, TensorSpec
from fedcomp._compressors.base import RAW, Compressor
from fedcomp._compressors.context import EncodeContext
from fedcomp._rate.controller import DownlinkTarget
from fedcomp._sync import tensor_roles
from fedcomp._sync.lattice import EXACT, LatticeTensor, Version, digest_of, layout_of
from fedcomp._sync.layout import Layout

from .changes import Change, CompressedDelta, FromPretrained, Full, LatticeDelta, cost, merge
from .checkpoints import WORTH_ASKING, name_of
from .step_policy import StepPolicy, is_near, still_fits

# History may take as much memory as the model, or this much if that is more.
_LEAST_HISTORY = 2**24
_BOOKKEEPING = 200  # Bytes that Python spends on one tensor of one remembered version.


@dataclass(frozen=True)
class _Step:
    """A version, and how its tensors came from the one before. Unlisted ones did not change."""

    digest: bytes
    layout: Layout
    # None marks a tensor that did not come from its earlier self, and must be sent whole.
    changes: Mapping[str, Change | None]

    @functools.cached_property
    def nbytes(self) -> int:
        coded = sum(cost(change) for change in self.changes.values() if change)
        return coded + _BOOKKEEPING * (1 + len(self.layout))


@dataclass(frozen=True, eq=False)
class Publication:
    """The server's exact model, what clients get for it, and the way there from earlier ones."""

    exact: Mapping[str, Array]
    version: Version
    history: tuple[_Step, ...]
    origin: Mapping[str, FromPretrained]
    coded_whole: dict[bytes, Full]  # A cache, by each tensor's digest.
    _recalled: dict[str, list[Change | None]] = field(default_factory=dict)

    @property
    def digest(self) -> bytes:
        return self.history[-1].digest

    def versions_since(self, held: bytes | None) -> int | None:
        """Return how far behind a version is, or None if it is not remembered."""
        digests = [step.digest for step in reversed(self.history)]
        return digests.index(held) if held in digests else None

    def route(
        self, held: bytes | None, checkpoint: Collection[bytes]
    ) -> tuple[bytes | None, Layout, list[int | list[Change]]]:
        """Return the base to use for a client, its layout, and each tensor's changes or tie."""
        behind = self.versions_since(held)
        steps = self.history[len(self.history) - (behind or 0) :]
        firsts: dict[int, int] = {}
        routes: list[int | list[Change]] = []
        for position, (name, tensor) in enumerate(self.version.items()):
            if (first := firsts.setdefault(id(tensor), position)) != position:
                routes.append(first)
            elif behind is None:
                routes.append(self._shortest(tensor, self._from_checkpoint(name, checkpoint)))
            else:
                changes = [step.changes[name] for step in steps if name in step.changes]
                routes.append(self._shortest(tensor, changes))
        if behind is None:
            return None, {}, routes
        return held, self.history[-1 - behind].layout, routes

    def _from_checkpoint(self, name: str, checkpoint: Collection[bytes]) -> list[Change | None]:
        recall, tensor = self.origin.get(name), self.version[name]
        if (
            not recall
            or recall.name not in checkpoint
            or not tensors.is_float(tensor.tensor_spec.dtype)
        ):
            return [None]
        if recall.values.shape != tensor.tensor_spec.shape:
            return [None]
        if name not in self._recalled:
            self._recalled[name] = [
                recall,
                LatticeDelta.between(recall.apply(None, tensor.tensor_spec), tensor),
            ]
        return self._recalled[name]

    def _shortest(self, tensor: LatticeTensor, changes: list[Change | None]) -> list[Change]:
        usable = [change for change in changes if change]
        if len(usable) == len(changes):
            merged = merge(usable, tensor.tensor_spec)
            spent = sum(map(cost, merged))
            # Coding a whole tensor just to compare is slow, and under 2 bits a value, pointless.
            if spent <= tensor.tensor_spec.size / 4 or spent <= cost(self._full(tensor)):
                return merged
        return [self._full(tensor)]

    def _full(self, tensor: LatticeTensor) -> Full:
        if tensor.digest not in self.coded_whole:
            self.coded_whole[tensor.digest] = Full.of(tensor)
        return self.coded_whole[tensor.digest]


class Publisher:
    """Turns a sequence of exact models into versions that clients can follow without drift.

    Tensors lie on the policy's lattices. With a compressor, each version is the last
    plus the compressed gap to the exact model, so what one round misses the next makes up. A
    tensor that has moved too far for the compressor to follow is published on a lattice again.
    """

    def __init__(self, compressor: Compressor | None = None) -> None:
        self._policy, self._compressor = StepPolicy(), compressor
        # The first model, if clients may have it too. Clearing this frees it.
        self.origin: dict[str, FromPretrained] = {}
        self._rough: dict[str, int] = {}
        self._last: Publication | None = None
        self._integer_names: set[str] = set()
        self._published = 0

    def note_integers(self, layout: Layout) -> None:
        """Remember which tensors are integers somewhere: strategies average them into floats."""
        self._integer_names.update(name for name in layout if layout[name].dtype.kind in "biu")

    def publish(
        self, model: Mapping[str, Array], target: DownlinkTarget, *, per_client_models: bool = False
    ) -> Publication:
        """Publish a model, unless it is the last one. Its arrays must not change afterwards.

        With ``per_client_models``, other clients are getting other models. One then tells nothing
        of how the next has moved, so each is published as finely as a first download.
        """
        last = self._last
        if last and same_model(model, last.exact):
            return last
        layout = {name: TensorSpec.of(x) for name, x in model.items()}
        self.note_integers(layout)
        old = {
            name: t
            for name, t in (last.version if last else {}).items()
            if layout.get(name) == t.tensor_spec
        }
        ties = batches.find_ties(model, self.method_for)
        forced = {ties.get(name, name) for name in self._integer_names}
        distinct = {name: x for name, x in model.items() if name not in ties}
        new, changes = self._advance(distinct, old, forced, target, per_client_models)
        for name, first in ties.items():
            new[name] = new[first]
            if name not in old or old[name] is not old.get(first):
                changes[name] = None
            elif first in changes:
                changes[name] = changes[first]
        version = {name: new[name] for name in model}
        step = _Step(digest_of(version), layout_of(version), changes)
        budget = max(_LEAST_HISTORY, sum(tensor_spec.nbytes for tensor_spec in layout.values()))
        fulls = last.coded_whole if last else {}
        if not last:
            self._remember_origin(distinct)
        self._published += 1
        self._last = Publication(
            model,
            version,
            _trimmed((*(last.history if last else ()), step), budget),
            self.origin,
            {t.digest: fulls[t.digest] for t in version.values() if t.digest in fulls},
        )
        return self._last

    def _remember_origin(self, model: Mapping[str, Array]) -> None:
        floats = {name: x for name, x in model.items() if x.size > 1 and tensors.can_round(x)}
        if sum(x.size for x in floats.values()) >= WORTH_ASKING and not tensor_roles.untrained(
            floats
        ):
            self.origin.update({name: FromPretrained(name_of(x), x) for name, x in floats.items()})

    def method_for(self, name: str, shape: Shape) -> Compressor | None:
        return self._compressor.method_for(name, shape) if self._compressor else None

    def _advance(
        self,
        model: Mapping[str, Array],
        old: Version,
        forced: set[str],
        target: DownlinkTarget,
        per_client_models: bool,
    ) -> tuple[dict[str, LatticeTensor], dict[str, Change | None]]:
        exact = {
            name
            for name, x in model.items()
            if self.method_for(name, x.shape) == RAW
            or name in forced
            or tensor_roles.must_be_exact(x)
        }
        lossy = {name: x for name, x in model.items() if name not in exact}
        movements = self._movements(lossy)
        self._policy.plan(target, {} if per_client_models else movements)
        # A rough tensor that stands still is frozen, and clients need it as the server has it.
        were_rough = self._rough
        self._rough = (
            {} if self._last or per_client_models or self._compressor else self._policy.rough(lossy)
        )
        new, gaps = {}, {}
        for name, x in model.items():
            before = old.get(name)
            if name in exact:
                new[name] = LatticeTensor.nearest(x, EXACT)
            elif name in self._rough:
                new[name] = LatticeTensor.nearest(x, self._rough[name])
            elif (
                before
                and name not in movements
                and name not in were_rough
                and still_fits(before, x)
            ):
                new[name] = before
            elif per_client_models:
                new[name] = LatticeTensor.nearest(
                    x, self._policy.first(name, x, before.lattice if before else None)
                )
            elif before and (gap := self._gap(name, x, before)) is not None:
                gaps[name] = gap
            elif name in movements:
                lattice = self._policy.moved(name, x, before.lattice if before else None)
                new[name] = LatticeTensor.nearest(x, lattice)
            else:
                new[name] = LatticeTensor.nearest(x, self._policy.first(name, x, None))
        changes: dict[str, Change | None] = {}
        for name, delta in self._compressed_deltas(gaps).items():
            x, new[name] = model[name], delta.apply(old[name], old[name].tensor_spec)
            if is_near(new[name], x):
                changes[name] = delta
            else:
                new[name] = LatticeTensor.nearest(x, self._policy.first(name, x, None))
        for name, tensor in new.items():
            if name not in old:
                changes[name] = None
            elif name not in changes and tensor.digest != old[name].digest:
                changes[name] = LatticeDelta.between(old[name], tensor)
        return new, changes

    def _movements(self, model: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
        """Return each tensor that has moved, with what it was before."""
        movements = {}
        for name, x in model.items():
            before = self._last.exact.get(name) if self._last else None
            if before is None or before.shape != x.shape or not tensors.can_round(before):
                continue
            if not tensor_roles.barely_differs(x, before):
                movements[name] = x, before
        return movements

    def _gap(self, name: str, x: Array, held: LatticeTensor) -> Array | None:
        """Return what a compressor should send of this tensor, if it is one for a compressor."""
        if not self._compressor or tensor_roles.is_variance_like(name, x):
            return None
        values = held.values()
        return tensors.widen(x) - tensors.widen(values) if tensors.can_round(values) else None

    def _compressed_deltas(self, gaps: Mapping[str, Array]) -> dict[str, CompressedDelta]:
        if not self._compressor:
            return {}
        deltas = {}
        for name, compressed in self._compressor.compress_model(
            gaps, EncodeContext(self._published)
        ).items():
            # The least-squares gain never widens the gap, however noisy the compressor.
            sent = compressed.decode().astype(np.float64)
            energy = np.vdot(sent, sent)
            gain = np.vdot(sent, gaps[name]) / energy if energy else 0
            deltas[name] = CompressedDelta(np.float32(gain), compressed)
        return deltas


def same_model(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return list(a) == list(b) and all(tensors.identical(a[name], b[name]) for name in a)


def _trimmed(history: tuple[_Step, ...], budget: int) -> tuple[_Step, ...]:
    """Drop the oldest versions. The first one kept is only ever a base, so it needs no changes."""
    spent, first = sum(step.nbytes for step in history[1:]), 0
    while spent > budget and first < len(history) - 2:
        first += 1
        spent -= history[first].nbytes
    return (replace(history[first], changes={}), *history[first + 1 :])
