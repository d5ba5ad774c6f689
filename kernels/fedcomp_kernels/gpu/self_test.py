"""Takes one small tensor through the presets' kernels, beside their NumPy references.

Triton compiles them anew for each GPU and each of its releases. A download has a digest, but
nothing else would show that the floats for the app, or its reply, had come out wrong.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fedcomp_kernels import reference, sketching
from fedcomp_kernels.coders import ricecoder
from fedcomp_kernels.operands import Centres, Difference

from .batch import gather, magnitude_stats_all
from .folding import fold_and_round
from .lines import reply_sums, scale_lines
from .rice import rice_encode
from .sparse import find_zeros, take_outliers
from .transfer import download, place

# Each kernel then has more than one program, and the last is not full.
_HEIGHT, _WIDTH, _COLUMNS = 65, 131, 130
_SEGMENT = 2**22  # The uplink's own, so that no kernel is compiled only for this.


def probe(device: Any) -> None:
    """Raise RuntimeError if a kernel gives a wrong answer on a torch device."""
    for name, found, expected in _answers(device):
        if np.shape(found) != np.shape(expected) or not np.allclose(found, expected, 1e-5, 0):
            raise RuntimeError(f"the kernel {name} gave a wrong answer")


def _answers(device: Any) -> Iterator[tuple[str, Any, Any]]:
    rng, size = np.random.default_rng(0), _HEIGHT * _WIDTH
    base = Centres(rng.integers(-9, 9, size, np.int8), 0.25, False, (-2.125, 2.125, -2.2, 2.2))
    x = reference.materialize(base) + rng.standard_normal(size, np.float32).round(2)
    values, integers = place([x, base.integers], device)
    here = Difference(x, base, 1, None, (size,))
    there = replace(here, values=values, base=replace(base, integers=integers))

    yield "gather", download(*gather([there.base], [None]))[0], reference.materialize(base)
    yield "magnitude_stats", magnitude_stats_all([values])[0], (abs(x).max(), abs(x).sum())
    yield "find_zeros", find_zeros([there])[0], sketching.find_zeros(here)
    pairs = zip(*reply_sums([there], [_WIDTH]), sketching.reply_sums(here, _WIDTH), strict=True)
    yield from (("reply_sums", found, expected) for found, expected in pairs)

    rows, columns = (1 + rng.random(count, np.float32) for count in (_HEIGHT, _WIDTH))
    (ours,), theirs = (
        scale_lines([there], [rows], [columns]),
        sketching.scale_lines(here, rows, columns),
    )
    yield "scale_lines", ours[1:], theirs[1:]
    ((listed, taken),) = take_outliers([ours.values], [6], [3])
    wanted, energy = sketching.take_outliers(theirs.values, 6, 3)
    yield "take_outliers", np.append(listed, taken), np.append(wanted, energy)
    ((segments, overlap),) = fold_and_round([ours.values], [_COLUMNS], [1], [0.4], _SEGMENT)
    (rounded,), dot = sketching.fold_and_round(theirs.values, _COLUMNS, 1, 0.4, _SEGMENT)
    yield "fold_and_round", overlap, dot
    yield "rice_encode", list(*rice_encode(segments)), list(ricecoder.encode(*rounded))
