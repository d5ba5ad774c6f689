"""What the server tells a client about its upload, beyond the compressor to use."""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedcomp._sync.folding.shared import SharedFold
from fedcomp._sync.tensor_roles import Role
from fedcomp._wire.fields import expect, expect_int, expect_list

# A share of noise travels as one byte, in sixths of an octave. Code 0 is none at all.
_CODES_PER_OCTAVE, _CODE_OF_ONE = 6, 180


class Protection(enum.IntEnum):
    """How much a client may spend on tensors whose roles the compressor would not preserve."""

    MINIMAL = 0  # Only possible variances are kept from it.
    CONSTRAINTS = 1  # Signs, zeros and whole numbers survive, and nothing is drowned.
    FULL = 2  # Replaced, mixed and short tensors are precise too, and the limits on noise hold.


@dataclass(frozen=True)
class UplinkGuide:
    """The limits are those of a rate plan. ``roles`` has the sent tensors that are mixed or uneven.

    ``dense`` is the noise for weights that are sketched, or 0 if none may be. ``fold`` has those
    that all clients fold alike. ``with_zeros`` has those that hold a zero on the server. With a
    ``seed``, a client's rounding must not depend on its node id.

    A reply to one of the ``deltas`` may be a change, and then gets no more than ``delta_noise``.
    With ``exact_values``, records that have no counterpart are rounded, but for those patterns.
    """

    protection: Protection = Protection.MINIMAL
    noise_limits: Mapping[str, float] = field(default_factory=dict)
    spread_limit: float = math.inf
    roles: Mapping[str, Role] = field(default_factory=dict)
    seed: int | None = None
    dense: float = 0
    fold: SharedFold | None = None
    with_zeros: Collection[str] = ()
    deltas: Collection[str] = ()
    delta_noise: float = math.inf
    exact_values: Sequence[str] | None = None

    def write(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the notes that say it, which name tensors by their position."""
        notes: dict[str, Any] = {}
        if self.protection:
            notes["protect"] = [self.protection.value, noise_code(self.spread_limit)]
        limits = self.noise_limits
        pairs = [(i, noise_code(limits[name])) for i, name in enumerate(names) if name in limits]
        notes["limits"] = [number for pair in pairs for number in pair]
        for role in Role.MIXED, Role.UNEVEN:
            notes[role.value] = [i for i, name in enumerate(names) if self.roles.get(name) is role]
        notes["seed"], notes["dense"] = self.seed, noise_code(self.dense) or None
        notes["zeros"] = [i for i, n in enumerate(names) if self.dense and n in self.with_zeros]
        notes["fold"] = self.fold.write(names) if self.fold else None
        if deltas := [i for i, name in enumerate(names) if name in self.deltas]:
            notes["deltas"] = [noise_code(self.delta_noise), *deltas]
        values = {} if self.exact_values is None else {"values": list(self.exact_values)}
        return {key: value for key, value in notes.items() if value not in (None, [])} | values

    @classmethod
    def read(cls, notes: Mapping[str, Any], names: Sequence[str]) -> "UplinkGuide":
        def named(position: object) -> str:
            return names[expect_int(position, 0, len(names) - 1, "a tensor's position")]

        level, spread = expect_list(notes.get("protect", [0, 255]), 2, "the protection")
        limits = expect(notes.get("limits", []), list, "the limits")
        delta_noise, *deltas = expect(notes.get("deltas", []), list, "the deltas") or [255]
        patterns = expect(notes.get("values", []), list, "the patterns")
        return cls(
            Protection(expect_int(level, 0, max(Protection), "the protection")),
            {named(i): noise_of(code) for i, code in zip(limits[::2], limits[1::2], strict=False)},
            noise_of(spread),
            {
                named(position): role
                for role in (Role.MIXED, Role.UNEVEN)
                for position in expect(notes.get(role.value, []), list, "the positions")
            },
            expect(notes["seed"], int, "the seed") if "seed" in notes else None,
            noise_of(notes.get("dense", 0)),
            SharedFold.read(notes["fold"], names) if "fold" in notes else None,
            {named(i) for i in expect(notes.get("zeros", []), list, "the positions")},
            set(map(named, deltas)),
            noise_of(delta_noise),
            [expect(x, str, "a pattern") for x in patterns] if "values" in notes else None,
        )


def noise_code(share: float) -> int:
    if not share > 0:
        return 0
    return round(min(max(_CODE_OF_ONE + _CODES_PER_OCTAVE * math.log2(share), 0), 255))


def noise_of(code: object) -> float:
    number = expect_int(code, 0, 255, "a share of noise")
    return float(2 ** ((number - _CODE_OF_ONE) / _CODES_PER_OCTAVE)) if number else 0
