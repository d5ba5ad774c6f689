"""Gathers a round's statistics from the replies, tensor by tensor."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import FLOAT32, Array, dot
from fedcomp._rate.statistics import UpdateStats
from fedcomp._rate.steps import stride_for
from fedcomp._sync import tensor_roles
from fedcomp._sync.lattice import EXACT, LatticeTensor, Uniform, Version
from fedcomp._sync.tensor_roles import Role

from .aggregation import MeanCheck, still_share
from .deltas import DeltaDetector, Evidence

# Tensors are measured whole until a model has this many values. A larger one is sampled down to
# that, which bounds the memory, but no tensor to under the second number.
MOST_VALUES, _FEWEST_OF_A_TENSOR = 2**22, 2**14
# Fewer values than this that carry a rounding error say nothing of stiffness.
_FEWEST_PROBES = 32
_LEAST_ENERGY = 2.0**-200  # Below this, float32 could not scale an error up.
_ONLY_ROUNDING = 1e-6  # So little of an error is left by float32 when all of it is projected out.
# Momentum and adaptive steps turn a strategy away from the mean update, to this squared cosine.
_USUALLY_FOLLOWED = 1 / 8
_CHANCE = 9  # Unrelated vectors have a squared cosine of up to this over their length.


class Noise(NamedTuple):
    """A reply's noise over the energy of its update, and whether it is in every entry.

    In a fold that all clients share, ``folds`` is how many values a sum holds.
    """

    share: float = 0
    is_dense: bool = False
    folds: float = 0


class Sample(NamedTuple):
    """Every ``stride``-th value of one reply's update to one tensor, and how that travelled.

    A reply that is no nudge may be a delta, so it is also sampled ``as_delta``: as it is.
    """

    update: Array
    stride: int
    role: Role
    noise: Noise
    as_delta: "Sample | None" = None


@dataclass
class _Tally:
    """One tensor of one published model: its values, error and probe, and sums over replies."""

    stride: int
    exact: Array
    error: Array
    probe: Array
    total: Array
    mass: float = 0
    energy: float = 0
    noise: float = 0
    folds: float = 0
    roles: Counter[Role] = field(default_factory=Counter)
    as_delta: "_Tally | None" = None

    def add(self, sample: Sample) -> bool:
        """Return whether the update is one that can be measured."""
        update, noise, stats = sample.update, sample.noise, tensors.magnitude_stats(sample.update)
        if not tensors.in_lossy_range(stats.peak):
            return False
        energy = dot(update, update) / (1 + noise.share)
        self.total += update
        self.mass += stats.mass / math.sqrt(1 + noise.share * noise.is_dense)
        self.energy += energy
        self.noise += noise.share * energy
        self.folds += noise.folds
        self.roles[sample.role] += 1
        return True

    def times(self, gain: float) -> "_Tally":
        """Return the tally of the updates that deltas with this gain amount to."""
        return replace(
            self,
            total=self.total * np.float32(gain),
            mass=self.mass * abs(gain),
            energy=self.energy * gain**2,
            noise=self.noise * gain**2,
        )

    @property
    def mean_delta(self) -> Array | None:
        """None unless most replies were sampled as deltas."""
        count = self.as_delta.roles.total() if self.as_delta else 0
        if not self.as_delta or 2 * count <= self.roles.total():
            return None
        return self.as_delta.total / np.float32(count)


class _Round(NamedTuple):
    """A tensor's probe, its mean update, and how the strategy then moved it."""

    probe: Array
    mean: Array
    move: Array | None


