"""Where Flower's central differential privacy puts the clipping norm."""

import math

from flwr.app import RecordDict

_NORM_KEYS = "clipping_norm", "dpfedavg_clip_norm"


def clipping_norm(content: RecordDict) -> float | None:
    """Return the number under one of Flower's keys for it. An app may mean something else by it."""
    norms = (config.get(key) for config in content.config_records.values() for key in _NORM_KEYS)
    return next((float(x) for x in norms if isinstance(x, int | float) and 0 < x < math.inf), None)
