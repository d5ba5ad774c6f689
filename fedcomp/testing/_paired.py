"""Tests a metric's change against a tolerance, pairing each run with the plain one of its seed."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from scipy import stats

from fedcomp._spec import options

# A metric's value after each round in which it was reported. None is NaN or infinity.
Series: TypeAlias = Sequence[Sequence[float | None]]

_CONFIDENCE = 0.95
# A run is judged by the mean of this last part of its values, which is steadier than the very last.
_JUDGED_SHARE = 1 / 5
_MOST_SEEDS = 100
# Without a percent sign, a larger tolerance than this was probably meant to have one.
_LARGEST_FRACTION = 0.1
_SHOULD_FALL = {"loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "wer", "nll"}
_SHOULD_RISE = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "dice", "iou"}
_SHOULD_RISE |= {"miou", "bleu", "rouge", "r2"}
# These turn a metric round, or make another thing of it.
_MODIFIERS = {"neg", "negative", "inverse", "gap", "std", "var", "drop", "gain", "diff", "delta"}


@dataclass(frozen=True)
class Tolerance:
    """An acceptable change: a share of the plain value, or an amount in the metric's units."""

    amount: float = 0.01
    is_relative: bool = True

    def show(self, change: float, sign: str = "") -> str:
        return f"{100 * change:{sign}.2g}%" if self.is_relative else f"{change:{sign}.2g}"

    def __str__(self) -> str:
        return f"{100 * self.amount:g}%" if self.is_relative else f"{self.amount:g}"


def read_tolerances(words: Sequence[str]) -> dict[str, Tolerance]:
    """Return them by metric, with the one for all others under the empty name."""
    found = {"": Tolerance()}
    for word in (options.word(x) for text in words for x in re.split(r",(?!\d+\s*%)", text)):
        name, _, text = (part.strip() for part in word.rpartition("="))
        try:
            number = math.inf if text == "any" else float(text.removesuffix("%"))
        except ValueError:
            number = math.nan
        if not number > 0:
            raise ValueError(
                f"--tolerance takes 1%, loss=2%, accuracy=0.005 or time=any, not {word!r}"
            )
        if text.endswith("%"):
            found[name] = Tolerance(number / 100)
        elif name or number <= _LARGEST_FRACTION:
            found[name] = Tolerance(number, is_relative=not name)
        else:
            raise ValueError(
                f"--tolerance {text} could mean several things. Write {text}% for a share of each "
                f"metric, or name one, as in accuracy={text}, for an amount in its own units"
            )
    return found


def direction(name: str) -> Literal["fall", "rise"] | None:
    """Return how a metric should move, if its name leaves no doubt."""
    words = set(re.findall(r"f1|r2|[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    falls, rises = bool(words & _SHOULD_FALL), bool(words & _SHOULD_RISE)
    return None if falls == rises or words & _MODIFIERS else "fall" if falls else "rise"


@dataclass(frozen=True)
class Change:
    """A metric's change from the plain runs, in the terms of its tolerance.

    Attributes
    ----------
    should
        How the metric should move. If that is None, a change either way counts.
    mean, low, high
        Over the seeds, and the ends of its confidence interval. One seed gives no interval, and a
        run that broke the metric not even a mean.
    outcome
        Whether the whole interval is within the tolerance, or beyond it, or neither.
    seeds_needed
        For an unclear outcome, how many seeds would settle it if the others were like these.
    progress
        How far the plain runs moved the metric, over the tolerance, if they reported it twice.
    """

    should: Literal["fall", "rise"] | None
    tolerance: Tolerance
    outcome: Literal["within", "beyond", "unclear"]
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    seeds_needed: int | None = None
    progress: float | None = None


def final_value(series: Series) -> float | None:
    judged = [value for _, value in series[-max(int(_JUDGED_SHARE * len(series)), 1) :]]
    finite = [value for value in judged if value is not None]
    return statistics.mean(finite) if judged and finite == judged else None


def compare(
    name: str, ours: Sequence[Series], plain: Sequence[Series], tolerance: Tolerance
) -> Change | None:
    """Both have a series for each seed. Return None if no plain run ended with a value."""
    should, finals = direction(name), zip(map(final_value, ours), plain, strict=True)
    pairs = [
        (own, base, series) for own, series in finals if (base := final_value(series)) is not None
    ]
    if not pairs:
        return None
    usual = statistics.mean(abs(base) for _, base, _ in pairs)
    changes, moves = [], []
    for own, base, series in pairs:
        unit = (abs(base) or usual) if tolerance.is_relative else 1
        if own is None or (own != base and not unit):
            return Change(should, tolerance, "beyond" if own is None else "unclear")
        changes.append((own - base) / unit if unit else 0)
        if series[1:] and (first := series[0][1]) is not None:
            moves.append(abs(base - first) / (unit or 1) / tolerance.amount)
    mean, progress = statistics.mean(changes), statistics.mean(moves) if moves else None
    if len(changes) == 1:
        return Change(should, tolerance, "unclear", mean, seeds_needed=3, progress=progress)
    spread, harm = statistics.stdev(changes), {"fall": mean, "rise": -mean, None: abs(mean)}[should]
    reach, room = _reach(spread, len(changes)), tolerance.amount - harm
    ends = mean, mean - reach, mean + reach
    if reach < abs(room):
        return Change(should, tolerance, "within" if room > 0 else "beyond", *ends, None, progress)
    counts = range(len(changes) + 1, _MOST_SEEDS + 1)
    needed = next((count for count in counts if _reach(spread, count) < abs(room)), None)
    return Change(should, tolerance, "unclear", *ends, needed, progress)


def _reach(spread: float, seeds: int) -> float:
    """Return half the length of Student's confidence interval for a mean."""
    return float(stats.t.ppf((1 + _CONFIDENCE) / 2, seeds - 1) * spread / math.sqrt(seeds))
