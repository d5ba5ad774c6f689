"""Chooses the lattice on which each tensor is published, from its role and its movement."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.tensors import Array
from fedcomp._rate import steps
from fedcomp._rate.controller import DownlinkTarget, TensorLimits
from fedcomp._sync import random_start
from fedcomp._sync.lattice import Lattice, Uniform
from fedcomp._sync.tensor_roles import Content, Role

from .rounding import FIRST_STEP, discrete_lattice, relative_lattice, uniform_lattice

_MEMORY = 0.75  # The weight of earlier rounds in the ideal step.
# Tensors that move between these multiples of the median tensor's movement share its step.
_LIKE_SCALE = 1 / 2, 16
# Tensors that move more than the first multiple may coarsen it by no more than the second.
_FAST, _MOST_COARSENING = 4, 3
# A tensor that does not share the step gets at most this multiple of its own movement.
_RESOLVED = 4
# A step that is known to be harmless may be up to this multiple of the one that the rate gives.
_BEYOND_THE_RATE = 2
# The band over a round's movement, and its limits in steps.
_BAND, _WIDEST_BAND, _WIDEST_BAND_OF_A_CHANGE = 0.5, 1 / 8, 1 / 4
_FIRST_UNEVEN_STEP = 1 / 8
# Until training has undone the first share of an error, the first step will do. Until the second,
# the fine one will, which is over a tensor's mean magnitude.
_HARDLY_UNDONE, _PARTLY_UNDONE, _FINE_STEP = 0.01, 0.1, 1 / 16
# But clients cannot follow a tensor on a step that is this many times its largest movement.
_FOLLOWED = 100
# Where nothing has been measured, a step is at most these shares of the movement and of the values.
_BLIND_STEP = 1 / 2, 1 / 16


@dataclass(frozen=True)
class Movement:
    """How a tensor has changed since the last version, with any scales divided out.

    ``sample`` has magnitudes. ``size`` is the typical one, which entries that stood still do not
    lower. ``rms`` is of the change as it is.
    """

    sample: Array
    size: float
    rms: float

    @classmethod
    def of(cls, x: Array, before: Array, content: Content, stride: int) -> "Movement":
        new, old = (tensors.widen(y).reshape(-1) for y in (x, before))
        if content.scales or not new.dtype == old.dtype == tensors.FLOAT32:
            change = new - old
            even = (content.scales.divide(change) if content.scales else change).reshape(-1)
            sample, mass = even[::stride], tensors.magnitude_stats(even).mass
            energy, whole = tensors.energy(even), tensors.energy(change)
        else:
            sample, (mass, energy) = (
                new[::stride] - old[::stride],
                backend.cpu().change_sums(new, old),
            )
            whole = energy
        size = energy / mass if mass else 0
        return cls(np.abs(sample, dtype=float), size, math.sqrt(whole / x.size))


class StepPolicy:
    """Steps follow the model's movement. Small tensors get finer ones, which costs little."""

    def __init__(self) -> None:
        self._target = DownlinkTarget(1, 1)
        self._ideal = math.inf
        self._shares: dict[str, float] = {}  # Each weight's step, over the ideal one.
        self._first_steps: dict[str, float] = {}
        self._largest_moves: dict[str, float] = {}

    def plan(self, target: DownlinkTarget, weights: Mapping[str, tuple[int, Movement]]) -> None:
        """Settle on a step, from the size and the movement of each weight that has moved."""
        self._target, self._shares = target, {}
        if not (weights := {name: item for name, item in weights.items() if item[1].size}):
            return
        counts = [count for count, _ in weights.values()]
        sizes = {
            name: move.size * self._trained_share(name, move) for name, (_, move) in weights.items()
        }
        median, magnitudes = steps.weighted_median(list(sizes.values()), counts), {}
        for name, (count, move) in weights.items():
            ratio = sizes[name] / median
            scale = ratio / min(max(ratio, _LIKE_SCALE[0]), _LIKE_SCALE[1])
            self._shares[name] = scale * _fineness(count, max(counts))
            magnitudes[name] = move.sample * (sizes[name] / move.size / self._shares[name])
        if (sample := np.concatenate(list(magnitudes.values()))).any():
            bits = max(target.bits, 8 * target.min_bytes / sum(counts))
            step = steps.step_for_bits(sample, bits)
            slow = np.concatenate([x for n, x in magnitudes.items() if sizes[n] <= _FAST * median])
            if len(slow) < len(sample) and slow.any():
                step = min(step, _MOST_COARSENING * steps.step_for_bits(slow, bits))
            step *= target.stretch
            is_first = math.isinf(self._ideal)
            self._ideal = step if is_first else self._ideal**_MEMORY * step ** (1 - _MEMORY)

    def moved(
        self, name: str, x: Array, content: Content, move: Movement, old: Lattice | None
    ) -> Lattice:
        """Return the lattice for a tensor that is being trained."""
        if content.role is Role.DISCRETE:
            return discrete_lattice(x)
        limits, target = self._limits(name), self._target
        # The error of rounding to nearest is the step over the root of 12.
        bearable = math.sqrt(12) * limits.error if limits else math.inf
        if not content.role.is_weight and content.role is not Role.SHORT:
            finest = min(bearable, _RESOLVED * move.size) if move.size else bearable
            return relative_lattice(x, content, finest, old)
        per_error = move.size / move.rms if content.scales and move.rms else 1
        bearable *= per_error
        coarsest = target.coarsest
        if content.role is Role.SHORT:
            coarsest = _FINE_STEP if target.rough_step and limits else FIRST_STEP
        if content.is_sparse or content.scales:  # A few values may carry most of such a tensor.
            coarsest = min(coarsest, 1 / 4)
        shared = self._ideal * self._shares.get(name, math.inf)
        if limits and content.role.is_weight:
            harmless = math.sqrt(12) * limits.harmless * per_error
            shared = max(shared, min(harmless, _BEYOND_THE_RATE * shared))
        step = min(shared, bearable, coarsest * content.magnitude)
        if content.role is Role.SHORT and move.size:
            step = min(step, _RESOLVED * move.size)
        if target.tensors is not None and not limits:
            step = min(step, _BLIND_STEP[0] * move.size, _BLIND_STEP[1] * content.magnitude)
        if limits and content.role.is_weight and isinstance(old, Uniform):
            floor = self._floor(name, content, move, limits)
            step = max(step, min(floor, old.step, coarsest * content.magnitude))
        # Changing a step costs about a bit a value, which a low rate takes long to earn back.
        return uniform_lattice(x, content, step, old, slack=max(1.7, 1.5 * target.bits**-0.15))

    def band(
        self, name: str, content: Content, move: Movement, old: Lattice, new: Lattice
    ) -> float:
        """Return how many steps past the halfway point a value may be, and still stay as it is.

        A value that wavers around that point would otherwise be sent again and again. The band is
        about one round's movement, so clients lag by no more than that. When the step grows, it
        also spares most of the values that were rounded the other way before.
        """
        is_plain = content.role.is_weight and not content.has_zeros
        if not (
            is_plain and isinstance(new, Uniform) and self._target.may_lag and self._limits(name)
        ):
            return 0
        if isinstance(old, Uniform) and old.step < new.step:
            return _WIDEST_BAND_OF_A_CHANGE
        return min(_BAND * move.size / new.step, _WIDEST_BAND)

    def rough(
        self, model: Mapping[str, Array], contents: Mapping[str, Content]
    ) -> dict[str, Lattice]:
        """Return the lattices of a first model's weights, where training needs no fine ones."""
        target, lattices = self._target, {}
        drawn = random_start.untrained(model) if target.rough_step else []
        names = [name for name in model if contents[name].role.is_weight]
        names = [name for name in names if not contents[name].offset_bits]
        largest = max((model[name].size for name in names), default=1)
        for name in names:
            x, content = model[name], contents[name]
            share = target.first_step or 0
            if content.role is not Role.WEIGHT:  # A few values may carry most of such a tensor.
                share = min(share, _FIRST_UNEVEN_STEP)
            elif name in drawn:
                share = target.rough_step
            if (share := share * _fineness(x.size, largest)) > FIRST_STEP:
                self._first_steps[name] = share * content.magnitude
                lattices[name] = uniform_lattice(x, content, self._first_steps[name])
        return lattices

    def _floor(self, name: str, content: Content, move: Movement, limits: TensorLimits) -> float:
        """Return the step that will do however small the learning rate is.

        A finer one costs every client a bit a value or more. The server's model gains from it only
        as training makes up for the rounding error, which at such a rate takes long.
        """
        self._largest_moves[name] = max(move.size, self._largest_moves.get(name, 0))
        floor = _FINE_STEP * content.magnitude if limits.undone < _PARTLY_UNDONE else 0
        if limits.undone < _HARDLY_UNDONE:
            floor = max(floor, self._first_steps.get(name, 0))
        return min(floor, _FOLLOWED * self._largest_moves[name])

    def _limits(self, name: str) -> TensorLimits | None:
        return (self._target.tensors or {}).get(name)

    def _trained_share(self, name: str, move: Movement) -> float:
        """Movement that training does not explain earns no coarseness."""
        limits = self._limits(name)
        return min(limits.stride / move.rms, 1) if limits and limits.stride and move.rms else 1


def _fineness(size: int, largest: int) -> float:
    return float((size / largest) ** 0.25)
