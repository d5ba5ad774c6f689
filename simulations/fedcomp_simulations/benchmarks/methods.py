"""The methods that benchmarks compare, as options to CompressedStrategy."""

from typing import Any

import fedcomp

from . import nncodec, published  # noqa: F401 (importing these registers their compressors)

PLAIN = "plain"
# Secure aggregation, clipping on the clients or on the server, and the first two together.
PRIVACY = "secagg", "clientclip", "serverclip", "secaggclip"
# SparseLoCo (Sarfi et al. 2025) sends 64 of each 4,096 values, with 2 bits each.
_TWO_BITS = "quantize(bits=2, group=64, levels=[-1, -0.55, 0.55, 1], rounding=nearest)"
_SPARSE_LOCO = f"chunked_topk({1 - 64 / 4096}, values={_TWO_BITS})"


def _both_ways(spec: str, *, feedback: bool = False) -> dict[str, Any]:
    """Peers get the downlink too. There, what one round misses is always sent in the next."""
    return {"uplink": f"feedback(inner={spec})" if feedback else spec, "downlink": spec}


METHODS: dict[str, dict[str, Any] | None] = {
    PLAIN: None,
    "balanced": {"preset": "balanced"},
    "max": {"preset": "max"},
    "lossless": {"preset": "lossless"},
    "ratio100": {"ratio": 100},
    "topk": _both_ways("topk(sparse_rate=0.99)", feedback=True),
    "qsgd": _both_ways("qsgdwec"),
    "nf4": _both_ways("nf4"),
    "eden": _both_ways("eden(bits=1)"),
    "signsgd": _both_ways("scaled_sign", feedback=True),
    "powersgd": _both_ways("power_sgd", feedback=True),
    "sparseloco": {"uplink": f"decayed_feedback(inner={_SPARSE_LOCO})", "downlink": _SPARSE_LOCO},
    "nncodec": _both_ways("nncodec", feedback=True),
}
PRIVATE_METHODS: dict[str, dict[str, Any] | None] = dict.fromkeys(PRIVACY) | {
    f"{privacy}-{preset}": {"preset": preset}
    for privacy in PRIVACY
    for preset in ("balanced", "max")
}


def options(method: str) -> dict[str, Any] | None:
    """Any other name is the spec of an uplink, beside the default downlink."""
    named = METHODS | PRIVATE_METHODS
    return named[method] if method in named else {"uplink": fedcomp.from_spec(method)}


def baseline(method: str) -> str:
    return method.partition("-")[0] if method in PRIVATE_METHODS else PLAIN
