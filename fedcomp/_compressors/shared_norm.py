"""What the clients of a round share, so that their integers lie on one grid."""

from dataclasses import dataclass, field

import numpy as np

from fedcomp._arrays.tensors import Array


@dataclass
class Proposal:
    """A norm, and for each tensor and its count of kept values, a mask.

    A mask says how many scales below the finest each value needs, so it is mostly zeros.
    """

    norm: float = 0
    masks: dict[tuple[str, int], Array] = field(default_factory=dict)

    def widen(self, other: "Proposal") -> None:
        """Become the finest grid that has room for both."""
        self.norm = max(self.norm, other.norm)
        for key, mask in other.masks.items():
            self.masks[key] = np.maximum(mask, self.masks.get(key, mask))


@dataclass
class SharedNorm:
    """What has been settled so far. Compressing fills ``own`` with what this client needs."""

    round: int | None = None
    cohort: int | None = None
    agreed: Proposal | None = None
    own: Proposal = field(default_factory=Proposal)
