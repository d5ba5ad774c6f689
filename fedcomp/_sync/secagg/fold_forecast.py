"""Adds folding to a round's plan, from what earlier sums have shown."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.tensors import Array
from fedcomp._rate.folds import plan_folds
from fedcomp._sync.downlink.publication import Publication
from fedcomp._sync.lineage import Lineage
from fedcomp._sync.tensor_roles import Role, is_short
from fedcomp._wire.envelope import fingerprint

from .folded import SummedFold, survey
from .plan import FINE, Plan

# A grid that no client has measured yet reaches this multiple of the mean update.
_UNMEASURED_HEADROOM = 8


class FoldForecast:
    """The first sum is of a block, and serves as a survey of which tensors can be folded."""

    def __init__(self) -> None:
        self._lineage: Lineage | None = None
        self._suspects: dict[str, Array] = {}
        self._first_spreads: dict[str, float] = {}
        # The norms of tensors that were folded or whole, and guesses at those that may be next.
        self._norms: dict[str, float] = {}

    @property
    def names(self) -> frozenset[str]:
        """The tensors that are still being folded."""
        return self._lineage.folding.candidates if self._lineage else frozenset()

    def settle(self, plan: Plan, model: Mapping[str, Array], all_can_fold: bool) -> Plan:
        """Return the plan with whatever can be folded."""
        if not (lineage := self._lineage):
            return plan
        usable = plan.coarse if all_can_fold and plan.method.k and not plan.is_wide else {}
        found = {
            name: (lineage.latest[name][1], lineage.costs[name])
            for name in self.names & self._suspects.keys() & usable.keys()
            if self._norms.get(name) and len(self._suspects[name]) == lines.count(model[name].shape)
        }
        folds = plan_folds(found, self._first_spreads, plan.cohort, plan.round)
        shared = lineage.folding.narrow(folds, model, fingerprint(plan.seed, plan.round))
        if not shared.columns:
            return plan
        pairs = list(zip(plan.sizes, plan.norms, strict=True))
        whole = frozenset(
            n
            for n, norm in pairs
            if norm == FINE and self._norms.get(n) and is_short(model[n].shape)
        )
        norms = [self._norms[n] if n in whole or n in shared.columns else norm for n, norm in pairs]
        suspects = {name: self._suspects[name] for name in shared.columns}
        return replace(plan, norms=norms, fold=SummedFold(shared, suspects, whole))

    def measure(
        self,
        plan: Plan,
        mean: Mapping[str, Array],
        norms: Mapping[str, float],
        lineage: Lineage,
        sent: Publication,
    ) -> None:
        """Take in a round that the lineage has judged. ``norms`` are those for the next."""
        self._lineage, self._norms = lineage, {}
        lineage.folding.open(plan.fold.shared, sent)
        for name in self.names & plan.coarse.keys() & lineage.latest.keys():
            stats = lineage.latest[name][1]
            self._norms[name] = _UNMEASURED_HEADROOM * math.sqrt(stats.energy)
            if name not in self._first_spreads and name in plan.positions:
                self._first_spreads[name] = stats.spread
                if (
                    found := survey(mean[name] - sent.exact[name], plan.positions[name])
                ) is not None:
                    self._suspects[name] = found
        for name, x in mean.items():
            role = lineage.latest[name][0] if name in lineage.latest else None
            if (
                self.names
                and sent.version[name].plain_step
                and sent.roles[name] is Role.SHORT
                and role is Role.SHORT
            ):
                change = tensors.widen(x) - tensors.widen(sent.exact[name])
                self._norms[name] = _UNMEASURED_HEADROOM * tensors.peak(change)
        self._norms |= {n: norms[n] for n in self._norms if n in plan.fold or n in plan.fold.whole}
