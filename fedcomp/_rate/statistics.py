"""What a rate controller is told about a round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .traffic import Traffic


class UpdateStats(NamedTuple):
    """Sums over a sample of one tensor's values, in one round.

    Attributes
    ----------
    values
        The size of the sample.
    weight, update, aggregate
        The sums of the magnitudes of the tensor, of one client's update on average, and of all
        the updates added together. Stochastic rounding keeps the second, however coarse it is.
    error
        The sum of squares of the published tensor's rounding error.
    undone, undone_square
        The sum of minus that error times the mean update, and the sum of those terms' squares.
    """

    values: float
    weight: float
    update: float
    aggregate: float
    error: float = 0
    undone: float = 0
    undone_square: float = 0


class DownloadStats(NamedTuple):
    """One download's bits a value, and its client's age, which is None for a new client."""

    bits: float
    versions_behind: int | None


@dataclass(frozen=True)
class RoundStats:
    """``cohort`` clients are about to train. ``traffic`` has the run's finished rounds."""

    cohort: int = 0
    tensors: Mapping[str, UpdateStats] = field(default_factory=dict)
    downloads: Sequence[DownloadStats] = ()
    traffic: Sequence[Traffic] = ()
