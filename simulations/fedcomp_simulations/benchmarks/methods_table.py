"""Measures every built-in method on a real update, and rewrites the table in the docs.

python -m fedcomp_simulations.benchmarks.methods_table docs/methods.md
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedcomp._compressors.catalog import built_in
from fedcomp._payload.trial import measure
from fedcomp_simulations.workloads.workload import Model, Schedule, Workload

_START, _END = "<!-- generated table -->", "<!-- end of generated table -->"
_WARM_UP_ROUNDS = 10
_DRAWS = 5


def real_update(workload: Workload, rounds: int = _WARM_UP_ROUNDS) -> Model:
    """Return the first client's update after some rounds of plain averaging."""
    model, clients = workload.initial_model(), range(workload.schedule.per_round)
    for server_round in range(rounds):
        trained = [workload.train(model, workload.batches(c, server_round)) for c in clients]
        model = {name: np.mean([t[name] for t in trained], axis=0) for name in model}
    last = workload.train(model, workload.batches(0, rounds))
    return {name: last[name] - model[name] for name in model}


def silo_update() -> Model:
    from fedcomp_simulations.workloads import fashion, fashion_data

    return real_update(fashion.Fashion(fashion_data.load(), Schedule(10, 10, 1), seed=0))


def rows(update: Model) -> Iterator[str]:
    yield "| Name | Source | Unbiased | Bits per value | Error |"
    yield "|---|---|---|--:|--:|"
    magnitudes = {name: np.abs(x) for name, x in update.items()}
    for method in built_in():
        arrays = update if method.compressor.accepts_negative else magnitudes
        trials = [measure(arrays, method.compressor, seed) for seed in range(_DRAWS)]
        cells = [
            f"`{method.name}`" + ("" if method.compressor.accepts_negative else " (unsigned)"),
            method.source,
            "yes" if method.compressor.unbiased else "no",
            f"{np.mean([trial.bits for trial in trials]):.2f}",
            f"{np.mean([trial.error for trial in trials]):.2g}",
        ]
        yield f"| {' | '.join(cells)} |"


def rewrite(page: Path, update: Model) -> None:
    before, rest = page.read_text().split(_START)
    page.write_text("\n".join([before + _START, *rows(update), _END + rest.split(_END)[1]]))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rewrite(Path(sys.argv[1]), silo_update())
