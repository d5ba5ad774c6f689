"""Decides from a tensor's content, never its name, what compression must preserve of it.

The downlink, the uplink, secure aggregation and ``auto`` all ask here. When in doubt, a tensor
gets the role that costs more bytes. ``docs/roles.md`` says what each role promises.
"""

import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fedcomp._arrays import lines, tensors
from fedcomp._arrays.lines import LineScales
from fedcomp._arrays.profile import ReplyProfile
from fedcomp._arrays.tensors import Array, DType, Shape
from fedcomp._rate.steps import stride_for

from . import structure, value_scales

# Flower's own framing of a message is about this large, so a smaller record is not worth rounding.
TINY_RECORD_BYTES = 4096

_SHORT_VECTOR, _SHORT_TENSOR = 4096, 256
# Checks try this many values first, which settles nearly all of them.
_FIRST_FEW = 64
# A tensor has been replaced if its change has this share of the energy of its new values' spread.
_REPLACED = 1 / 2
_SPARSE_SHARE = 1e-3
_SAMPLE = 2**15


class Role(enum.Enum):
    """Each value is the word for it in a report."""

    WEIGHT = "weight"  # Nudged by training, and of even scale.
    UNEVEN = "uneven"  # A weight whose rows or columns differ widely in scale.
    SPARSE = "sparse"  # A weight whose zeros mean something.
    SHORT = "short"  # Too few values to tell much from, or to save much on.
    MIXED = "mixed"  # Values of very mixed size, or far from zero for their spread.
    ONE_SIGNED = "one-signed"  # Never negative, or never positive.
    REPLACED = "replaced"  # Computed afresh rather than nudged.
    DISCRETE = "discrete"  # Whole numbers, or two values.
    EXACT = "exact"
    FROZEN = "frozen"

    @property
    def is_weight(self) -> bool:
        """Whether a step may be shared by its entries."""
        return self in (Role.WEIGHT, Role.UNEVEN, Role.SPARSE)


@dataclass(frozen=True)
class Content:
    """What a tensor's values show.

    Attributes
    ----------
    scales
        For an uneven tensor, those that make it even.
    magnitude, peak
        The mean distance from its mean, and its largest magnitude, once those are divided out.
    offset_bits
        How many leading bits of a value say nothing, since its row or column shares them.
    has_zeros, is_sparse
        Whether any entry is zero, and whether so many are that publishing must make no new ones.
    """

    role: Role
    scales: LineScales | None = None
    magnitude: float = 0
    peak: float = 0
    offset_bits: float = 0
    is_sparse: bool = False
    has_zeros: bool = False


def content_of(x: Array, earlier: LineScales | None = None) -> Content:
    """Look at a whole tensor. Its ``earlier`` scales are kept if they still fit."""
    stats = tensors.magnitude_stats(x) if tensors.is_float(x.dtype) and x.size > 1 else None
    if not stats or not tensors.in_lossy_range(stats.peak):
        return Content(Role.EXACT)
    if is_whole(x) or has_two_values(x):
        return Content(Role.DISCRETE)
    if structure.is_symmetric(x) or structure.is_distribution(x):
        return Content(Role.EXACT)
    x = tensors.widen(x)
    sums = value_scales.line_sums(x)
    offset_bits = math.log2(max(value_scales.offsets(*axis).max() for axis in sums))
    mixed = Content(Role.MIXED, None, stats.mass / x.size, stats.peak, offset_bits)
    positives, non_zeros = sums[0][4:].sum(axis=1)
    if positives in (0, non_zeros):
        return replace(mixed, role=Role.ONE_SIGNED)
    centred = value_scales.without_few_offsets(x, sums) if offset_bits else x
    if centred is None or structure.has_positive_part(x, [axis[4] for axis in sums]):
        return mixed
    sums = value_scales.line_sums(centred) if offset_bits else sums
    scales = value_scales.even_scales(centred, sums, earlier)
    even = scales.divide(centred) if scales else centred
    sample = even.reshape(-1)[:: stride_for([x], _SAMPLE)].copy()
    peak = stats.peak if even is x else tensors.peak(even)
    if not tensors.in_lossy_range(peak) or value_scales.is_mixed(np.abs(sample[sample != 0])):
        return mixed
    zeros = x.size - int(non_zeros)
    is_sparse = zeros >= _SPARSE_SHARE * x.size
    entries = sample[sample != 0] if is_sparse and sample.any() else sample
    magnitude = float(np.abs(entries - entries.mean(dtype=float)).mean()) or mean_magnitude(even)
    role = Role.UNEVEN if scales else Role.SPARSE if is_sparse else Role.WEIGHT
    role = Role.SHORT if is_short(x.shape) and not scales else role
    peak = tensors.peak(scales.divide(x) if scales else x) if offset_bits else peak
    return Content(role, scales, magnitude, peak, offset_bits, is_sparse, zeros > 0)


