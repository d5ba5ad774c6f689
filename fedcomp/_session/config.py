"""A run's settings: the user's options, checked against what the strategy needs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedcomp._compressors.base import RAW, Compressor, from_spec, require_signed
from fedcomp._compressors.entropy import Entropy
from fedcomp._compressors.summable.maxnorm import shares_between_clients
from fedcomp._control.plan import Setting
from fedcomp._control.traits import StrategyTraits
from fedcomp._payload.methods import spec_to_send
from fedcomp._spec import arguments, options
from fedcomp._spec.options import matches
from fedcomp._telemetry.live import OnRound
from fedcomp._tuning import PRESETS
from fedcomp._wire.labels import own_name

PRESET_NAMES = "lossless", *PRESETS, "off"


@dataclass(frozen=True)
class Config:
    """Make one with :meth:`build`. A direction that is None is left to the controller."""

    preset: str = "balanced"
    uplink: Compressor | None = None
    downlink: Compressor | None = None
    ratio: float | None = None
    max_upload_bytes: int | None = None
    exact: tuple[str, ...] = ()
    seed: int | None = None
    compress_queries: bool = False
    aggregation: str | None = None
    state_dir: Path | None = None
    on_round: OnRound | None = None
    traits: StrategyTraits = field(default_factory=StrategyTraits)

    @classmethod
    def build(
        cls,
        traits: StrategyTraits | None = None,
        *,
        preset: str = "balanced",
        uplink: Compressor | str | None = None,
        downlink: Compressor | str | None = None,
        ratio: float | str | None = None,
        max_upload_bytes: int | str | None = None,
        exact: Sequence[str] | str | None = None,
        seed: int | str | None = None,
        compress_queries: bool | str = False,
        aggregation: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        on_round: OnRound | None = None,
    ) -> "Config":
        """Read options as users type them. Wrong ones are refused here, before any round."""
        preset = "balanced" if options.word(preset) == "" else options.word(preset)
        declared = options.word(aggregation)
        if not (on_round is None or callable(on_round)):
            raise TypeError("on_round must be a function of the round's number and its figures")
        config = cls(
            arguments.choice("preset", preset, PRESET_NAMES),
            _checked("uplink", uplink),
            _checked("downlink", downlink),
            options.ratio(ratio),
            options.cap("max_upload_bytes", max_upload_bytes),
            options.patterns("exact", exact),
            options.seed(seed),
            options.flag("compress_queries", compress_queries),
            None
            if declared in (None, "")
            else arguments.choice("aggregation", declared, ["mean", "changes"]),
            options.folder("state_dir", state_dir),
            on_round,
        )
        # Under "off", the other options stay in a run config for the other arm.
        if config.preset == "off":
            config = cls("off", on_round=on_round)
        return config.meeting(traits or StrategyTraits())

    def meeting(self, traits: StrategyTraits) -> "Config":
        """Return these options for a strategy with these traits, or refuse the combination."""
        config = replace(self, traits=traits)
        _refuse_conflicts(config)
        return config

    def __str__(self) -> str:
        keys = "uplink", "downlink", "ratio", "max_upload_bytes", "aggregation"
        named = [f"{key}={getattr(self, key)}" for key in keys if getattr(self, key)]
        named += [f"exact={','.join(self.exact)}"] if self.exact else []
        named += [] if self.seed is None else [f"seed={self.seed}"]
        named += ["compress_queries=True"] * self.compress_queries
        return ", ".join(named if self.ratio else [self.preset, *named])

    @property
    def fixed_uplink(self) -> Setting:
        return self.uplink or (RAW if self.preset == "lossless" else None)

    @property
    def fixed_downlink(self) -> Setting:
        """``entropy`` sets the rate of the lattice."""
        if isinstance(self.downlink, Entropy):
            return self.downlink.bits
        return self.downlink or (RAW if self.preset == "lossless" else None)

    @property
    def forcing_options(self) -> str:
        """The options that keep the rates from backing off, as the user would write them."""
        forced = {
            "ratio": self.ratio,
            "uplink": None if self.uplink == RAW else self.uplink,
            "downlink": None if self.downlink == RAW else self.downlink,
            "max_upload_bytes": self.max_upload_bytes,
        }
        return " with ".join(f"{key}={value}" for key, value in forced.items() if value)

    def exact_names(self, record: str, names: Iterable[str]) -> set[str]:
        """Return those of a record's tensors that ``exact`` names."""
        if any(matches(record, pattern) for pattern in self.exact):
            return set(names)
        return {n for n in names if any(matches(own_name(n), pattern) for pattern in self.exact)}


def _refuse_conflicts(config: Config) -> None:
    wrapper, uplink = config.traits.privacy_wrapper, config.uplink
    if config.ratio and config.preset != "balanced":
        raise ValueError(
            f"ratio chooses the rates itself, so it cannot go with preset={config.preset!r}"
        )
    if config.ratio and uplink and config.downlink:
        raise ValueError(
            "ratio chooses the rates itself, so it cannot go with both uplink and downlink"
        )
    if config.ratio and wrapper:
        raise ValueError(
            f"ratio would make the steps, which clients see, depend on the sizes of other "
            f"clients' uploads, and {wrapper} does not protect those"
        )
    if wrapper and uplink and shares_between_clients(uplink):
        raise ValueError(
            f"uplink={uplink} would show each client the size of the others' updates, and let one "
            f"client change how all of them round, which voids the guarantee of {wrapper}. Give it "
            "a fixed norm= and one scale, or choose another uplink"
        )
    if config.traits.clients_add_noise:
        refuse_unbounded_uplink(config)


def refuse_unbounded_uplink(config: Config) -> None:
    """Call this where clients clip, and the server cannot scale their updates back."""
    if config.uplink and config.uplink != RAW:
        raise ValueError(
            f"uplink={config.uplink} would lengthen updates after the clients have clipped them, "
            "and the server cannot scale back a reply that has noise added or has several records. "
            f"That voids the guarantee of {config.traits.privacy_wrapper}"
        )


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
