"""What compression cost each tensor in each round, and a warning when that is harmful."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._rate.presets import MAX
from fedcomp._rate.statistics import NoiseCost, UpdateStats
from fedcomp._rate.steps import stride_for

from . import log
from .config import Config
from .downlink.publication import Publication
from .lattice import EXACT
from .tensor_roles import Role

_MOST_ROWS = 200_000
_NAMES_SHOWN = 5
_GAP_SAMPLE = 2**13
# Noise is harmful at these multiples of the undone shares, up and down, that ``max`` allows,
_HARMFUL, _HARMFUL_GAP = 3, 10
# or if a forced rate adds this share of a tensor's variance in a round (a preset, all of it), or
# a reply has this multiple of its update's energy.
_HARMFUL_DRIFT, _DROWNED = 0.05, 1000
# It must happen in this many rounds. A preset backs off by itself, so there they must be in a row.
_ROUNDS_IF_FORCED, _ROUNDS_OTHERWISE = 2, 6


class TensorRound(NamedTuple):
    """One tensor in one round. A figure is None where the server could not, or may not, measure it.

    Attributes
    ----------
    noise
        The energy of a reply's noise, over that of its update.
    undone_share
        The share of the next round's work that goes into undoing the noise in the aggregate.
    gap
        The norm of the published tensor's error, over that of the server's tensor.
    """

    role: Role
    noise: float | None
    undone_share: float | None
    gap: float


class Diagnosis:
    """``rounds`` has the rows by round, record and tensor. A long run keeps some rounds."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.rounds: dict[int, dict[str, dict[str, TensorRound]]] = defaultdict(dict)
        self.warning: str | None = None
        self._pace, self._rows = 1, 0
        self._harmful_for: Counter[tuple[str, str]] = Counter()

    def note(
        self,
        record: str,
        round_index: int,
        sent: Publication,
        found: Mapping[str, tuple[Role, UpdateStats]],
        costs: Mapping[str, NoiseCost],
        drawn: Collection[str],
    ) -> None:
        rows = {}
        for name, role in sent.roles.items():
            noise = share = None
            if name in found:
                role, stats = found[name]
                noise = stats.noise / stats.energy if stats.energy else None
                share = costs[name].undone_share(stats.added)
            elif found and role is not Role.EXACT:
                role = Role.FROZEN
            rows[name] = TensorRound(role, noise, share, _gap(sent, name))
        is_new = record not in self.rounds.get(round_index, ())  # Groups share a record's name.
        self._keep(record, round_index, rows)
        for name, (_, stats) in found.items() if is_new else ():
            is_harmful = _is_harmful(
                stats, costs[name], name in drawn, bool(self._config.forcing_options)
            )
            if is_harmful or not self._config.forcing_options:
                self._harmful_for[record, name] = (self._harmful_for[record, name] + 1) * is_harmful
        self._warn(record)

    def _keep(self, record: str, round_index: int, rows: dict[str, TensorRound]) -> None:
        latest = next(reversed(self.rounds), round_index)
        if latest < round_index and latest % self._pace:
            self._rows -= sum(map(len, self.rounds.pop(latest).values()))
        self._rows += len(rows) - len(self.rounds[round_index].get(record, ()))
        self.rounds[round_index][record] = rows
        if self._rows > _MOST_ROWS and len(self.rounds) > 2:
            self._pace *= 2
            for index in [i for i in self.rounds if i % self._pace and i != round_index]:
                self._rows -= sum(map(len, self.rounds.pop(index).values()))

    def _warn(self, record: str) -> None:
        forced = self._config.forcing_options
        rounds = _ROUNDS_IF_FORCED if forced else _ROUNDS_OTHERWISE
        names = [name for (r, name), n in self._harmful_for.items() if r == record and n >= rounds]
        if names and not self.warning:
            shown = ", ".join(f"{name!r:.100}" for name in names[:_NAMES_SHOWN])
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            cause = f"{forced} forces" if forced else "a node's cap, or the preset, leaves"
            remedy = "Leave that to the default preset" if forced else 'Try preset="lossless"'
            self.warning = (
                f"{cause} so much noise into {shown}{more} of record {record!r} that training is "
                f"likely to suffer. {remedy}, or name those tensors in exact="
            )
            log.warn(self.warning)


def _is_harmful(stats: UpdateStats, cost: NoiseCost, is_drawn: bool, is_forced: bool) -> bool:
    noise, allowed = stats.added, MAX.shares(cost.stiffness, is_drawn=is_drawn)
    if stats.folds:  # Folding has its own limits, and ends where they cannot be met.
        return False
    return (
        cost.undone_share(noise) > _HARMFUL * allowed.up
        or (is_forced and cost.undone_share(stats.error) > _HARMFUL_GAP * allowed.down)
        or noise > (_HARMFUL_DRIFT if is_forced else 1) * max(stats.spread, stats.aggregate - noise)
        or stats.noise > _DROWNED * stats.energy
    )


def _gap(sent: Publication, name: str) -> float:
    x, held = sent.exact[name], sent.version[name]
    if held.lattice == EXACT and (not tensors.can_round(x) or tensors.identical(held.values(), x)):
        return 0
    stride = stride_for([x], _GAP_SAMPLE)
    exact, published = x.reshape(-1)[::stride].astype(float), held.sample(stride).astype(float)
    norm = float(np.linalg.norm(exact))
    return float(np.linalg.norm(published - exact)) / norm if 0 < norm < math.inf else 0