def role_of_reply(profile: ReplyProfile, shape: Shape, sent: Role | None) -> Role:
    """Return the role of a reply that has changed and is not discrete.

    ``sent`` is the role of the tensor that it was trained from, if that is mixed or uneven.
    """
    if is_replacement(profile.energy, profile.spread):
        return Role.REPLACED
    if is_one_signed(profile):
        return Role.ONE_SIGNED
    return Role.SHORT if is_short(shape) else sent or Role.WEIGHT


def are_statistics(
    shapes: Mapping[str, Shape], symmetric: Collection[str], replaced: Collection[str]
) -> bool:
    """Whether the tensors that a reply changed are statistics, with nothing trained among them.

    An app solves or subtracts those, which can magnify an error without limit.
    """
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    if 2 * sum(sizes[name] for name in symmetric) > sum(sizes.values()):
        return True
    others = shapes.keys() - {*symmetric, *replaced}
    return len(others) < len(shapes) and all(is_short(shapes[name]) for name in others)


def is_one_signed(profile: ReplyProfile) -> bool:
    return profile.low >= 0 or profile.high <= 0


def is_replacement(change: float, spread: float) -> bool:
    """Compare the energy of a tensor's change with that of its new values about their mean."""
    return change >= _REPLACED * spread


def is_small(reply: float, change: float) -> bool:
    """Whether a reply is far smaller than its difference from what was sent, as a gradient is."""
    return 2 * reply < change


def was_replaced(x: Array, before: Array) -> bool:
    new, old = (a.reshape(-1)[:: stride_for([x], _SAMPLE)].astype(float) for a in (x, before))
    return is_replacement(float(np.mean((new - old) ** 2)), float(new.var()))


def may_be_variance(profile: ReplyProfile, shape: Shape) -> bool:
    """Whether even an uplink of the user's choice must leave it alone, lest it turn negative."""
    return profile.low >= 0 and (lines.is_vector(shape) or profile.low < profile.high / 4)


def must_be_exact(x: Array) -> bool:
    """Single numbers count too: Flower's strategies turn counters into floats."""
    return x.size <= 1 or not tensors.can_round(x)


def is_short(shape: Shape) -> bool:
    return math.prod(shape) <= (_SHORT_VECTOR if lines.is_vector(shape) else _SHORT_TENSOR)


def is_whole(x: Array) -> bool:
    """Whether it holds small whole numbers, such as a mask or indices, give or take averaging."""
    flat = x.reshape(-1)
    return all(
        barely_differs(part, np.rint(part)) and tensors.peak(part) < 2**23
        for part in (flat[:_FIRST_FEW], flat)
    )


def is_discrete(x: Array) -> bool:
    """Whether it holds exactly whole numbers, or no more than two values."""
    flat = x.reshape(-1)
    is_integral = all((part == np.rint(part)).all() for part in (flat[:_FIRST_FEW], flat))
    return is_integral or has_two_values(x)


def has_two_values(x: Array) -> bool:
    flat = x.reshape(-1)
    return all(
        ((part == part.min()) | (part == part.max())).all() for part in (flat[:_FIRST_FEW], flat)
    )


def barely_differs(x: Array, reference: Array, dtype: DType | None = None) -> bool:
    """Whether averaging copies of ``reference`` could have given ``x``.

    ``dtype`` is that of the copies, if it is narrower than that of ``x``.
    """
    names = {tensors.dtype_name(each) for each in (x.dtype, dtype or x.dtype)}
    bits = {"float16": 9, "bfloat16": 6, "float64": 48}
    tolerance = 2.0 ** -min(bits.get(name, 19) for name in names)
    for stop in _FIRST_FEW, None:
        new, old = (tensors.widen(array.reshape(-1)[:stop]) for array in (x, reference))
        if not (np.abs(new - old) <= tolerance * np.abs(old)).all():
            return False
    return True


def mean_magnitude(x: Array) -> float:
    return tensors.magnitude_stats(x).mass / max(x.size, 1)
