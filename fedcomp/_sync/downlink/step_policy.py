"""Chooses the lattice on which each tensor is published."""

import math
from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._rate import steps
from fedcomp._rate.controller import DownlinkTarget
from fedcomp._sync import tensor_roles
from fedcomp._sync.lattice import COARSEST_SHIFT, EXACT, LatticeTensor
from fedcomp._wire.steps import finest_step, step_code, step_value

# Before any movement has been seen, the model may be pretrained: about 8 bits a value.
_FIRST_STEP = 1 / 64
# A random start is as good after rounding as before, so it gets most of the coarsest step.
_ROUGH_SHARE = 0.87
# Short vectors may be constants, such as rotary frequencies. They stay exact until they move.
_SHORT_VECTOR = 4096
_FINEST_SHIFT = 10
_FARTHEST = 1 / 8
_MEMORY = 0.75  # The weight of earlier rounds in the ideal step.


class StepPolicy:
    """Steps follow the model's movement. Small tensors get finer ones, which costs little."""

    def __init__(self) -> None:
        self._target = DownlinkTarget(1, 1)
        self._ideal, self._largest_size = math.inf, 1

    def plan(self, target: DownlinkTarget, moved: Mapping[str, tuple[Array, Array]]) -> None:
        """Settle on a step, from each tensor that has moved and what it was before."""
        self._target = target
        if not moved:
            return
        sizes = [x.size for x, _ in moved.values()]
        self._largest_size, stride = max(sizes), steps.stride_for([x for x, _ in moved.values()])
        samples = [
            x.reshape(-1)[::stride].astype(float) - before.reshape(-1)[::stride].astype(float)
            for x, before in moved.values()
        ]
        magnitudes = np.concatenate(
            [
                np.abs(sample) / self._fineness(size)
                for sample, size, counts in zip(
                    samples, sizes, steps.ordinary_samples(samples), strict=True
                )
                if counts
            ]
        )
        if magnitudes.any():
            step = steps.step_for_bits(
                magnitudes, max(target.bits, 8 * target.min_bytes / sum(sizes))
            )
            step = min(step * target.stretch, target.largest_step)
            is_first = math.isinf(self._ideal)
            self._ideal = step if is_first else self._ideal**_MEMORY * step ** (1 - _MEMORY)

    def moved(self, name: str, x: Array, old: int | None) -> int:
        """Return the lattice for a tensor that is being trained."""
        coarsest = self._target.coarsest * tensor_roles.mean_magnitude(x)
        return self._lattice(name, x, old, min(self._ideal * self._fineness(x.size), coarsest))

    def first(self, name: str, x: Array, old: int | None) -> int:
        """Return the lattice for a tensor that has not been seen to move."""
        if x.ndim == 1 and x.size <= _SHORT_VECTOR and not tensor_roles.is_whole(x):
            return EXACT
        return self._lattice(name, x, old, _FIRST_STEP * tensor_roles.mean_magnitude(x))

    def rough(self, model: Mapping[str, Array]) -> dict[str, int]:
        """Return coarse lattices for those tensors of a first model that are only a random draw."""
        if not self._target.rough_start or not (names := tensor_roles.untrained(model)):
            return {}
        self._largest_size = max(model[name].size for name in names)
        share = _ROUGH_SHARE * self._target.coarsest
        steps = {name: share * tensor_roles.mean_magnitude(model[name]) for name in names}
        return {
            name: self._lattice(name, model[name], None, step * self._fineness(model[name].size))
            for name, step in steps.items()
        }

    def _fineness(self, size: int) -> float:
        return float(min(size / self._largest_size, 1) ** 0.25)

    def _lattice(self, name: str, x: Array, old: int | None, step: float) -> int:
        if tensor_roles.is_whole(x):
            return step_code(1)
        if tensor_roles.is_variance_like(name, x):
            shift = 23 + math.log2(step / tensor_roles.mean_magnitude(x))
            shift = min(max(shift, _FINEST_SHIFT), COARSEST_SHIFT)
            return old if old and old < 0 and abs(shift + old) <= 1 else -int(shift)
        step = max(step, finest := finest_step(tensors.peak(x)))
        # Changing a step costs about a bit a value, which a low rate takes long to earn back.
        slack = max(1.7, 1.5 * self._target.bits**-0.15)
        if old and old > 0 and max(step / slack, finest) <= step_value(old) <= step * slack:
            return old
        return step_code(step)


def still_fits(held: LatticeTensor, x: Array) -> bool:
    """Whether a tensor that has not really moved can stay as it was published."""
    if held.lattice == EXACT:
        return tensor_roles.barely_differs(x, held.values())
    values = tensors.widen(held.values())
    step = held.step if held.lattice > 0 else values * 2.0 ** (-held.lattice - 23)
    return bool((np.abs(tensors.widen(x) - values) <= 0.75 * step).all())


def is_near(held: LatticeTensor, x: Array) -> bool:
    """Whether clients that get ``held`` would still be training the server's tensor."""
    gap = tensors.widen(x) - tensors.widen(held.values())
    return tensor_roles.mean_magnitude(gap) <= _FARTHEST * tensor_roles.mean_magnitude(x)
