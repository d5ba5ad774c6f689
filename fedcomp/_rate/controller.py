"""The interface of a rate controller: observe a round, then plan the next."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fedcomp._compressors.base import Compressor
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.parts.normal_rounding import bits_for
from fedcomp._compressors.sketch import Fold, Sketch

from .statistics import RoundStats

# Flower spends several kilobytes on any message, so squeezing one below this gains nothing.
MIN_BYTES = 512
# At less noise than this, sparse rounding takes hardly more bits than a sketch.
LEAST_SKETCH_NOISE = 2**-7


class TensorLimits(NamedTuple):
    """For a tensor that clients train: how far a round can move it, and the error it can bear.

    ``error`` is infinite until harm has been measured. An error up to ``harmless`` is known to do
    none. ``undone`` is the most of an error that training can have made up for so far.
    """

    stride: float
    error: float
    harmless: float = 0
    undone: float = 1


@dataclass(frozen=True)
class DownlinkTarget:
    """What the next version should cost, and the limits on its steps.

    One round's difference takes ``bits`` a value before the step is multiplied by ``stretch``.
    No step is more than ``coarsest`` times its tensor's mean magnitude: when a model moves far in
    a round, clients must still receive that model. A random start is as good after rounding as
    before, so it may get a ``rough_step`` of that many mean magnitudes.

    With ``tensors``, the target guards quality: a tensor that is not listed there has not been
    measured, and gets a fine step, and a tiny record is exact. A weight that is about to be trained
    starts at ``first_step`` times its mean magnitude, or without that, as finely as a frozen one.
    If it ``may_lag``, a published value can be a round behind, which momentum would not bear.
    If it ``has_values``, as a query does, a tensor that is computed afresh is rounded as a new one.
    """

    bits: float
    coarsest: float
    rough_step: float = 0
    stretch: float = 1
    min_bytes: int = MIN_BYTES
    tensors: Mapping[str, TensorLimits] | None = None
    first_step: float | None = None
    may_lag: bool = False
    has_values: bool = False


@dataclass(frozen=True)
class RatePlan:
    """How finely to send one record in each direction.

    Attributes
    ----------
    noise_limits
        For tensors that need a finer uplink than the rest: the most noise, over the energy of the
        update, that a reply may have.
    spread_limit
        The most noise that a reply may have in any tensor, over that tensor's variance.
    noise
        The noise, over the energy of the update, for weights that can be sketched in place of the
        ``uplink``. At 0, none is.
    folds
        For the tensors that are folded both ways, how many values a sum may hold.
    """

    uplink: Compressor
    downlink: DownlinkTarget
    noise_limits: Mapping[str, float] = field(default_factory=dict)
    spread_limit: float = math.inf
    noise: float = 0
    folds: Mapping[str, float] = field(default_factory=dict)

    @property
    def method_for_weights(self) -> Compressor:
        """The compressor that comes nearest to how plain weights are uploaded, for users to see."""
        if self.folds:
            return Fold(round(statistics.median(self.folds.values())))
        if self.noise < LEAST_SKETCH_NOISE:
            return self.uplink
        return Sketch(float(f"{max(bits_for(self.noise), 1e-3):.3g}"))


class RateController(ABC):
    """Chooses the rates of one record. It sees only statistics, never a message or a model."""

    @abstractmethod
    def observe(self, stats: RoundStats) -> None:
        """Take in what has happened since the last call, before each batch of messages."""

    @abstractmethod
    def plan(self) -> RatePlan:
        """Return the rates for the next batch."""


def uplink_at(bits: float, min_bytes: int = MIN_BYTES) -> Compressor:
    """Three digits keep the spec short, which every download carries."""
    return Entropy(float(f"{bits:.3g}"), min_bytes=min_bytes)
