"""Decodes a usual sketch in one call, which lets go of the GIL once rather than for each pass."""

from typing import Any

import numpy as np
from numpy import float32, int8, int32, int64
from numpy.typing import NDArray

from fedcomp_kernels import parallel
from fedcomp_kernels.coders import ricecoder
from fedcomp_kernels.folding import ROWS
from fedcomp_kernels.jit import compiled, readable
from fedcomp_kernels.operands import SketchParts
from fedcomp_kernels.reference import Floats

from .folding import halves_of, unfold_loop
from .integers import add_at_loop, add_multiples_at_loop
from .whitening import line_lists, restore_lines_loop


def read_sketch(stream: bytes, parts: SketchParts) -> tuple[Floats, float] | None:
    """Return the flat values and their peak, to the same bits as the separate passes.

    Those must do it if this returns None: for a tensor that threads should share, sums beyond a
    byte, or a fault, which they can name. ``stream`` has the sums in Rice codes.
    """
    if parts.size > parallel.PIECE or parts.rows * parts.width < parts.size:
        return None
    at, levels, step = parts.outliers
    if len(at) != len(levels) or (len(at) and at[-1] >= parts.size):
        return None
    peak = _read_sketch(
        (ricecoder.padded(stream), ricecoder.read_header(stream, ROWS * parts.columns)),
        (parts.columns, halves_of(parts.seed), float(parts.gain)),
        (readable(at, int32), readable(levels, int64), float32(step)),
        (parts.rows, parts.width, *line_lists(parts.lines), float(parts.offset)),
        values := np.empty(parts.size, float32),
    )
    return None if peak < 0 else (values, peak)


@compiled
def _read_sketch(coded: Any, folding: Any, outliers: Any, lines: Any, x: NDArray[Any]) -> float:
    (data, header), (columns, halves, gain) = coded, folding
    sums = np.zeros(ROWS * columns, int8)
    is_whole, positions, levels = ricecoder.decode_loop(data, len(sums), header)
    if not (is_whole and add_at_loop(sums, positions, levels)):
        return -1
    unfold_loop(gain, sums, x, 0, columns, columns, halves)
    add_multiples_at_loop(x, *outliers)
    return restore_lines_loop(x, 0, *lines)
