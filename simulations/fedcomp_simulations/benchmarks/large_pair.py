"""Times `fedcomp compare` on two checkpoints of GPT-2's shapes, and reads its peak memory.

python -m fedcomp_simulations.benchmarks.large_pair [.safetensors | .pt | .npz]
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fedcomp._cli.files.write import write

_WIDTH = 768
_BLOCK = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}


def save_pair(before: Path, after: Path) -> None:
    shapes = {"tokens": (50257, _WIDTH), "positions": (1024, _WIDTH)}
    for block in range(12):
        shapes |= {f"{block}.{k}": (m * _WIDTH, n * _WIDTH) for k, (m, n) in _BLOCK.items()}
    rng = np.random.default_rng(0)
    model = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    write(before, model)
    for x in model.values():
        x += rng.laplace(0, 1e-4, x.shape).astype(np.float32)
    write(after, model)


def main(suffix: str = ".safetensors") -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name + suffix) for name in ("before", "after")]
        # In another process, because a child's peak memory starts from its parent's.
        saver = multiprocessing.get_context("spawn").Process(target=save_pair, args=paths)
        saver.start()
        saver.join()
        size, started = sum(path.stat().st_size for path in paths), time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "fedcomp", "compare", *paths])
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("compare failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"\nTwo files of {size / 2e6:.0f} MB: {time.perf_counter() - started:.0f} s, "
        f"and {peak / 1e6:.0f} MB at the peak, or {peak / size:.2f} times their size"
    )


if __name__ == "__main__":
    main(*sys.argv[1:2])
