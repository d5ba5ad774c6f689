"""Compares fedcomp's range coder with constriction's ANS on a real update.

pip install constriction && python -m fedcomp_simulations.benchmarks.coder_table
"""

from collections.abc import Iterator
from functools import partial

import constriction
import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._wire.integers import write_dense
from fedcomp_kernels import cpu
from fedcomp_simulations.workloads.workload import Model

from .methods_table import silo_update
from .timing import seconds


def _ours(model: list[Array]) -> int:
    return sum(len(write_dense(integers)) for integers in model)


def _ans(model: list[Array]) -> int:
    """Code each tensor with its own histogram, charged at only a byte for each symbol used."""
    size = 0
    for integers in model:
        symbols = integers - integers.min()
        counts = np.bincount(symbols)
        if len(counts) > 1:
            coder = constriction.stream.stack.AnsCoder()
            table = constriction.stream.model.Categorical(counts / len(symbols), perfect=False)
            coder.encode_reverse(symbols, table)
            size += coder.get_compressed().nbytes + int(np.count_nonzero(counts))
    return size


def rows(update: Model) -> Iterator[str]:
    flat = np.concatenate([x.ravel() for x in update.values()])
    yield "| Step over the update's RMS | Bits per value | Bytes, over ANS | Time, over ANS |"
    yield "|--:|--:|--:|--:|"
    for step in 0.05, 1, 4, 24:
        factor = 1 / (step * float(np.sqrt(np.mean(flat**2))))
        model = [np.zeros(x.size, np.int32) for x in update.values()]
        for seed, (x, integers) in enumerate(zip(update.values(), model, strict=True)):
            positions, values = cpu.round_sparse(x.ravel(), factor, seed)
            integers[positions] = values
        ours, theirs = _ours(model), _ans(model)
        time = seconds(partial(_ours, model)) / seconds(partial(_ans, model))
        yield f"| {step} | {8 * ours / flat.size:.2f} | {ours / theirs:.2f} | {time:.2f} |"


if __name__ == "__main__":
    print(*rows(silo_update()), sep="\n")
