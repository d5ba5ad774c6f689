"""The interface of a rate controller: observe a round, then plan the next."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from fedcomp._compressors.base import Compressor
from fedcomp._compressors.entropy import Entropy

from .statistics import RoundStats

# Flower spends several kilobytes on any message, so squeezing one below this gains nothing.
MIN_BYTES = 512


@dataclass(frozen=True)
class DownlinkTarget:
    """What the next version should cost, and the limits on its steps.

    One round's difference takes ``bits`` a value before the step is multiplied by ``stretch``.
    No step is more than ``coarsest`` times its tensor's mean magnitude: when a model moves far in
    a round, clients must still receive that model.
    """

    bits: float
    coarsest: float
    rough_start: bool = False
    stretch: float = 1
    largest_step: float = math.inf
    min_bytes: int = MIN_BYTES


@dataclass(frozen=True)
class RatePlan:
    """How finely to send one record in each direction."""

    uplink: Compressor
    downlink: DownlinkTarget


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
