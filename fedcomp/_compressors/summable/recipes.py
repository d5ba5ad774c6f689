"""The published methods that share a norm. Each also takes the arguments of ``max_norm``."""

import inspect
from typing import Any

from fedcomp._compressors.base import Compressor
from fedcomp._spec.registry import register

from .maxnorm import MaxNorm


def _recipe(name: str, summary: str, **defaults: Any) -> None:
    signature = inspect.signature(MaxNorm)

    def build(*positional: Any, **keywords: Any) -> Compressor:
        return MaxNorm(**defaults | signature.bind(*positional, **keywords).arguments)

    build.__qualname__ = build.__name__ = name
    build.__doc__ = f"{summary}\n\nSource: Vineeth 2021"
    shown = [
        p.replace(default=defaults.get(p.name, p.default)) for p in signature.parameters.values()
    ]
    build.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
    register(name)(build)


_recipe("qsgd_max_norm", "Levels j / s of the largest magnitude of any client.")
_recipe("qsgd_max_norm_biased", "qsgd_max_norm, rounded toward zero.", rounding="truncate")
_recipe(
    "nuqsgd_max_norm",
    "Levels 0 and 2^-j of the largest L2 norm of any client.",
    levels="powers-of-two",
    measure="l2",
)
_recipe(
    "nuqsgd_max_norm_biased",
    "Levels 0 and 2^-j of the largest magnitude of any client, rounded toward zero.",
    levels="powers-of-two",
    rounding="truncate",
)
_recipe(
    "qsgd_max_norm_two_scale",
    "qsgd_max_norm with a finer scale where every client's value is small.",
    bits=(6, 10),
)
_recipe(
    "qsgd_max_norm_multi_scale", "qsgd_max_norm_two_scale for any number of scales.", bits=(6, 10)
)
_recipe("global_rand_k_max_norm", "qsgd_max_norm on a shared random block of k values.", k=10_000)
_recipe(
    "global_rand_k_max_norm_two_scale",
    "qsgd_max_norm_two_scale on a shared random block of k values.",
    k=10_000,
    bits=(6, 10),
)
_recipe("qsgdbp_all_reduce", "qsgd_max_norm in words that add without carries.", coder="lanes")
