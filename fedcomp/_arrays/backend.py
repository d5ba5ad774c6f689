"""What fedcomp asks of a kernel back end.

``fedcomp_kernels.reference``, ``folding`` and ``sketching`` define the answers of those in both.
Each back end is a module. It is imported on first use, because Numba and Triton are slow to load.
Operands are flat arrays, Centres or Differences. An ``Any`` result is an array beside its operand.
"""

import functools
import importlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedcomp_kernels.operands import (
    ContentSums,
    FloatingGrid,
    LineCodes,
    MagnitudeStats,
    ReplyProfile,
    Scaled,
    Segment,
    Sketched,
    Sparse,
    WhiteningRule,
)
from fedcomp_kernels.reference import Bytes, Floats

# The oldest whose kernels' output has been checked on a GPU.
_OLDEST_TRITON = 3, 6


class Backend(Protocol):
    """The kernels that both the CPU and the GPU have."""

    def magnitude_stats_all(self, operands: Sequence[Any], /) -> list[MagnitudeStats]: ...

    def gather(
        self, operands: Sequence[Any], runs: Sequence[NDArray[np.int64] | None], /
    ) -> Sequence[Any]: ...

    def round_segments(
        self,
        operands: Sequence[Any],
        factors: Sequence[float],
        seeds: Sequence[int | None],
        length: int,
        /,
    ) -> Iterator[Segment]: ...

    def quantize_all(
        self,
        operands: Sequence[Any],
        bits: int,
        group: int,
        seeds: Sequence[int | None],
        table: Floats | None,
        scales: Sequence[float],
        /,
    ) -> list[tuple[Bytes, Floats]]: ...

    def unpack_dequantize(
        self, data: Any, scales: Any, bits: int, group: int, count: int, table: Floats | None, /
    ) -> Any: ...

    def reply_sums(
        self, operands: Sequence[Any], widths: Sequence[int], /
    ) -> list[ReplyProfile]: ...

    def find_zeros(self, operands: Sequence[Any], /) -> list[NDArray[np.int32]]: ...

    def scale_lines(
        self, operands: Sequence[Any], rows: Sequence[Floats], columns: Sequence[Floats], /
    ) -> list[Scaled]: ...

    def take_outliers(
        self, arrays: Sequence[Any], limits: Sequence[float], steps: Sequence[float], /
    ) -> list[tuple[Sparse, float]]: ...

    def fold(
        self, operands: Sequence[Any], columns: Sequence[int], seeds: Sequence[int], /
    ) -> list[Any]: ...

    def fold_and_round(
        self,
        arrays: Sequence[Any],
        columns: Sequence[int],
        seeds: Sequence[int],
        factors: Sequence[float],
        length: int,
        /,
    ) -> list[tuple[list[Sparse], float]]: ...

    def rice_encode(self, segments: Sequence[Sparse], /) -> list[bytes]: ...

    def pack_bits(self, x: Any, /) -> Any: ...

    def largest(self, x: Any, k: int, /) -> Any: ...


class CpuBackend(Backend, Protocol):
    def dot(self, a: Floats, b: Floats, /) -> float: ...

    def materialize(self, x: Any, part: slice = ..., /) -> Floats: ...

    def content_sums(
        self, x: NDArray[Any], width: int, enough: int, stride: int, factors: tuple[float, float], /
    ) -> ContentSums: ...

    def relative_error(self, x: NDArray[Any], estimate: NDArray[Any], /) -> float: ...

    def floating_integers(self, x: NDArray[Any], grid: FloatingGrid, /) -> NDArray[np.int64]: ...

    def floating_values(
        self, integers: NDArray[Any], grid: FloatingGrid, dtype: np.dtype[Any], /
    ) -> NDArray[Any]: ...

    def change_sums(self, x: Floats, before: Floats, /) -> tuple[float, float]: ...

    def line_codes(
        self, energies: NDArray[Any], rows: int, size: int, noise: float, rule: WhiteningRule, /
    ) -> LineCodes: ...

    def unfold(self, sums: Any, count: int, seed: int, /) -> Floats: ...

    def expand(self, x: Sketched, /) -> Floats: ...

    def is_surely_finite(self, x: Sketched, /) -> bool: ...

    def add_sketched(self, total: Floats, x: Sketched, weight: float, /) -> None: ...

    def add_within(
        self, x: NDArray[Any], update: NDArray[Any], low: float, high: float, /
    ) -> NDArray[Any]: ...

    def add_mean(
        self, total: Floats, weight: float, x: Floats, low: float, high: float, /
    ) -> bool: ...

    def add_weighted(self, total: Floats, update: Floats, weight: float, /) -> None: ...

    def multiples(self, integers: NDArray[Any], step: float, /) -> Floats: ...

    def add_at(
        self, target: NDArray[Any], positions: NDArray[Any], values: NDArray[Any], /
    ) -> bool: ...

    def add_multiples_at(
        self, target: NDArray[Any], positions: NDArray[Any], integers: NDArray[Any], step: float, /
    ) -> None: ...

    def cells(self, x: Floats, step: float, has_zeros: bool, /) -> NDArray[np.int32]: ...

    def cell_ends(
        self, low: float, high: float, step: float, has_zeros: bool, /
    ) -> tuple[tuple[int, int], tuple[float, float]]: ...

    def all_near(self, x: NDArray[Any], reference: NDArray[Any], tolerance: float, /) -> bool: ...

    def all_whole(self, x: NDArray[Any], tolerance: float, /) -> bool: ...

    def has_two_values(self, x: NDArray[Any], /) -> bool: ...

    def common_total(
        self, x: NDArray[Any], length: int, stride: int, tolerance: float, /
    ) -> float | None: ...

    def errors_and_move(
        self, old: Any, new: Any, stride: int, sent: Any, steps: Any, unit: float, /
    ) -> Floats: ...

    def regress(
        self, latest: Sequence[Floats], earlier: Sequence[Floats] | None, /
    ) -> tuple[float, float, float, float, float]: ...

    def cell_moves(
        self,
        x: Floats,
        held: NDArray[Any],
        step: float,
        has_zeros: bool,
        lag: float,
        ends: tuple[int, int],
        /,
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...


class GpuBackend(Backend, Protocol):
    def probe(self, device: Any, /) -> None: ...

    def add_rice(self, targets: Sequence[Any], streams: Sequence[bytes], /) -> list[bool]: ...

    def wave_size(self, device: Any, /) -> int: ...

    def fetch(self, tensors: Sequence[Any], /) -> list[Bytes]: ...

    def place(self, arrays: Sequence[NDArray[Any]], device: Any, /) -> Sequence[Any]: ...


@functools.cache
def cpu() -> CpuBackend:
    from fedcomp_kernels import cpu

    return cpu


def gpu() -> GpuBackend:
    from fedcomp_kernels import gpu

    return gpu


@functools.cache
def gpu_works(device: Any) -> bool:
    """Whether Triton is new enough, and its kernels give right answers on a torch device."""
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TRITON:
            raise ImportError(
                f"Triton {version} is too old, and torch 2.10 or later has a newer one"
            )
        gpu().probe(device)
    except Exception as error:
        _say_that_it_runs_on_the_host(f"{type(error).__name__}: {error}".splitlines()[0])
        return False
    return True


@functools.cache
def _say_that_it_runs_on_the_host(cause: str) -> None:
    logging.getLogger("flwr").warning(
        "fedcomp: Triton cannot be used (%s), so GPU tensors are compressed on the host, which "
        "gives the same result more slowly",
        cause,
    )
