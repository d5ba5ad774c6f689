"""Presets, and the user's overrides of them."""

from dataclasses import dataclass

from .._compressors import arguments
from .._compressors.base import RAW, Compressor, from_spec
from .._compressors.entropy import Entropy
from .._entries import spec_to_send
from . import typed
from .budget import Budget
from .policy import MIN_BYTES, Aim
from .publisher import Publisher
from .steering import BALANCED, MAX, Steering

PRESETS = {"balanced": BALANCED, "max": MAX}  # And "lossless", which has nothing to steer.
_COARSEST_AT_A_FIXED_RATE = 1


@dataclass
class Channel:
    """The server's side of one ArrayRecord."""

    publisher: Publisher
    steering: Steering
    # Whether any node that was asked had a part of the first model.
    _has_takers: bool | None = None

    def note_checkpoint(self, *, found: bool) -> None:
        self._has_takers = self._has_takers or found

    def advance(self, cohort: int) -> None:
        """Take stock before a batch of messages, of which ``cohort`` are for training."""
        self.steering.advance(cohort)
        if self._has_takers is False:
            self.publisher.origin.clear()


class Settings:
    """Says how each direction is compressed. Wrong options are refused here, before any round."""

    def __init__(
        self,
        preset: str = "balanced",
        uplink: Compressor | str | None = None,
        downlink: Compressor | str | None = None,
        ratio: float | str | None = None,
        max_upload_bytes: int | str | None = None,
    ) -> None:
        preset = "balanced" if typed.word(preset) == "" else typed.word(preset)
        self.preset = arguments.choice("preset", preset, ["lossless", *PRESETS])
        self.uplink = _checked("uplink", uplink)
        self.downlink = _checked("downlink", downlink)
        self.ratio = typed.ratio(ratio)
        self.max_upload_bytes = typed.cap("max_upload_bytes", max_upload_bytes)
        # Whether the strategy gives differential privacy, and whether it adds up all replies.
        self.is_private = self.needs_equal_shapes = False
        self.asks_for_uploads = True  # Under secure aggregation, they go another way.
        self.enforces_norm = True  # Whether a clipping norm in the config bounds the replies.
        if self.ratio and (self.preset != "balanced" or (self.uplink and self.downlink)):
            rival = (
                "both uplink and downlink" if self.preset == "balanced" else f"preset={preset!r}"
            )
            raise ValueError(f"ratio chooses the rates itself, so it cannot go with {rival}")

    def __str__(self) -> str:
        keys = "uplink", "downlink", "ratio", "max_upload_bytes"
        named = [f"{key}={getattr(self, key)}" for key in keys if getattr(self, key)]
        return ", ".join(named if self.ratio else [self.preset, *named])

    @property
    def is_lossless(self) -> bool:
        preset = RAW if self.preset == "lossless" else None
        return (self.uplink or preset) == (self.downlink or preset) == RAW

    def channel(self) -> Channel:
        chained = None if isinstance(self.downlink, Entropy) else self.downlink
        is_exact = self.preset == "lossless" and not self.downlink
        return Channel(
            Publisher(RAW if is_exact else chained),
            Steering(PRESETS.get(self.preset, BALANCED)),
        )

    def uplink_for(self, steering: Steering, budget: Budget | None) -> Compressor:
        if self.uplink or self.preset == "lossless":
            return self.uplink or RAW
        if budget:
            return steered_uplink(budget.uplink_bits, min_bytes=0)
        return steered_uplink(steering.uplink_bits())

    def aim(self, steering: Steering, budget: Budget | None) -> Aim:
        if isinstance(rate := self.downlink, Entropy):
            return Aim(rate.bits, _COARSEST_AT_A_FIXED_RATE, min_bytes=rate.min_bytes)
        return budget.aim() if budget else steering.aim()


def steered_uplink(bits: float, min_bytes: int = MIN_BYTES) -> Compressor:
    return Entropy(float(f"{bits:.3g}"), min_bytes=min_bytes)


def _checked(direction: str, spec: Compressor | str | None) -> Compressor | None:
    if spec is None or typed.word(spec) == "":
        return None
    try:
        compressor = from_spec(spec)
        compressor._require_signed("the difference between two models")
        spec_to_send(compressor)
    except TypeError as error:
        raise TypeError(f"{direction}: {error}") from error
    except ValueError as error:
        if (name := typed.word(str(spec)).lower()) in ("lossless", *PRESETS):
            raise ValueError(f"{direction}: {name!r} is a preset: pass preset={name!r}") from error
        raise ValueError(f"{direction}: {error}") from error
    return compressor
