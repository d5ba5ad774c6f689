"""Compares ``lowrank`` with NNCodec on real updates, at equal bytes.

python -m fedcomp_simulations.benchmarks.lowrank_table [UPDATE.npz ...]

Without files it makes three updates, which needs Fashion-MNIST and the ``bench`` extra.
"""

import math
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

import fedcomp
from fedcomp_simulations.workloads import catalog
from fedcomp_simulations.workloads.workload import Model

from .methods_table import real_update
from .nncodec import import_nncodec

_RATES = 0.1, 0.25, 1, 2


def _decibels(update: Model, decoded: Model) -> float:
    energy = sum(np.sum(x**2, dtype=float) for x in update.values())
    error = sum(
        np.sum((decoded[n].reshape(x.shape) - x) ** 2, dtype=float) for n, x in update.items()
    )
    return 10 * math.log10(energy / error)


def _nncodec(update: Model, rates: list[float], lambda_scale: float) -> list[tuple[float, float]]:
    """Return decibels and seconds at each rate, between the two nearest of its steps."""
    nnc, count = import_nncodec(), sum(x.size for x in update.values())

    @cache
    def measure(qp: int) -> tuple[float, float, float]:
        arrays, start = {name: x.copy() for name, x in update.items()}, time.perf_counter()
        data = nnc.compress(
            arrays,
            bitstream_path=None,
            qp=qp,
            nonweight_qp=qp,
            use_dq=True,
            lambda_scale=lambda_scale,
            return_bitstream=True,
        )
        seconds = time.perf_counter() - start
        return 8 * len(data) / count, _decibels(update, nnc.decompress(data)), seconds

    energy = sum(np.sum(x**2, dtype=float) for x in update.values())
    qp, results = round(2 * math.log2(energy / count)) + 4, []
    for rate in rates:
        while measure(qp)[0] > rate:
            qp += 1
        while measure(qp - 1)[0] < rate:
            qp -= 1
        bits, decibels, seconds = zip(measure(qp), measure(qp - 1), strict=True)
        results.append((float(np.interp(rate, bits, decibels)), min(seconds)))
    return results


def rows(label: str, update: Model) -> Iterator[str]:
    count, ours = sum(x.size for x in update.values()), []
    fedcomp.encode(update, "lowrank(bits=4)")  # Loads the compiled code.
    for rate in _RATES:
        start = time.perf_counter()
        data = fedcomp.encode(update, f"lowrank(bits={rate})")
        seconds = time.perf_counter() - start
        ours.append((8 * len(data) / count, _decibels(update, fedcomp.decode(data)), seconds))
    peers = [_nncodec(update, [bits for bits, _, _ in ours], scale) for scale in (0, 0.5)]
    for rate, (bits, decibels, seconds), *theirs in zip(_RATES, ours, *peers, strict=True):
        best, fastest = max(found[0] for found in theirs), min(found[1] for found in theirs)
        cells = f"{bits:.3f} | {decibels:.2f} | {best:.2f} | {fastest / seconds:.1f}x"
        yield f"| {label} | {rate} | {cells} |"


def _updates(paths: list[str]) -> Iterator[tuple[str, Model]]:
    for path in paths:
        yield Path(path).stem, dict(np.load(path))
    if not paths:
        for name, label, rounds in (
            ("silo", "CNN, SGD", 10),
            ("text", "transformer, Adam", 2),
            ("finetune", "ResNet-18 but for its last stage, AdamW", 1),
        ):
            update = real_update(catalog.build(name, 0), rounds)
            # NNCodec runs dozens of times, and the last stage would quadruple that.
            trained = [
                key for key in update if key.endswith(("weight", "bias")) and "layer4" not in key
            ]
            yield label, {key: update[key].astype(np.float32) for key in trained}


if __name__ == "__main__":
    print("| Update | Bits asked | Bits used | `lowrank`, dB | NNCodec, dB | Encoding speed |")
    print("|---|--:|--:|--:|--:|--:|")
    for item in _updates(sys.argv[1:]):
        print(*rows(*item), sep="\n", flush=True)
