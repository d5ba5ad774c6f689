"""A run's settings: the user's options, and what the strategy requires, checked once."""

import enum
import glob
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from fedcomp._compressors.base import RAW, Compressor, from_spec, require_signed
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.predicates import Glob
from fedcomp._compressors.rules import Rules, When
from fedcomp._compressors.summable.maxnorm import shares_between_clients
from fedcomp._payload.methods import spec_to_send
from fedcomp._rate.controller import DownlinkTarget, RateController, RatePlan
from fedcomp._rate.preset_controller import NOT_AVERAGED_BITS, PresetController
from fedcomp._rate.presets import BALANCED, PRESETS
from fedcomp._rate.ratio import RatioController
from fedcomp._spec import arguments, options
from fedcomp._spec.options import matches

from .uplink.guide import Protection

PRESET_NAMES = "lossless", *PRESETS, "off"
_COARSEST_AT_A_FIXED_RATE = 1
_FINE_UPLINK = Entropy(bits=NOT_AVERAGED_BITS, min_bytes=2048)


class Clipping(enum.Enum):
    """Who clips updates for differential privacy."""

    NOBODY = enum.auto()
    SERVER = enum.auto()
    CLIENTS = enum.auto()
    UNKNOWN = enum.auto()  # No strategy is in sight, so only each message can tell.


@dataclass(frozen=True)
class Requirements:
    """What a strategy needs of compression. Its classes are named, for errors and warnings.

    Attributes
    ----------
    privacy_wrapper
        The class that does the ``clipping``.
    not_averaging
        A class that takes a median, chooses among replies or measures them. Rounding noise
        cancels only in a mean.
    known_aggregation
        Whether Flower's own code combines the replies, so that how it does need not be measured.
    rescales, keeps_model
        Whether it divides the mean by its running size, as FedAdam does, and whether its next model
        depends on more than the last one sent and this round's replies.
    equal_shapes
        Whether a reply of another shape than the rest would end the run.
    secure_sum
        Whether updates travel through secure aggregation, and so not as uploads.
    """

    clipping: Clipping = Clipping.UNKNOWN
    privacy_wrapper: str | None = None
    not_averaging: str | None = None
    known_aggregation: bool = False
    rescales: bool = False
    keeps_model: bool = False
    equal_shapes: bool = False
    secure_sum: bool = False


