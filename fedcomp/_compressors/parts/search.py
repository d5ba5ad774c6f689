"""Finds the step at which a model's coded size meets a budget."""

import math
from collections.abc import Callable, Mapping

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Tensor
from fedcomp._wire.steps import finest_step


def coarseness(bits: float) -> float:
    """Roughly log2(step / mean magnitude) at this rate. It need only guide the search."""
    return 2.3 - 1.15 * math.log2(2 ** min(bits, 64) - 1)


def search(
    cost: Callable[[float], float],
    budget: float,
    guess: float,
    model: Mapping[str, Tensor],
    peaks: Mapping[str, float],
    tolerance: float,
) -> float:
    """Find a step whose cost is near the budget. The last call to ``cost`` has that step."""
    total = sum(map(tensors.size_of, model.values()))
    low = math.log2(finest_step(min(peaks.values())))
    high = math.log2(max(peaks.values())) + 20
    at = min(max(math.log2(guess), low), high)
    slope, last = 1.0, None
    for _ in range(40):
        spent = cost(2**at)
        if abs(spent - budget) <= max(tolerance * budget, 1):
            break
        low, high = (at, high) if spent > budget else (low, at)
        if high - low < 2**-7:  # Finer than steps can be written.
            if spent > budget:
                cost(2 ** (at := high))
            break
        miss = coarseness(8 * budget / total) - coarseness(8 * max(spent, 0.5) / total)
        if last and (last[1] - miss) * (at - last[0]) > 0:
            slope = min(max((at - last[0]) / (last[1] - miss), 0.05), 20)
        stalled = last is not None and abs(miss) > 0.7 * abs(last[1])
        last = at, miss
        at += slope * miss
        if not low < at < high or (stalled and high - low < 8) or (stalled and slope == 1):
            at = (low + high) / 2
    else:
        cost(2 ** (at := high))
    return float(2**at)
