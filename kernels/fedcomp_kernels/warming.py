"""Calls each CPU kernel that a preset can, with every type that it can, so that all are cached.

``python -m fedcomp_kernels.warming`` does so for the processor that Numba's variables name.
"""

import logging

import numpy as np

from . import cpu
from .coders import bitstreams, matrixcoder, rangecoder, ricecoder, tablecoder
from .copying import are_equal, copy_all
from .cpu.shuffle import shuffled
from .operands import Centres, Difference, FloatingGrid, Sketched, WhiteningRule

_SIDE = 64


def warm() -> None:
    x = np.linspace(-1, 1, _SIDE**2, dtype=np.float32)
    _measure(x)
    _round(x)
    _code(np.arange(len(x), dtype=np.int32))
    copy_all(pairs := [(x.copy().view(np.uint8), x.view(np.uint8))])
    are_equal(pairs)


def _measure(x: np.typing.NDArray[np.float32]) -> None:
    cpu.magnitude_stats_all([x])
    cpu.dot(x, x)
    cpu.change_sums(x, x)
    cpu.regress([x, x, x], None)
    cpu.add_weighted(x.copy(), x, 1)
    cpu.add_mean(x.copy(), 1, x, -1, 1)
    grid = FloatingGrid(1, 0)
    for y in x, x.astype(np.float64):
        cpu.all_near(y, y, 1.0)
        cpu.all_whole(y, 1.0)
        cpu.has_two_values(y)
        cpu.common_total(y, _SIDE, 1, 1.0)
        cpu.errors_and_move(y, y, 1, y, 1, 1.0)
        cpu.content_sums(y, _SIDE, 1, 1, (1.0, 1.0))
        cpu.relative_error(y, y)
        cpu.floating_values(cpu.floating_integers(y, grid), grid, y.dtype)
        cpu.add_within(y, y, -1, 1)


def _round(x: np.typing.NDArray[np.float32]) -> None:
    ones = np.ones(_SIDE, np.float32)
    rule = WhiteningRule(1.0, 1.0, 1.0, 1.0, np.ones(4))
    cpu.restore_lines(x.copy(), _SIDE, _SIDE, cpu.line_codes(np.ones(2), 1, 1, 1, rule)[:3], 0)
    cpu.take_outliers([x.copy()], [1.0], [1.0])
    cpu.round_sparse(x, 1, 0)
    cpu.unpack_dequantize(*cpu.quantize_pack(x, 4, _SIDE, 0), 4, _SIDE, len(x))
    cpu.fold_and_round([x], [_SIDE], [0], [1], len(x))
    (sums,), cells = cpu.fold([x], [_SIDE], [0]), cpu.cells(x, 1, False)
    cpu.unfold(sums, len(x), 0)
    cpu.unfold(cells.astype(np.int8), len(x), 0)
    ends, _ = cpu.cell_ends(-1, 1, 1, False)
    operands: list[object] = [x]
    for integers in map(cells.astype, (np.int8, np.int16, np.int32)):
        cpu.multiples(integers, 1)
        cpu.materialize(centres := Centres(integers, 1, False, (-1, 1, -1, 1)))
        cpu.cell_moves(x, integers, 1, False, 0, ends)
        operands.append(Difference(x, centres, 1, None, x.shape))
    for operand in operands:
        cpu.reply_sums([operand], [_SIDE])
        cpu.find_zeros([operand])
        cpu.scale_lines([operand], [ones], [ones])


def _code(positions: np.typing.NDArray[np.int32]) -> None:
    count = len(positions)
    for values in np.ones(count, np.int32), np.ones(count, np.int64):
        for coder in rangecoder, tablecoder, ricecoder:
            coder.decode(coder.encode(positions, values), count)
        ricecoder.can_encode(values)
        matrixcoder.decode(matrixcoder.encode(values, _SIDE), count)
        for kind in np.int8, np.int16, np.int32, np.int64:
            cpu.add_at(np.zeros(count, kind), positions, values)
        cpu.add_multiples_at(np.zeros(count, np.float32), positions, values, 1)
    rangecoder.decode(rangecoder.encode(positions, positions + 1), count)  # A long stream.
    outliers, lines = (positions[:0], positions[:0], 1), (positions[:0],) * 3
    sums = ricecoder.decode_narrow(ricecoder.encode(positions, values), count)
    assert sums is not None
    sketched = Sketched(count, _SIDE, _SIDE, sums, 0, 1, outliers, lines)
    cpu.add_sketched(np.zeros(count, np.float32), sketched, 1)
    ricecoder.locate(ricecoder.encode(positions, values), count)
    bitstreams.unpack(bitstreams.pack(positions, 16), 16, count)
    shuffled(np.arange(count), count, 0)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # One would advise doing just this.
    warm()
