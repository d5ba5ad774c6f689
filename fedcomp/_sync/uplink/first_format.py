"""The uplink for a client that reads only the first format, and so knows nothing of roles."""

import glob
from collections.abc import Collection, Mapping

from fedcomp._compressors.base import RAW, Compressor
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.predicates import Glob
from fedcomp._compressors.rules import Rules, When
from fedcomp._payload.methods import spec_to_send
from fedcomp._rate.statistics import UpdateStats
from fedcomp._rate.steps import nominal_noise, weighted_median
from fedcomp._sync.tensor_roles import Role

_LEAST_BITS = 2
# Such a client rounds all tensors to one step, so their updates must be within these multiples of
# the median one.
_LIKE_SCALE = 1 / 4, 32


def first_format_uplink(
    uplink: Entropy,
    latest: Mapping[str, tuple[Role, UpdateStats]],
    noise_limits: Mapping[str, float],
    exact: Collection[str],
) -> Compressor:
    """Round only what replies have shown to be plain weights, and ask for the rest exactly."""
    bits = max(uplink.bits, _LEAST_BITS)
    weights = {
        name: stats
        for name, (role, stats) in latest.items()
        if role is Role.WEIGHT
        and name not in exact
        and noise_limits.get(name, 1) > nominal_noise(bits)
    }
    if not weights:
        return RAW
    median = weighted_median(*zip(*((t.update, t.values) for t in weights.values()), strict=True))
    low, high = (median * multiple for multiple in _LIKE_SCALE)
    names = [glob.escape(name) for name, stats in weights.items() if low <= stats.update <= high]
    rules = Rules(When(Glob(*names), Entropy(bits, min_bytes=uplink.min_bytes)))
    try:
        spec_to_send(rules)
    except ValueError:  # The names are too many for a spec, or cannot be quoted in one.
        return RAW
    return rules
