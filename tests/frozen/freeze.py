"""Adds a fixture for each case that has none: python tests/frozen/freeze.py

Existing fixtures are never rewritten. They are what earlier releases produced.
"""

import base64
import hashlib
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

import fedcomp
from helpers import SPECS, normal, suited

FOLDER = Path(__file__).parent


def text(data):
    return base64.b64encode(data).decode()


def digest(arrays):
    summary = hashlib.sha256()
    for name, x in arrays.items():
        summary.update(f"{name} {x.dtype} {x.shape}".encode() + x.tobytes())
    return summary.hexdigest()


def small_model(spec):
    model = {
        "weight": normal(9, 17),
        "tied": normal(9, 17),
        "half": normal(5, 6, seed=1, dtype=ml_dtypes.bfloat16),
        "running_var": np.exp(normal(20, seed=2, scale=5, dtype=np.float64)),
        "count": np.array(7),
        "mask": normal(11) > 0,
    }
    return {name: suited(spec, x) for name, x in model.items()}


def large_model(spec):
    """Large enough to reach the coders that small tensors do not, yet few bytes."""
    if spec.startswith(("lowrank", "sketch", "fold")):
        return {"x": normal(400, 6) @ normal(6, 300, seed=1) + normal(400, 300, seed=2)}
    return {"x": np.tile(np.float32([1, 0, -1, 1, 1, 5, 0, 0, -1, 1]), 10_000).reshape(250, -1)}


def two_segments():
    x = np.zeros((2050, 2048), np.float32)
    x[::1000, :600] = normal(3, 600)
    return x


def with_outliers():
    x = normal(100, 120) * np.float32(2) ** (np.arange(120) % 12)
    x[3, 3], x[7] = 1e4, 0
    return x


# A tensor for each lattice of ``auto``, and for each coder beneath them.
TENSORS = {
    "weight": lambda: normal(40, 50),
    "large weight": lambda: normal(260, 260),
    "float64 weight": lambda: normal(40, 50, dtype=np.float64),
    "float16 weight": lambda: normal(40, 50, dtype=np.float16),
    "bfloat16 weight": lambda: normal(40, 50, dtype=ml_dtypes.bfloat16),
    "kernel": lambda: normal(16, 12, 3, 3),
    "uneven weight": lambda: normal(60, 17) * np.float32(4) ** np.arange(-8, 9, dtype=np.float32),
    "uneven vector": lambda: normal(5000) * np.repeat(np.float32([1, 1e-3]), 2500),
    "pruned weight": lambda: normal(40, 50) * (normal(40, 50, seed=1) > 1),
    "positive": lambda: np.exp(normal(20, 30, scale=4)),
    "positive float64": lambda: np.exp(normal(20, 30, scale=4, dtype=np.float64)),
    "shares": lambda: np.clip(normal(20, 30), 0, 1),
    "mixed": lambda: normal(20, 30) ** 7,
    "mixed float64": lambda: normal(20, 30, dtype=np.float64) ** 7,
    "far from zero": lambda: 1000 + normal(20, 30),
    "whole numbers": lambda: np.rint(normal(20, 30, scale=9)),
    "two values": lambda: np.where(normal(40, 50) > 0, np.float32(0.3), np.float32(-0.7)),
    "symmetric": lambda: normal(30, 30) + normal(30, 30).T,
    "short": lambda: normal(20),
    "two segments": two_segments,
    "whole numbers in two segments": lambda: np.rint(5 * two_segments()),
}
OTHER_METHODS = {
    "entropy(bits=0.01)": two_segments,
    "topk(sparse_rate=0.9999)": two_segments,
    "entropy(bits=3)": lambda: normal(60, 70),
    "sketch(bits=0.1)": with_outliers,
    "fold(times=4)": with_outliers,
    "sketch(bits=1.2)": lambda: normal(60, 70),
}
LARGE_SPECS = [
    "topk(sparse_rate=0.3, values=entropy(bits=0.3, rounding=nearest))",
    "lowrank(bits=0.3)",
    "sketch(bits=0.7)",
]
# By file and case: the spec, and a call that gives the arrays.
CASES = {
    "payloads-v1.json": {spec: (spec, lambda s=spec: small_model(s)) for spec in SPECS},
    "large-v1.json": {spec: (spec, lambda s=spec: large_model(s)) for spec in LARGE_SPECS},
    "auto-v1.json": {name: ("auto", lambda f=f: {"x": f()}) for name, f in TENSORS.items()},
    "coders-v1.json": {s: (s, lambda f=f: {"x": f()}) for s, f in OTHER_METHODS.items()},
}


def freeze(spec, arrays):
    data = fedcomp.encode(arrays(), spec, seed=0)
    return {"payload": text(data), "decoded": digest(fedcomp.decode(data))}


if __name__ == "__main__":
    for name, cases in CASES.items():
        path = FOLDER / name
        frozen = json.loads(path.read_text()) if path.exists() else {}
        frozen |= {case: freeze(*cases[case]) for case in cases if case not in frozen}
        path.write_text(json.dumps(frozen, indent=1) + "\n")
