"""Global random-K: one permutation of the concatenated model, cut into a block for each round."""

from typing import NamedTuple

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._wire.envelope import fingerprint


class Block(NamedTuple):
    """The values that one round keeps. Each cycle through the model has a new permutation."""

    k: int
    key: int
    round: int
    total: int

    @property
    def per_cycle(self) -> int:
        return max(-(-self.total // self.k), 1)

    def positions(self, offset: int, size: int) -> Array:
        """Return, ascending, those within a tensor that starts ``offset`` values into the model."""
        if self.k >= self.total:
            return np.arange(size)
        from fedcomp_kernels.cpu.shuffle import shuffled

        cycle, turn = divmod(self.round, self.per_cycle)
        seed = int.from_bytes(fingerprint(self.key, cycle))
        if size <= self.k:  # Whichever way is shorter, so that work is bounded by the tensor.
            ranks = shuffled(np.arange(offset, offset + size), self.total, seed, inverse=True)
            return np.flatnonzero(ranks // self.k == turn)
        ranks = np.arange(turn * self.k, min((turn + 1) * self.k, self.total))
        found = shuffled(ranks, self.total, seed) - offset
        return np.sort(found[(found >= 0) & (found < size)])
