"""Turns a sequence of exact models into versions that clients can follow without drift."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, Shape, TensorSpec
from fedcomp._compressors.base import RAW, Compressor
from fedcomp._compressors.context import EncodeContext
from fedcomp._rate.controller import DownlinkTarget
from fedcomp._rate.steps import stride_for
from fedcomp._sync import random_start, tensor_roles
from fedcomp._sync.folding.adoption import Adopted
from fedcomp._sync.lattice import (
    EXACT,
    Lattice,
    LatticeTensor,
    Uniform,
    Version,
    digest_of,
    layout_of,
)
from fedcomp._sync.tensor_roles import Content, Role
from fedcomp._wire.frames import may_patch, write_patch
from fedcomp_kernels import parallel

from .changes import Change, CompressedDelta, FromPretrained, LatticeDelta, Patch, cost
from .checkpoints import WORTH_ASKING, name_of
from .history import History, Revision
from .publication import Publication
from .replied import Replied
from .rounding import FIRST_STEP, VALUES_STEP, first_lattice, moved_towards, rounded, still_fits
from .step_policy import Movement, StepPolicy

_Result = TypeVar("_Result")

# History may take as much memory as the model, or this much if that is more.
_LEAST_HISTORY = 2**24
# A tensor that stands still for this many versions is frozen, and is published as a first download.
_STILL_UNTIL_FROZEN = 2
# A compressor has fallen behind if the gap is more than this share of the tensor's magnitude.
_FARTHEST = 1 / 8


class Publisher:
    """Tensors lie on lattices, unless there is a compressor.

    With one, each version is the last plus the compressed gap to the exact model, so what one
    round misses the next makes up. A tensor that has moved too far for the compressor to follow
    is published on a lattice again.

    Attributes
    ----------
    origin
        The first model, if clients may have it too. Clearing this frees it.
    replied
        What clients' replies have shown.
    is_rough
        Whether the last version is a first one that is good enough only for training.
    """

    def __init__(
        self, compressor: Compressor | None = None, *, seed: int = 0, finds_roles: bool = True
    ) -> None:
        self._policy, self._compressor = StepPolicy(), compressor
        self._seed, self._finds_roles = seed, finds_roles
        self.last: Publication | None = None
        self.history, self.least_history = History(), _LEAST_HISTORY
        self.origin: dict[str, FromPretrained] = {}
        self.replied, self.is_rough = Replied(), False
        self._contents: dict[str, Content] = {}
        self._still_for: Counter[str] = Counter()
        self._once_adopted: set[str] = set()

    def publish(
        self,
        model: Mapping[str, Array],
        target: DownlinkTarget,
        *,
        exact: Collection[str] = (),
        adopted: Mapping[str, Adopted] | None = None,
        again: bool = False,
    ) -> Publication:
        """Publish a model, unless it is the last one and not wanted ``again``.

        Its arrays must not change afterwards.

        The ``adopted`` tensors come with their published values already.
        """
        last = self.last
        if last and not again and same_model(model, last.exact):
            return last
        layout = {name: TensorSpec.of(x) for name, x in model.items()}
        self.replied.note_model(layout)
        earlier = last.version if last else {}
        old = {name: t for name, t in earlier.items() if layout.get(name) == t.tensor_spec}
        ties = batches.find_ties(model, self._method_for)
        distinct = {name: x for name, x in model.items() if name not in ties}
        size = sum(x.nbytes for x in model.values())
        if target.tensors is not None and size <= tensor_roles.TINY_RECORD_BYTES:
            exact = model
        discrete = (name for name, role in self.replied.roles.items() if role is Role.DISCRETE)
        by_replies = *self.replied.integers, *self.replied.statistics, *discrete
        forced = {ties.get(name, name) for name in (*by_replies, *exact)}
        forced |= {name for name, x in distinct.items() if self._method_for(name, x.shape) == RAW}
        ready = {n: x for n, x in (adopted or {}).items() if n in distinct and n not in forced}
        others = {name: x for name, x in distinct.items() if name not in ready}
        new, changes = self._advance(others, old, forced, target)
        for name in changes.keys() & earlier.keys():
            if may_patch(earlier[name].tensor_spec, layout[name]):
                patch = Patch(model[name].size, write_patch(model[name], earlier[name].values()))
                changes[name] = min(filter(None, (changes[name], patch)), key=cost)
        for name, found in ready.items():
            new[name], changes[name] = found.published, found.change
            self._contents[name] = Content(Role.WEIGHT)
            self._once_adopted.add(name)
        for name, first in ties.items():
            new[name] = new[first]
            if name not in old or old[name] is not old.get(first):
                changes[name] = None
            elif first in changes:
                changes[name] = changes[first]
        version = {name: new[name] for name in model}
        newer = frozenset(name for name, t in version.items() if not t.lattice.in_first_format)
        revision = Revision(
            digest_of(version), layout_of(version), {n: [x] for n, x in changes.items()}, newer
        )
        coded = last.coded_whole if last else {}
        if not last:
            self._remember_origin(distinct)
        self._seed += 1
        self.last = Publication(
            model,
            version,
            {name: self._contents[ties.get(name, name)].role for name in model},
            frozenset(name for name in model if self._contents[ties.get(name, name)].has_zeros),
            revision,
            self.history,
            self.history.append(revision, max(self.least_history, size)),
            self.origin,
            {t.digest: coded[t.digest] for t in version.values() if t.digest in coded},
        )
        return self.last

    def go_on_from(self, other: "Publisher") -> None:
        """Start from another's last version, so that its clients get differences."""
        assert other.last
        base = replace(other.last.revision, changes={})
        number, self.is_rough = self.history.append(base, 0), other.is_rough
        self.last = replace(other.last, history=self.history, number=number, _recalled={})
        self._contents, self._still_for = dict(other._contents), other._still_for.copy()  # noqa: SLF001
        self._policy, self._once_adopted = copy.deepcopy((other._policy, other._once_adopted))  # noqa: SLF001

    def forget_movement(self) -> None:
        """Choose the next steps afresh, since earlier jumps were to other models."""
        self._policy = StepPolicy()

    def _remember_origin(self, model: Mapping[str, Array]) -> None:
        floats = {name: x for name, x in model.items() if not tensor_roles.must_be_exact(x)}
        size = sum(x.size for x in floats.values())
        if size >= WORTH_ASKING and not random_start.untrained(floats):
            self.origin.update({n: FromPretrained(name_of(x), x) for n, x in floats.items()})

    def _method_for(self, name: str, shape: Shape) -> Compressor | None:
        return self._compressor.method_for(name, shape) if self._compressor else None

    def _advance(
        self,
        model: Mapping[str, Array],
        old: Version,
        forced: set[str],
        target: DownlinkTarget,
    ) -> tuple[dict[str, LatticeTensor], dict[str, Change | None]]:
        before = self._find_roles(model, has_values=target.has_values)
        contents = self._contents
        lossy = {
            n: x for n, x in model.items() if n not in forced and contents[n].role is not Role.EXACT
        }
        moved = {n: lossy[n] for n in before if n in lossy}
        stride = stride_for(moved.values())
        moves = _each(lambda n: Movement.of(moved[n], before[n], contents[n], stride), moved)
        weights = {
            n: (moved[n].size, move) for n, move in moves.items() if contents[n].role.is_weight
        }
        self._policy.plan(target, weights)
        is_plain_start = not (self.last or self._compressor)
        rough = self._policy.rough(lossy, contents) if is_plain_start else {}
        # Clients need a frozen tensor as the server has it, so a rough one is refined at once.
        self.is_rough = bool(rough)
        self._still_for.update(dict.fromkeys(rough, _STILL_UNTIL_FROZEN - 1))

        gaps: dict[str, Array] = {}
        changes: dict[str, Change | None] = dict.fromkeys(model.keys() - old.keys())

        def advance(name: str) -> LatticeTensor | None:
            """Return None for a tensor that is left to the compressor."""
            x, held, content = model[name], old.get(name), contents[name]
            lattice: Lattice | None = held.lattice if held else None
            if name not in lossy:
                lattice = EXACT
            elif name in rough:
                lattice = rough[name]
            elif held and name not in before and self._may_stay(name, x, held):
                return held
            elif held and (gap := self._gap(x, held, content)) is not None:
                gaps[name] = gap
                return None
            elif name in moves:
                lattice = self._policy.moved(name, x, content, moves[name], lattice)
                if held and isinstance(lattice, Uniform) and _is_plain(content):
                    band = self._policy.band(name, content, moves[name], held.lattice, lattice)
                    tensor, delta = moved_towards(x, lattice, held, band)
                    changes.update({name: delta} if delta else {})
                    return tensor
            else:
                step = VALUES_STEP if target.has_values else FIRST_STEP
                lattice = first_lattice(x, content, lattice, step)
            return rounded(x, lattice, content)

        def note_change(name: str) -> None:
            digest = new[name].digest  # Worked out here, in a thread.
            if name not in changes and digest != old[name].digest:
                changes[name] = LatticeDelta.between(old[name], new[name])

        new = {name: tensor for name, tensor in _each(advance, model).items() if tensor}
        for name, delta in self._compressed_deltas(
            {n: gaps[n] for n in model if n in gaps}
        ).items():
            x, new[name] = model[name], delta.apply(old[name], old[name].tensor_spec)
            if _is_near(new[name], x):
                changes[name] = delta
            else:
                new[name] = rounded(x, first_lattice(x, contents[name]), contents[name])
        _each(note_change, model)
        return new, changes

    def _find_roles(self, model: Mapping[str, Array], *, has_values: bool) -> dict[str, Array]:
        """Bring the contents up to date. Return what each tensor that has moved was before."""
        found = _each(lambda name: self._examine(name, model[name], has_values), model)
        self._contents = {name: content for name, (content, _) in found.items()}
        return {name: before for name, (_, before) in found.items() if before is not None}

    def _examine(self, name: str, x: Array, has_values: bool) -> tuple[Content, Array | None]:
        if not self._finds_roles or tensor_roles.must_be_exact(x):
            return Content(Role.EXACT), None
        before, known = self.last.exact.get(name) if self.last else None, self._contents.get(name)
        was_rounded = known is not None and known.role is not Role.EXACT
        if (
            before is None
            or before.shape != x.shape
            or not (was_rounded or tensors.can_round(before))
        ):
            self._still_for[name] = 0
            return tensor_roles.content_of(x), None
        if tensor_roles.barely_differs(x, before, self.replied.dtypes.get(name)):
            self._still_for[name] += 1
            is_known = known and known.role is not Role.REPLACED and known.peak
            return known if known and is_known else tensor_roles.content_of(x), None
        content = tensor_roles.content_of(x, known.scales if known else None)
        if name in self._once_adopted and self.replied.roles.get(name) is Role.WEIGHT:
            content = _without_zeros(content)
        is_replaced = self.replied.roles.get(name) is Role.REPLACED
        self._still_for[name] = 0
        if content.role not in (Role.DISCRETE, Role.EXACT) and (
            is_replaced or tensor_roles.was_replaced(x, before)
        ):
            if has_values:
                return content, None
            content = Content(Role.REPLACED, peak=tensors.peak(x), offset_bits=content.offset_bits)
        return content, before

    def _may_stay(self, name: str, x: Array, held: LatticeTensor) -> bool:
        """Whether a tensor that has not moved can keep the values that clients have."""
        is_frozen, content = self._still_for[name] >= _STILL_UNTIL_FROZEN, self._contents[name]
        step = held.lattice.step if isinstance(held.lattice, Uniform) else 0
        is_coarse = content.role.is_weight and step > 2 * FIRST_STEP * content.magnitude
        return not (is_frozen and is_coarse) and still_fits(held, x, self.replied.dtypes.get(name))

    def _gap(self, x: Array, held: LatticeTensor, content: Content) -> Array | None:
        """Return what a compressor should send of this tensor, if it is one for a compressor."""
        if not self._compressor or content.role is Role.DISCRETE or x.min() >= 0:
            return None
        values = held.values()
        return tensors.widen(x) - tensors.widen(values) if tensors.can_round(values) else None

    def _compressed_deltas(self, gaps: Mapping[str, Array]) -> dict[str, CompressedDelta]:
        if not self._compressor:
            return {}
        deltas, context = {}, EncodeContext(self._seed % 2**64)
        for name, compressed in self._compressor.compress_model(gaps, context).items():
            # The least-squares gain never widens the gap, however noisy the compressor.
            sent = compressed.decode().astype(np.float64)
            energy = np.vdot(sent, sent)
            gain = np.vdot(sent, gaps[name]) / energy if energy else 0
            deltas[name] = CompressedDelta(np.float32(gain), compressed)
        return deltas


def same_model(a: Mapping[str, Array], b: Mapping[str, Array]) -> bool:
    return list(a) == list(b) and all(tensors.identical(a[name], b[name]) for name in a)


def _without_zeros(content: Content) -> Content:
    """An adopted tensor's zeros are those of its lattice, unless replies show pruning."""
    role = Role.WEIGHT if content.role is Role.SPARSE else content.role
    return replace(content, role=role, is_sparse=False, has_zeros=False)


def _is_near(held: LatticeTensor, x: Array) -> bool:
    """Whether clients that get ``held`` would still be training the server's tensor."""
    gap = tensors.widen(x) - tensors.widen(held.values())
    return tensor_roles.mean_magnitude(gap) <= _FARTHEST * tensor_roles.mean_magnitude(x)


def _is_plain(content: Content) -> bool:
    """Whether rounding to nearest is all that it needs."""
    return content.role is not Role.DISCRETE and not content.is_sparse


def _each(work: Callable[[str], _Result], model: Mapping[str, Array]) -> dict[str, _Result]:
    """Work on each of a model's tensors, in threads if it is large."""
    results = parallel.each(work, model, sum(x.size for x in model.values()))
    return dict(zip(model, results, strict=True))