@dataclass(frozen=True)
class Config:
    """Make one with :meth:`build`. A direction that is None is left to the rate controller."""

    preset: str
    uplink: Compressor | None
    downlink: Compressor | None
    ratio: float | None
    max_upload_bytes: int | None
    exact: tuple[str, ...]
    seed: int | None
    requirements: Requirements = field(default_factory=Requirements)
    uplink_required_by: str | None = None  # The strategy, if it fixed the uplink and not the user.
    compress_queries: bool = False

    @classmethod
    def build(
        cls,
        requirements: Requirements | None = None,
        *,
        preset: str = "balanced",
        uplink: Compressor | str | None = None,
        downlink: Compressor | str | None = None,
        ratio: float | str | None = None,
        max_upload_bytes: int | str | None = None,
        exact: Sequence[str] | str | None = None,
        seed: int | str | None = None,
        compress_queries: bool | str = False,
    ) -> "Config":
        """Read options as users type them. Wrong ones are refused here, before any round."""
        preset = "balanced" if options.word(preset) == "" else options.word(preset)
        config = cls(
            arguments.choice("preset", preset, PRESET_NAMES),
            _checked("uplink", uplink),
            _checked("downlink", downlink),
            options.ratio(ratio),
            options.cap("max_upload_bytes", max_upload_bytes),
            options.patterns("exact", exact),
            options.seed(seed),
            requirements or Requirements(),
            compress_queries=options.flag("compress_queries", compress_queries),
        )
        if config.preset == "off":  # The other options stay in a run config for the other arm.
            return cls("off", None, None, None, None, (), None, config.requirements)
        try:
            spec_to_send(config.with_exact("", _FINE_UPLINK))
        except ValueError as error:
            raise ValueError(f"exact: {error}") from error
        return config.meeting(config.requirements)

    def meeting(self, requirements: Requirements) -> "Config":
        """Return the user's options, checked for a strategy with these requirements."""
        uplink = None if self.uplink_required_by else self.uplink
        config = replace(self, uplink=uplink, requirements=requirements, uplink_required_by=None)
        if config.preset == "off":
            return config
        _refuse_conflicts(config)
        return _with_required_uplink(config)

    def __str__(self) -> str:
        keys = "uplink", "downlink", "ratio", "max_upload_bytes"
        named = [f"{key}={getattr(self, key)}" for key in keys if getattr(self, key)]
        if self.uplink_required_by:
            named[0] += f" (for {self.uplink_required_by})"
        named += [f"exact={','.join(self.exact)}"] if self.exact else []
        named += [] if self.seed is None else [f"seed={self.seed}"]
        named += ["compress_queries=True"] * self.compress_queries
        return ", ".join(named if self.ratio else [self.preset, *named])

    @property
    def is_lossless(self) -> bool:
        preset = RAW if self.preset == "lossless" else None
        return (self.uplink or preset) == (self.downlink or preset) == RAW

    @property
    def downlink_compressor(self) -> Compressor | None:
        """What compresses the gap between versions, or None if they lie on lattices."""
        if self.preset == "lossless" and not self.downlink:
            return RAW
        return None if isinstance(self.downlink, Entropy) else self.downlink

    @property
    def protection(self) -> Protection:
        """A preset spends what roles need. A rate that the user has set comes first."""
        if not self.ratio and (not self.uplink or self.uplink_required_by):
            return Protection.FULL
        return (
            Protection.CONSTRAINTS
            if isinstance(self.uplink, Entropy | None)
            else Protection.MINIMAL
        )

    @property
    def may_fold(self) -> bool:
        """Whether the options and the strategy allow the server to adopt what clients decode."""
        needs = self.requirements
        is_ruled_out = needs.keeps_model or needs.privacy_wrapper
        return self.preset == "max" and not (self.uplink or self.downlink or is_ruled_out)

    @property
    def may_round_values(self) -> bool:
        """Whether the options let a reply's record that has no counterpart be rounded."""
        is_chosen = not self.uplink or isinstance(self.uplink, Entropy)
        return is_chosen and self.preset != "lossless"

    @property
    def forcing_options(self) -> str:
        """The options that keep the rates from backing off, as the user would write them."""
        forced = {
            "ratio": self.ratio,
            "uplink": None if self.uplink_required_by or self.uplink == RAW else self.uplink,
            "downlink": None if self.downlink == RAW else self.downlink,
            "max_upload_bytes": self.max_upload_bytes,
        }
        return " with ".join(f"{key}={value}" for key, value in forced.items() if value)

    def is_exact(self, name: str) -> bool:
        """Whether ``exact`` has this record or tensor."""
        return any(matches(name, pattern) for pattern in self.exact)

    def exact_names(self, record: str, names: Iterable[str]) -> set[str]:
        return set(names if self.is_exact(record) else filter(self.is_exact, names))

    def with_exact(self, record: str, uplink: Compressor) -> Compressor:
        """Return the uplink for a record, but raw for whatever must be exact."""
        if not self.exact or uplink == RAW:
            return uplink
        if record and self.is_exact(record):
            return RAW
        literals = (glob.escape(pattern) for pattern in self.exact if "[" in pattern)
        return Rules(When(Glob(*self.exact, *literals), RAW), otherwise=uplink)

    def controller(self, planned_rounds: int | None) -> RateController:
        if self.ratio:
            return RatioController(self.ratio, planned_rounds)
        return PresetController(
            PRESETS.get(self.preset, BALANCED),
            is_rescaled=self.requirements.rescales,
            has_momentum=self.requirements.keeps_model,
        )

    def override(self, plan: RatePlan) -> RatePlan:
        """Put whatever is fixed in place of what a controller planned."""
        if self.uplink or self.preset == "lossless":
            plan = replace(plan, uplink=self.uplink or RAW, noise=0)
        if isinstance(rate := self.downlink, Entropy):
            target = DownlinkTarget(rate.bits, _COARSEST_AT_A_FIXED_RATE, min_bytes=rate.min_bytes)
            plan = replace(plan, downlink=target)
        return plan


def _refuse_conflicts(config: Config) -> None:
    wrapper = config.requirements.privacy_wrapper
    if config.ratio and config.preset != "balanced":
        raise ValueError(
            f"ratio chooses the rates itself, so it cannot go with preset={config.preset!r}"
        )
    if config.ratio and config.uplink and config.downlink:
        raise ValueError(
            "ratio chooses the rates itself, so it cannot go with both uplink and downlink"
        )
    if config.ratio and wrapper:
        raise ValueError(
            f"ratio would make the steps, which clients see, depend on the sizes of other "
            f"clients' uploads, and {wrapper} does not protect those"
        )
    if wrapper and config.uplink and shares_between_clients(config.uplink):
        raise refusal_of_shared_norm(config.uplink, wrapper)


def refusal_of_shared_norm(uplink: Compressor, privacy: str) -> ValueError:
    return ValueError(
        f"uplink={uplink} would show each client the size of the others' updates, and let one "
        f"client change how all of them round, which voids the guarantee of {privacy}. Give it a "
        "fixed norm= and one scale, or choose another uplink"
    )


def _with_required_uplink(config: Config) -> Config:
    needs = config.requirements
    if config.uplink:
        return config
    if needs.not_averaging and config.preset != "lossless":
        return replace(config, uplink=_FINE_UPLINK, uplink_required_by=needs.not_averaging)
    return config


def _checked(direction: str, spec: Compressor | str | None) -> Compressor | None:
    if spec is None or options.word(spec) == "":
        return None
    try:
        compressor = from_spec(spec)
        require_signed(compressor, "the difference between two models")
        spec_to_send(compressor)
    except TypeError as error:
        raise TypeError(f"{direction}: {error}") from error
    except ValueError as error:
        if (name := options.word(str(spec)).lower()) in PRESET_NAMES:
            raise ValueError(f"{direction}: {name!r} is a preset: pass preset={name!r}") from error
        raise ValueError(f"{direction}: {error}") from error
    options.warn_if_little_is_dropped(str(compressor))
    return compressor
