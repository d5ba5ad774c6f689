"""What a rate controller is told about a round."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .traffic import Traffic


class UpdateStats(NamedTuple):
    """What one round showed of one tensor. Each figure is a mean over its values.

    Attributes
    ----------
    values, replies
        How many values were measured, and in how many replies they had changed.
    weight, spread
        The tensor's magnitude, and its variance.
    update
        The magnitude of a client's update. Stochastic rounding keeps this, however coarse it is.
    energy, noise
        The square of a client's update, and the variance that compression added to it.
    aggregate
        The square of the mean of the decoded updates, less any part that the strategy ignores.
    error
        The square of the published tensor's rounding error.
    stiffness, stiffness_variance
        This round's estimate of the share of that error which training undoes, and its variance.
    is_weight, is_replaced
        Whether the clients rounded it to a shared step, and whether they computed it afresh.
    is_followed
        Whether the server's tensor then moved in a way that is related to the updates.
    still
        The share of the entries with a clear mean update that the server left as they were, as a
        median does when most replies round to zero.
    is_mean
        False if the server's move was seen to be no weighted mean of the updates.
    folds
        If all clients folded it alike, how many values a sum held.
    """

    values: int
    replies: int
    weight: float
    spread: float
    update: float
    energy: float
    noise: float
    aggregate: float
    error: float = 0
    stiffness: float = 0
    stiffness_variance: float = float("inf")
    is_weight: bool = True
    is_replaced: bool = False
    is_followed: bool = True
    still: float = 0
    is_mean: bool = True
    folds: float = 0

    @property
    def added(self) -> float:
        """The variance that compression added to the model. A shared fold's does not average."""
        return self.aggregate * math.pi / 2 if self.folds else self.noise / self.replies


class NoiseCost(NamedTuple):
    """What noise does to one tensor, judged from all rounds so far.

    Attributes
    ----------
    stiffness
        The share of a random error in the tensor that a round of training takes back.
    signal
        The mean square of the aggregate, without the noise.
    at_most
        A bound on the stiffness, which holds even where that is too small to measure.
    """

    stiffness: float
    signal: float
    at_most: float = 1

    def undone_share(self, variance: float) -> float:
        """Return the share of the next round's work that goes into undoing this much noise."""
        return self.stiffness * variance / self.signal if self.signal else float(variance > 0)

    def bearable(self, share: float) -> float:
        """Return the variance whose undone share is this."""
        return share * self.signal / self.stiffness if self.stiffness else float("inf")


class DownloadStats(NamedTuple):
    """One download's bits a value, and its client's age, which is None for a new client."""

    bits: float
    versions_behind: int | None


@dataclass(frozen=True)
class RoundStats:
    """``cohort`` clients are about to train. ``traffic`` has the run's finished rounds.

    ``drawn`` has the tensors of a first model that looked, as a whole, freshly drawn.
    ``foldable`` has those that nothing but noise keeps from being folded both ways.
    """

    cohort: int = 0
    tensors: Mapping[str, UpdateStats] = field(default_factory=dict)
    downloads: Sequence[DownloadStats] = ()
    traffic: Sequence[Traffic] = ()
    costs: Mapping[str, NoiseCost] = field(default_factory=dict)
    drawn: Collection[str] = ()
    foldable: Collection[str] = ()
