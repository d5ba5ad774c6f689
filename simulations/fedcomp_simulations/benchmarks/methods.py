"""The methods that benchmarks compare, as options to CompressedStrategy."""

import importlib
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any, cast
from unittest import mock

import numpy as np

import fedcomp
from fedcomp._arrays.tensors import Array, Shape

PLAIN, SECAGG = "plain", "secagg"


def import_nncodec() -> ModuleType:
    # Its training helpers import pandas, OpenCV and torchvision, which coding arrays never uses.
    helpers = SimpleNamespace(
        tensorflow_model=mock.Mock(), pytorch_model=mock.Mock(), use_case_init=None
    )
    sys.modules.setdefault("nncodec.framework", cast(Any, helpers))
    return importlib.import_module("nncodec.nnc")


@fedcomp.register("nncodec")
@dataclass(frozen=True)
class NNCodec(fedcomp.Compressor):
    """Fraunhofer HHI's package, with its trellis, and a step of 2^(qp/4) for every tensor."""

    qp: int = -34

    def compress_array(self, x: Array, seed: int) -> list[Any]:
        model = {"w.weight": np.array(x, np.float32, ndmin=2)}
        options = {"qp": self.qp, "nonweight_qp": self.qp, "return_bitstream": True}
        return [bytes(import_nncodec().compress(model, bitstream_path=None, **options))]

    def decompress_array(self, parts: list[Any], shape: Shape) -> Array:
        decoded: Array = import_nncodec().decompress(bytearray(parts[0]))["w.weight"]
        return decoded.reshape(shape)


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
    "nncodec": _both_ways("nncodec", feedback=True),
}
# For CompressedSecAgg.
SECURE_METHODS: dict[str, dict[str, Any] | None] = {
    SECAGG: None,
    "secagg-balanced": {"preset": "balanced"},
    "secagg-max": {"preset": "max"},
}


def options(method: str) -> dict[str, Any] | None:
    """Any other name is the spec of an uplink, beside the default downlink."""
    named = METHODS | SECURE_METHODS
    return named[method] if method in named else {"uplink": fedcomp.from_spec(method)}


def baseline(method: str) -> str:
    return SECAGG if method in SECURE_METHODS else PLAIN