class UpdateSampler:
    """Keeps a tally for each tensor of each model that is answered in a round."""

    def __init__(self, *, checks_mean: bool = False) -> None:
        self._checks_mean, self._mean_check = checks_mean, MeanCheck()
        # By the identity of a version, which is kept so that no other can take that identity.
        self._models: dict[int, tuple[Version, dict[str, _Tally]]] = {}
        self._earlier: dict[str, _Round] = {}
        self._probes: dict[str, Array] = {}
        self.deltas = DeltaDetector()

    def add(
        self,
        name: str,
        reply: Array,
        exact: Mapping[str, Array],
        version: Version,
        role: Role,
        noise: Noise,
    ) -> None:
        """Take in one tensor of a reply."""
        stride = measuring_stride(exact[name], sum(x.size for x in exact.values()))
        update = sampled_update(reply, exact[name], stride)
        self.add_update(name, Sample(update, stride, role, noise), exact, version)

    def add_update(
        self, name: str, sample: Sample, exact: Mapping[str, Array], version: Version
    ) -> None:
        _, tallies = self._models.setdefault(id(version), (version, {}))
        if name not in tallies:
            tallies[name] = self._new_tally(name, exact[name], version[name], sample.stride)
        tally = tallies[name]
        if not tally.add(sample):
            return
        if delta := sample.as_delta:
            tally.as_delta = tally.as_delta or _Tally(
                tally.stride, tally.exact, tally.error, tally.probe, np.zeros_like(tally.total)
            )
            tally.as_delta.add(delta)
            sample = delta if delta.noise.is_dense or name in self.deltas.gains else sample
        may_watch = self._checks_mean and sample.role.is_weight and tally.roles.total() == 1
        self._mean_check.add(name, sample.update, may_watch=may_watch)

    def _new_tally(self, name: str, exact: Array, held: LatticeTensor, stride: int) -> _Tally:
        sample = exact.reshape(-1)[::stride].copy()
        values = tensors.widen(sample)
        error = probe = self._probes.pop(name, np.zeros(0))
        if len(error) != len(values):
            error = probe = _difference(held.sample(stride), values, 1)
            if held.plain_step:
                probe = _difference(LatticeTensor.nearest(sample, held.lattice).values(), values, 1)
            elif isinstance(held.lattice, Uniform):
                nearest = LatticeTensor.nearest(exact, held.lattice)
                probe = _difference(nearest.values(), values, stride)
        return _Tally(stride, values, error, probe, np.zeros_like(error))

    def note_adoption(self, aggregate: Mapping[str, Array], adopted: Mapping[str, Array]) -> None:
        """An adopted tensor is published without error, so what adopting added is its probe."""
        self._probes = {}
        total = sum(x.size for x in aggregate.values())
        for name, x in adopted.items():
            self._probes[name] = sampled_update(x, aggregate[name], measuring_stride(x, total))

    def forget_last_round(self) -> None:
        """For a round that updates other values than the last one did, so cannot be compared."""
        self._earlier.clear()

    def drain(self, after: Mapping[str, Array]) -> dict[str, tuple[Role, UpdateStats]]:
        """Return each tensor's usual role and its statistics, and start afresh.

        ``after`` is the model that the strategy made of the replies, as far as that is known.
        With several models, a tensor's figures are those of the one with the most replies.
        """
        found: dict[str, list[_Tally]] = defaultdict(list)
        for _, tallies in self._models.values():
            for name, tally in tallies.items():
                found[name] += [tally] * bool(tally.roles)
        after = after if len(self._models) == 1 else {}
        self._models.clear()
        chosen = {
            name: max(each, key=lambda t: t.roles.total()) for name, each in found.items() if each
        }
        cohort = max((tally.roles.total() for tally in chosen.values()), default=0)
        moves = {name: _move(tally, after.get(name)) for name, tally in chosen.items()}
        self.deltas.judge(
            {
                name: Evidence(
                    t.exact, move, t.mean_delta, tensor_roles.is_short(after[name].shape)
                )
                for name, t in chosen.items()
                if (move := moves[name]) is not None and move.any()
            }
        )
        for name, gain in self.deltas.gains.items():
            if name in chosen and (as_delta := chosen[name].as_delta) and as_delta.roles:
                chosen[name] = as_delta.times(gain)
        stats = {n: self._stats(n, t, after.get(n), moves[n], cohort) for n, t in chosen.items()}
        self._mean_check.clear()
        return stats

    def _stats(
        self, name: str, tally: _Tally, after: Array | None, move: Array | None, cohort: int
    ) -> tuple[Role, UpdateStats]:
        replies, size = tally.roles.total(), len(tally.error)
        # In a tie, the role that is listed last protects the most.
        role = max(reversed(Role), key=tally.roles.__getitem__)
        mean, still, is_mean = tally.total / np.float32(replies), 0.0, True
        earlier = self._earlier.get(name)
        earlier = earlier if earlier and len(earlier.mean) == size else None
        if after is not None and move is not None:
            still = still_share(tally.exact, mean, move, after.itemsize)
            if name == self._mean_check.name:
                last = earlier.move if earlier else None
                if name in self.deltas.gains:
                    self._mean_check.expect_any_gain()
                is_mean = self._mean_check.is_mean(tally.exact, move, last, after.itemsize, cohort)
        self._earlier[name] = _Round(tally.probe, mean, move)
        stiffness, variance = _stiffness(tally.error, tally.probe, mean, earlier)
        centred = tally.exact - tally.exact.dtype.type(tally.exact.mean(dtype=float))
        return role, UpdateStats(
            values=size,
            replies=replies,
            weight=tensor_roles.mean_magnitude(tally.exact),
            spread=dot(centred, centred) / size,
            update=tally.mass / replies / size,
            energy=tally.energy / replies / size,
            noise=tally.noise / replies / size,
            aggregate=_aggregate(mean, None if role is Role.REPLACED else earlier) / size,
            error=dot(tally.error, tally.error) / size,
            stiffness=stiffness,
            stiffness_variance=variance,
            is_weight=role.is_weight,
            is_replaced=role is Role.REPLACED,
            is_followed=move is None or _squared_cosine(move, mean) > _CHANCE / size,
            still=still,
            is_mean=is_mean,
            folds=tally.folds / replies,
        )


