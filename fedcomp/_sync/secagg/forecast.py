"""Sets each round's plan from earlier sums, so that no client has to report a norm."""

from collections.abc import Mapping, Sequence

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.summable.maxnorm import MaxNorm
from fedcomp._sync import tensor_roles

from .plan import FINE, KEPT, MOST_COHORT, Plan, summable

# For each preset: the bits of a magnitude, and how many rounds it takes to cover the model.
_PRESETS = {"balanced": (3, 4), "max": (2, 10)}
# Room above the mean of the clients' last norms, for a client of the largest weight.
_HEADROOM = 2
_WEIGHT_MEMORY = 0.98
_SMALL = 256


class Forecast:
    """Until it has heard a sum, it trusts the range and weight that the user gave SecAgg+."""

    def __init__(self, preset: str, uplink: Compressor | None, span: float, weight: float) -> None:
        self._preset, self._uplink = preset, uplink
        self._span, self._unit = span, weight
        self._norms: dict[tuple[str, int], float] = {}
        self._round, self._knows_weights = 0, False

    def plan(self, model: Mapping[str, Array], cohort: int) -> Plan:
        if cohort > MOST_COHORT:
            raise ValueError(f"at most {MOST_COHORT} clients can be summed, not {cohort}")
        marks = {name: _mark(name, x) for name, x in model.items()}
        sizes = {name: x.size for name, x in model.items()}
        coarse = [(name, sizes[name]) for name, mark in marks.items() if not mark]
        bits, per_cycle = _PRESETS[self._preset]
        k = max(-(-sum(size for _, size in coarse) // per_cycle), 1)
        uplink = self._uplink or MaxNorm(bits, k=k, rescale=True)
        given = summable(uplink).norm
        is_wide = not self._knows_weights or not (given or self._norms.keys() >= set(coarse))
        norms = [
            mark or float(self._span if is_wide else given or self._norms[name, sizes[name]])
            for name, mark in marks.items()
        ]
        return Plan(uplink, self._round, cohort, self._unit, is_wide, norms, sizes)

    def learn(self, plan: Plan, norms: Mapping[str, float], weights: Sequence[int]) -> None:
        self._round += 1
        if any(weights):
            self._norms = {(name, plan.sizes[name]): _HEADROOM * n for name, n in norms.items()}
            self._unit = max(*weights, _WEIGHT_MEMORY * self._unit * self._knows_weights)
            self._knows_weights = True


def _mark(name: str, x: Array) -> str | None:
    """Counters and variances could not bear noise, nor could small tensors repay it."""
    if x.dtype.kind == "c" or (tensors.is_float(x.dtype) and not tensors.peak(x) < float("inf")):
        return KEPT
    is_coarse = tensors.is_float(x.dtype) and x.size > _SMALL
    return None if is_coarse and not tensor_roles.may_be_variance(name, x.shape) else FINE
