"""The one table that chooses how each float tensor of a reply travels."""

from typing import NamedTuple

from fedcomp._content.movement import is_nudge
from fedcomp._control.plan import Treatment
from fedcomp._tuning import CONTENT
from fedcomp_kernels.operands import ReplyProfile

from .fields import Base
from .terms import TensorTerms


class Choice(NamedTuple):
    treatment: Treatment
    base: Base


class Setting(NamedTuple):
    """What holds for the whole reply.

    Attributes
    ----------
    trains_weights
        Whether the client nudged a weight, or sent a change to one.
    has_replaced
        Whether it changed any tensor by more than a nudge.
    is_forced
        Whether a fixed rate, a method or a cap comes before precision.
    rounds_small_tensors
        Whether that goes for every tensor, as under a method or a cap.
    """

    trains_weights: bool
    has_replaced: bool
    are_changes: bool
    is_forced: bool
    rounds_small_tensors: bool


def trains(terms: TensorTerms, profile: ReplyProfile, *, are_changes: bool) -> bool:
    has_moved = terms.is_weight and profile.unchanged < profile.size
    return has_moved and (are_changes or is_nudge(profile.energy, profile.spread))


def choose(terms: TensorTerms, profile: ReplyProfile, setting: Setting) -> Choice:
    """Choose for a tensor that has changed, that may be rounded, and that is not discrete."""
    is_nudged = is_nudge(profile.energy, profile.spread)
    # A reply that lies nearer to what was sent than to its own mean was built on that.
    is_related = is_nudged or (profile.energy < profile.spread and not setting.are_changes)
    has_both_signs = profile.low < 0 < profile.high
    if setting.is_forced:
        is_long = profile.size >= CONTENT.smallest_weight or setting.rounds_small_tensors
        is_lossy = is_long and has_both_signs
    elif setting.has_replaced and not setting.trains_weights:
        # These are statistics, which an app solves or subtracts.
        return Choice(Treatment.EXACT, Base.SERVER if is_nudged else Base.SENT)
    else:
        may_be_lossy = terms.treatment is Treatment.LOSSY and has_both_signs
        is_lossy = may_be_lossy and (is_related or setting.are_changes)
    treatment = Treatment.LOSSY if is_lossy else Treatment.FINE
    if is_related:
        return Choice(treatment, Base.SERVER)
    # Noise is in proportion to what is coded, so a gradient must not be coded as a difference.
    stands_alone = setting.are_changes or (is_lossy and 4 * profile.spread < profile.energy)
    return Choice(treatment, Base.NONE if stands_alone else Base.SENT)
