"""The fold that all clients of one round share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcomp._arrays import lines
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._wire.fields import expect_int, expect_list
from fedcomp._wire.integers import read_positions, write_sparse

# Added to the fold's seed, it gives the rotation of the mean sums on their way down.
SECOND_SEED = 2**32


@dataclass(frozen=True, eq=False)
class SharedFold:
    """``columns`` has the size of each folded tensor's sums.

    On the server, ``weak`` has each tensor's lines that were weak in every reply so far. Those get
    none of the fold's noise.
    """

    seed: int
    columns: Mapping[str, int]
    weak: dict[str, Array] = field(default_factory=dict)

    def write(self, names: Sequence[str]) -> list[int]:
        return [self.seed, *(self.columns.get(name, 0) for name in names)]

    @classmethod
    def read(cls, note: object, names: Sequence[str]) -> "SharedFold":
        seed, *counts = expect_list(note, 1 + len(names), "the fold")
        columns = (expect_int(count, 0, 2**25, "a fold's columns") for count in counts)
        pairs = zip(names, columns, strict=True)
        return cls(read_seed(seed), {name: count for name, count in pairs if count})

    def note_reply(self, weak: Mapping[str, Array]) -> None:
        for name, found in weak.items():
            self.weak[name] = found & self.weak.get(name, found)


def read_seed(field: object) -> int:
    return expect_int(field, 0, 2**32 - 1, "the fold's seed")


def write_lines(chosen: Array) -> Any:
    return write_sparse(np.flatnonzero(chosen), None, len(chosen)) if chosen.any() else None


def read_lines(field: object, shape: Shape) -> Array:
    chosen = np.zeros(lines.count(shape), bool)
    if field is not None:
        chosen[read_positions(field, len(chosen))] = True
    return chosen


def without_lines(x: Array, chosen: Array) -> Array:
    """Set the chosen lines of a contiguous matrix to zero, in place."""
    rows, columns = lines.split(chosen, x.shape)
    matrix = x.reshape(len(rows), len(columns))
    matrix[rows], matrix[:, columns] = 0, 0
    return x
