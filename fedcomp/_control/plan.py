"""What the controller is asked, and what it answers."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import msgspec

from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._content.weights import Content
from fedcomp._tuning import BALANCED, Preset

from .traits import Aggregation

# One direction, as the user has fixed it: a method, or bits a value. None leaves it to the preset.
Setting: TypeAlias = Compressor | float | None


class Treatment(enum.IntEnum):
    """How a tensor travels. ``docs/promises.md`` says what each promises."""

    EXACT = 0
    FINE = 1
    LOSSY = 2


class Reason(enum.Enum):
    """Why a tensor gets its treatment. The first that holds decides.

    Each has its words for the report, the treatment of the download, and the roughest that a reply
    may get. One that ``yields`` is passed over in a direction whose rate or method is fixed.
    """

    REQUESTED = "the settings ask for exact values", 0, 0, False
    NOT_FLOATS = "it is a single number, or has integers, NaN or infinity", 0, 0, False
    STRUCTURE = "it is symmetric, or its rows or columns have equal sums", 0, 0, False
    TINY = "it or its record is tiny", 0, 0, True
    PROBATION = "training failed while it was rounded", 0, 0, True
    SOLVED = "its next move follows the rounding error: the app solves or sums", 0, 0, True
    DISCRETE = "it holds whole numbers, or two values", 0, 1, False
    FROZEN = "nobody changes it", 0, 1, False
    STATISTICS = "its record trains no weight, and has tensors that are replaced", 0, 0, True
    ONE_SIGNED = "its values have one sign", 1, 1, False
    SMALL = "it is too small to be a weight", 1, 1, False
    NOT_A_WEIGHT = "it is no matrix of even scale about zero", 1, 1, True
    REPLACED = "its last move was no nudge", 1, 1, True
    NOT_TRAINED = "no client is training it", 1, 1, True
    ON_TRIAL = "it was solved, and has yet to show a small response", 1, 1, True
    NO_MEAN = "the replies are not known to go only into a mean", 1, 1, True
    WEIGHT = "it is a trained weight, and has earned its noise", 2, 2, False
    FIXED = "its rate or method is fixed", 2, 2, False

    def __init__(self, words: str, download: int, upload: int, yields: bool) -> None:
        self.words, self.yields = words, yields
        self.download, self.upload = Treatment(download), Treatment(upload)


class Noise(NamedTuple):
    """The noise of a lossy reply: this root mean square, within limits on it over the energy."""

    level: float = math.inf
    least: float = 0
    most: float = 0

    def over(self, energy: float) -> float:
        """Return the noise, over its energy, for an update with this mean square."""
        return min(max(self.level**2 / energy, self.least), self.most)


@dataclass(frozen=True)
class Conditions:
    """All that a plan depends on beyond the models.

    Attributes
    ----------
    exact
        The tensors that ``exact=`` names.
    moves_by_the_mean
        Whether the model's move is the replies' mean, so that it shows how large that is.
    reply_noise
        A noise that the aggregation or clipping calls for, in place of an earned one.
    is_trained
        Whether clients are asked to train this model.
    is_query
        Whether it goes only into queries, whose values the user has agreed to round.
    is_private
        Whether a privacy wrapper is in force, so that not even the replies' weights may be used.
    noise_over_norm
        That wrapper's noise in each value of the move, over the norm that bounds the rest of it.
    is_short_of_bytes
        Whether a fixed ratio leaves little room for the first download.
    has_checkpoint
        Whether clients have the first model, which makes its download free at any step.
    """

    preset: Preset = BALANCED
    aggregation: Aggregation = Aggregation.MEAN
    uplink: Setting = None
    downlink: Setting = None
    exact: frozenset[str] = frozenset()
    moves_by_the_mean: bool = True
    has_momentum: bool = False
    is_adaptive: bool = False
    reply_noise: float | None = None
    is_trained: bool = True
    is_query: bool = False
    is_on_probation: bool = False
    is_private: bool = False
    noise_over_norm: float = 0
    is_short_of_bytes: bool = False
    has_checkpoint: bool = False


class TensorPlan(msgspec.Struct, frozen=True):
    """How one tensor travels in one round.

    Attributes
    ----------
    content
        None for a tensor that cannot be rounded.
    step
        That of a lossy download, or the largest for a fine one.
    lag
        How many steps past its cell a published value may be, and still stay as it is.
    noise_in_move
        N / E, as expected of the move that the replies will lead to.
    is_first
        Whether it is rounded before any move has been seen.
    move_energy
        The mean square of its latest move.
    response
        As measured so far, if that stands out from chance.
    undone
        The undone share of the download's error.
    owed
        What to add to each reply, once, to take the first download's error out of the app's sums.
    """

    download_reason: Reason
    upload_reason: Reason
    content: Content | None = None
    step: float = math.inf
    lag: float = 0
    noise: Noise = Noise()
    noise_in_move: float = 0
    is_first: bool = False
    move_energy: float = 0
    response: float = 0
    undone: float = 0
    owed: Array | None = None

    @property
    def download(self) -> Treatment:
        return self.download_reason.download

    @property
    def upload(self) -> Treatment:
        return self.upload_reason.upload

    @property
    def is_weight(self) -> bool:
        return bool(self.content and self.content.is_weight)


@dataclass(frozen=True)
class RoundPlan:
    """A fine download has an error of 2^-``fine_bits``, over each value and its tensor's spread."""

    conditions: Conditions
    tensors: Mapping[str, TensorPlan]
    fine_bits: int

    @property
    def downlink(self) -> object:
        """All that decides how a model is rounded, for comparing two plans for it."""
        return self.fine_bits, [(t.download, t.step) for t in self.tensors.values()]