def _move(tally: _Tally, after: Array | None) -> Array | None:
    if after is None or len(sample := after.reshape(-1)[:: tally.stride]) != len(tally.exact):
        return None
    sample = np.ascontiguousarray(sample)
    return _difference(sample, tally.exact, 1) if tensors.can_round(sample) else None


def sampled_update(x: Array, exact: Array, stride: int) -> Array:
    return _difference(x, tensors.widen(exact.reshape(-1)[::stride]), stride)


def measuring_stride(x: Array, total: int) -> int:
    """Return the stride at which to measure a tensor, in a model of ``total`` values."""
    return stride_for([x], max(x.size * MOST_VALUES // max(total, 1), _FEWEST_OF_A_TENSOR))


def _aggregate(mean: Array, earlier: _Round | None) -> float:
    """Return the energy of the mean update, less any lasting part that the strategy ignores.

    A weighted mean or a median is at rest where the plain mean of the replies is not. What is left
    of that mean recurs in every round, but is unrelated to how the strategy moved the tensor.
    """
    energy = dot(mean, mean)
    if not earlier or earlier.move is None or (lasting := dot(mean, earlier.mean)) <= 0:
        return energy
    recurs, followed = (_squared_cosine(mean, x) for x in (earlier.mean, earlier.move))
    chance = min(_CHANCE / len(mean), recurs / 2)
    share = max(followed - chance, 0) / (_USUALLY_FOLLOWED * (recurs - chance))
    change = mean - earlier.mean
    return energy if share >= 1 else min(dot(change, change) / 2 + share * lasting, energy)


def _squared_cosine(a: Array, b: Array) -> float:
    norms = dot(a, a) * dot(b, b)
    return dot(a, b) ** 2 / norms if norms else 0


def _stiffness(
    error: Array, probe: Array, mean: Array, earlier: _Round | None
) -> tuple[float, float]:
    """Regress the mean update on the rounding error. Return the slope, negated, and its variance.

    The last round's error and update are projected out of both. That removes the drift that lasts
    from round to round, and the part of this error that the last update caused.

    A value that is left as it was lags behind its drift, which would look like stiffness. So the
    regression is on the ``probe``, the error of rounding to nearest, which knows nothing of drift.
    """
    response = mean
    if earlier:
        last = _without(earlier.probe, earlier.mean)
        probe, response = (_without(_without(x, earlier.mean), last) for x in (probe, mean))
    if (energy := dot(probe, probe)) < max(_LEAST_ENERGY, _ONLY_ROUNDING * dot(error, error)):
        return 0, math.inf
    probe = probe * np.float32(1 / math.sqrt(energy))
    if dot(squares := probe * probe, squares) > 1 / _FEWEST_PROBES:
        return 0, math.inf
    slope = dot(probe, response)
    residuals = (response - np.float32(slope) * probe) * probe
    if (shown := dot(probe, error)) <= 0:
        return 0, math.inf
    return -slope / shown, dot(residuals, residuals) / shown**2


def _without(x: Array, direction: Array) -> Array:
    energy = dot(direction, direction)
    return x - np.float32(dot(x, direction) / energy) * direction if energy > _LEAST_ENERGY else x


def _difference(x: Array, sample: Array, stride: int) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(tensors.cast(tensors.widen(x.reshape(-1)[::stride]) - sample, FLOAT32))


def stats_between(
    before: Mapping[str, Array], after: Mapping[str, Array]
) -> dict[str, UpdateStats]:
    """Return what a server would measure of a round that was trained from an exact model."""
    floats = {name: x for name, x in before.items() if not tensor_roles.must_be_exact(x)}
    version = {name: LatticeTensor.nearest(x, EXACT) for name, x in floats.items()}
    sampler = UpdateSampler()
    for name, x in floats.items():
        if tensors.can_round(after[name]) and not tensors.identical(x, after[name]):
            role = Role.SHORT if tensor_roles.is_short(x.shape) else Role.WEIGHT
            sampler.add(name, after[name], floats, version, role, Noise())
    return {name: stats for name, (_, stats) in sampler.drain({}).items()}
