"""Sets each round's plan from earlier sums, so that no client has to report anything."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.summable.maxnorm import MaxNorm
from fedcomp._rate.presets import PRESETS
from fedcomp._sync import tensor_roles
from fedcomp._sync.config import Config
from fedcomp._sync.downlink.publication import Publication
from fedcomp._sync.lineage import Lineage
from fedcomp._sync.tensor_roles import Role
from fedcomp._sync.uplink.sampler import Noise
from fedcomp._wire.envelope import fingerprint

from .fold_forecast import FoldForecast
from .plan import FINE, KEPT, MOST_COHORT, Plan, summable

# For each preset: the bits of a magnitude, and how many rounds it takes to cover the model.
_PRESETS = {"balanced": (3, 4), "max": (2, 10)}
# The sum does not show the clients' noise, so a model that is too stiff for its preset gets a
# fixed, fine rate: every value, with the first number of bits, or the second if it is very stiff.
_DENSE_BITS, _VERY_STIFF = (8, 16), 0.05
# A tensor leaves the blocks by itself once their noise has this undone share.
_UNSTABLE = 1
# Room above the mean of the clients' last norms, for a client of the largest weight.
_HEADROOM = 2
# A guess at a folded tensor's largest value over its norm, in case it goes back to blocks.
_PEAK = 8
_WEIGHT_MEMORY = 0.98
_LONGEST_FINE_VECTOR = 2**14
_CHANNEL = "parameters"


class Forecast:
    """Until it has heard a sum, it trusts the range and weight that the user gave SecAgg+."""

    def __init__(self, config: Config, span: float, weight: float) -> None:
        self._config, self._span, self._unit = config, span, weight
        self._norms: dict[tuple[str, int], float] = {}
        self._round, self._knows_weights = 0, False
        self._stiffness: dict[str, float] = {}
        self._replaced: set[str] = set()
        self._is_drawn = False
        self.folds = FoldForecast()

    def plan(self, model: Mapping[str, Array], cohort: int) -> Plan:
        if cohort > MOST_COHORT:
            raise ValueError(f"at most {MOST_COHORT} clients can be summed, not {cohort}")
        exact = self._config.exact_names(_CHANNEL, model)
        marks = {name: self._mark(name, x, name in exact) for name, x in model.items()}
        sizes = {name: x.size for name, x in model.items()}
        coarse = {name: sizes[name] for name, mark in marks.items() if not mark}
        uplink = self._config.uplink or self._preset_uplink(coarse)
        if not self._config.uplink and summable(uplink).k:
            noise = _PRESETS[self._config.preset][1] - 1
            marks |= {
                name: FINE for name in coarse if self._stiffness.get(name, 0) * noise > _UNSTABLE
            }
        given = summable(uplink).norm
        is_wide = not self._knows_weights or not (
            given or all((name, sizes[name]) in self._norms for name in marks if not marks[name])
        )
        norms = [
            mark or float(self._span if is_wide else given or self._norms[name, sizes[name]])
            for name, mark in marks.items()
        ]
        seed = self._config.seed
        seed = None if seed is None else int.from_bytes(fingerprint(str(seed), self._round)[:4])
        return Plan(uplink, self._round, cohort, self._unit, is_wide, norms, sizes, seed)

    def learn(self, plan: Plan, norms: Mapping[str, float], weights: Sequence[int]) -> None:
        self._round += 1
        if any(weights):
            self._norms = {
                (name, plan.sizes[name]): _HEADROOM * norm * (_PEAK if name in plan.fold else 1)
                for name, norm in norms.items()
            }
            self._unit = max(*weights, _WEIGHT_MEMORY * self._unit * self._knows_weights)
            self._knows_weights = True

    def measure(
        self,
        plan: Plan,
        mean: Mapping[str, Array],
        norms: Mapping[str, float],
        lineage: Lineage,
        sent: Publication,
    ) -> None:
        """Let the lineage judge the mean of the replies, as if it were the only one."""
        self._replaced = set()
        for name, x in mean.items():
            exact = sent.exact[name]
            if x is exact or tensor_roles.must_be_exact(x) or tensor_roles.must_be_exact(exact):
                continue
            gain = plan.gain(name) if name in plan.coarse else 1
            # Keeping one block in several multiplies the update's energy by their number.
            is_weight = name in plan.coarse and name not in plan.fold.whole
            role = Role.WEIGHT if is_weight else sent.roles[name]
            if tensor_roles.was_replaced(exact + (x - exact) / np.float32(gain**0.5), exact):
                role = Role.REPLACED
                self._replaced.add(name)
            elif role in (Role.REPLACED, Role.DISCRETE):
                role = Role.MIXED
            is_folded = name in plan.fold
            noise = Noise(gain - 1, is_folded, gain * is_folded)
            lineage.sampler.add(name, x, sent.exact, sent.version, role, noise)
        if summable(plan.uplink).k:
            lineage.sampler.forget_last_round()
        lineage.close_round({})
        self._stiffness = {
            n: c.stiffness for n, c in lineage.costs.items() if n not in self._replaced
        }
        self._is_drawn = bool(lineage.drawn)
        next_norms = {name: _HEADROOM * norm for name, norm in norms.items()}
        self.folds.measure(plan, mean, next_norms, lineage, sent)

    def _preset_uplink(self, coarse: Mapping[str, int]) -> Compressor:
        bits, per_cycle = _PRESETS[self._config.preset]
        total = sum(coarse.values())
        weighted = sum(self._stiffness.get(name, 0) * size for name, size in coarse.items())
        stiffness = weighted / max(total, 1)
        allowed = PRESETS[self._config.preset].shares(stiffness, is_drawn=self._is_drawn)
        if stiffness * (per_cycle - 1) > allowed.up:
            return MaxNorm(_DENSE_BITS[stiffness > _VERY_STIFF])
        return MaxNorm(bits, k=max(-(-total // per_cycle), 1), rescale=True)

    def _mark(self, name: str, x: Array, is_exact: bool) -> str | None:
        """Only even weights can bear noise, and small tensors would not repay it."""
        is_float = tensors.is_float(x.dtype)
        if x.dtype.kind == "c" or (is_float and not tensors.peak(x) < float("inf")):
            return KEPT
        is_vector = lines.is_vector(x.shape) and x.size <= _LONGEST_FINE_VECTOR
        if is_exact or not is_float or is_vector or tensor_roles.is_short(x.shape):
            return FINE
        if self._config.uplink:
            return FINE if x.min() >= 0 and x.min() < x.max() / 4 else None
        is_even = name in self.folds.names or tensor_roles.content_of(x).role in (
            Role.WEIGHT,
            Role.SPARSE,
        )
        return None if is_even and name not in self._replaced else FINE
