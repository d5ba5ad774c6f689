"""The arithmetic of a secure sum alone, with masks that cancel."""

from collections import defaultdict

import numpy as np

from fedcomp._control.controller import Controller
from fedcomp._control.plan import Conditions
from fedcomp._downlink.publisher import Publisher
from fedcomp._secagg import vectors
from fedcomp._secagg.layouts import Cohort, Layouts
from fedcomp._secagg.plan import read_masked, read_plan, write_masked, write_plan


class Sums:
    """Every round starts from the same model, under one plan of the controller's."""

    def __init__(self, model, asked=None, *, norm=None, max_weight=1000, **conditions):
        asked = asked or Controller().observe(model).plan(Conditions(**conditions))
        self.model, self.sent, self.norm = model, Publisher().publish(model, asked, {}), norm
        self.layouts, self.carried = Layouts(0, 8, max_weight, 0), defaultdict(dict)

    def round(self, updates, weights=None, nodes=None):
        """Return the mean update. ``plan`` and ``total`` are this round's."""
        nodes, rng = nodes or range(len(updates)), np.random.default_rng(0)
        weights = dict(zip(nodes, weights or [1000] * len(updates), strict=True))
        self.plan = self.layouts.plan(self.sent, Cohort(len(nodes), nodes, self.norm))
        plan, _ = read_plan(write_plan(self.plan, None), self.plan.shapes)
        sums = [0] * len(plan.counts)
        for (node, weight), update in zip(weights.items(), updates, strict=True):
            reply = {name: (x + update[name]).astype(x.dtype) for name, x in self.model.items()}
            seed = plan.round * 9999 + node
            found = vectors.contribute(plan, reply, self.model, weight, seed, self.carried[node])
            assert all(abs(x).max(initial=0) <= 2 ** (plan.limb - 1) for x in found)
            masks = [rng.integers(2**32, size=len(x)) for x in found]
            sent = [np.zeros(1, int), *((x + m) % 2**32 for x, m in zip(found, masks, strict=True))]
            for i, x in enumerate(read_masked(write_masked(sent, plan), plan)[1:]):
                sums[i] = sums[i] + x.astype(int) - masks[i]
        self.total = vectors.combine(
            plan, sums, sum(map(plan.counted, weights.values())), self.sent
        )
        self.layouts.learn(self.sent, self.plan, self.total, weights)
        return {name: self.total.model[name] - x for name, x in self.model.items()}

    @property
    def bits(self):
        """For each value, in the last round."""
        return np.dot(self.plan.counts, self.plan.widths) / sum(self.plan.sizes.values())
