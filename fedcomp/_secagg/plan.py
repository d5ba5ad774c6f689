"""How every client of a round lays its update out as integers, and the messages that carry it.

A contribution is four vectors. The *mixed* one has most weights, and the *marks* say where those
stood still. The *coarse* one has a shared block of each other weight, on that tensor's grid. The
*fine* one has all the rest in fixed point, cut into limbs.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import numpy as np

from fedcomp._arrays import lines
from fedcomp._arrays.tensors import Array, Shape
from fedcomp._compressors.base import Compressor, from_spec
from fedcomp._compressors.feedback import Feedback
from fedcomp._compressors.summable.blocks import Block
from fedcomp._compressors.summable.maxnorm import MaxNorm, why_not_summable
from fedcomp._wire.envelope import Kind, seal, unseal
from fedcomp._wire.fields import Norm, PayloadError, expect, reading

from . import marks
from .mixing import Mixing, full_columns

MODULUS_BITS = 32
MOST_COHORT = 2**15 - 1
_LONGEST_LIMB = 22
# Marks in place of a norm.
FINE, KEPT, MIXED = "fine", "kept", "mixed"


def summable(uplink: Compressor) -> MaxNorm:
    """Return the method that gives an uplink's integers, or raise with the reason."""
    method = from_spec(uplink.inner) if isinstance(uplink, Feedback) else uplink
    if not isinstance(method, MaxNorm):
        raise ValueError(why_not_summable(method))
    if not isinstance(method.bits, int):
        raise ValueError(f"{method} would show the server each client's mask: use one scale")
    if method.coder == "entropy":
        raise ValueError(f"{method} cannot shorten masked integers, which look random")
    return method


def limb_bits(cohort: int) -> int:
    """Return the bits that each client may fill, so that the sum stays below the modulus."""
    return min(_LONGEST_LIMB, MODULUS_BITS - cohort.bit_length())


@dataclass(frozen=True)
class Plan:
    """The terms of one round.

    Attributes
    ----------
    unit
        An update counts as its weight over this, before it is rounded.
    norms
        For each tensor, its grid's norm, ``FINE``, ``MIXED``, or ``KEPT`` if it cannot be summed.
    is_wide
        No norm has been measured yet, so coarse integers fill a whole limb.
    seed
        For the clients' rounding, in a run that must be repeatable. It has no part in the masks.
    watched
        The tensors that have marks.
    clipping_norm
        Under differential privacy, the longest that a client's update may be once it is decoded.
    """

    uplink: Compressor
    round: int
    cohort: int
    unit: float
    is_wide: bool
    norms: Sequence[float | str]
    shapes: Mapping[str, Shape]
    seed: int | None = None
    mixing: Mixing | None = None
    watched: Sequence[str] = ()
    clipping_norm: float | None = None

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return {name: math.prod(shape) for name, shape in self.shapes.items()}

    def counted(self, weight: float) -> float:
        """Return what a weight counts for. Under clipping, the sum has no room for more."""
        return min(weight, self.unit) if self.clipping_norm else weight

    @property
    def method(self) -> MaxNorm:
        return summable(self.uplink)

    @property
    def limb(self) -> int:
        return limb_bits(self.cohort)

    @property
    def limbs(self) -> int:
        return -(-64 // self.limb)

    @property
    def top(self) -> int:
        """The largest magnitude of a coarse integer."""
        return int(2 ** (self.limb - 1)) if self.is_wide else self.method.top

    @functools.cached_property
    def coarse(self) -> dict[str, float]:
        pairs = zip(self.sizes, self.norms, strict=True)
        return {name: norm for name, norm in pairs if not isinstance(norm, str)}

    @functools.cached_property
    def fine(self) -> list[str]:
        return [name for name, norm in zip(self.sizes, self.norms, strict=True) if norm == FINE]

    @functools.cached_property
    def mixed(self) -> dict[str, float]:
        """Each with its scale."""
        names = (name for name, norm in zip(self.sizes, self.norms, strict=True) if norm == MIXED)
        return dict(zip(names, self.mixing.scales if self.mixing else (), strict=True))

    def block(self, name: str) -> Block:
        """Tensors of one size keep the same positions, so that tied ones stay equal."""
        total = sum(self.sizes[name] for name in self.coarse) or 1
        method = self.method
        per_cycle = -(-total // (method.k or total))
        size = self.sizes[name]
        turn = self.round if method.round is None else method.round
        return Block(-(-size // per_cycle), method.key, turn, size)

    def gain(self, name: str) -> float:
        """Return the energy of a tensor's decoded update, over its own."""
        return self.block(name).per_cycle if self.method.rescale else 1

    @functools.cached_property
    def positions(self) -> dict[str, Array]:
        return {name: self.block(name).positions(0, self.sizes[name]) for name in self.coarse}

    @property
    def counts(self) -> tuple[int, ...]:
        """The lengths of the vectors. A coarse tensor that stood still last time sends nothing."""
        return (
            sum(len(self.positions[name]) for name, norm in self.coarse.items() if norm),
            self.limbs * (len(self.coarse) + sum(self.sizes[name] for name in self.fine)),
            self.mixing.count if self.mixing else 0,
            sum(marks.count(self.shapes[name]) for name in self.watched),
        )

    @property
    def widths(self) -> tuple[int, ...]:
        """The bits of each that are summed."""
        return (
            (2 * self.cohort * self.top).bit_length(),
            (self.cohort << self.limb).bit_length(),
            self.mixing.width if self.mixing else 1,
            marks.WIDTH,
        )


class _PlanBody(msgspec.Struct, array_like=True):
    """A plan, and the last round in which this client's contribution was ``received``."""

    uplink: str
    round: Annotated[int, msgspec.Meta(ge=0, le=2**52)]
    cohort: Annotated[int, msgspec.Meta(ge=1, le=MOST_COHORT)]
    unit: Norm
    is_wide: bool
    norms: list[Norm | Literal["fine", "kept", "mixed"]]
    seed: int | None
    received: int | None
    mixing: Mixing | None
    watched: list[Annotated[int, msgspec.Meta(ge=0)]]
    clipping_norm: Norm | None


class _Masked(msgspec.Struct, array_like=True):
    vectors: tuple[bytes, bytes, bytes, bytes, bytes]


def write_plan(plan: Plan, received: int | None) -> bytes:
    terms = str(plan.uplink), plan.round, plan.cohort, float(plan.unit), plan.is_wide
    watched = [i for i, name in enumerate(plan.shapes) if name in plan.watched]
    rest = plan.seed, received, plan.mixing, watched, plan.clipping_norm
    return seal(Kind.PLAN, [*terms, list(plan.norms), *rest])


def read_plan(data: object, shapes: Mapping[str, Shape]) -> tuple[Plan, int | None]:
    body = unseal(expect(data, bytes, "the plan"), Kind.PLAN, _PlanBody)
    with reading("the uplink"):
        summable(uplink := from_spec(body.uplink))
    if len(body.norms) != len(shapes) or not body.unit:
        raise PayloadError("the plan does not fit the model")
    terms, names = (body.round, body.cohort, body.unit, body.is_wide, body.norms), list(shapes)
    with reading("the plan does not fit the model"):
        watched = [names[i] for i in sorted(set(body.watched))]
        plan = Plan(uplink, *terms, shapes, body.seed, body.mixing, watched, body.clipping_norm)
        _check(plan)
    return plan, body.received


def _check(plan: Plan) -> None:
    if any(lines.is_vector(plan.shapes[name]) or not plan.sizes[name] for name in plan.watched):
        raise ValueError("only matrices have marks")
    columns = full_columns(sum(plan.sizes[name] for name in plan.mixed))
    if plan.mixing and plan.mixing.columns > columns:
        raise ValueError("it has more sums than values")
    mixing = plan.mixing
    is_rotation = not mixing or (
        mixing.top and mixing.columns == columns and {*mixing.scales} == {1}
    )
    if plan.clipping_norm and (plan.coarse or plan.watched or not is_rotation):
        raise ValueError("it would lengthen a clipped update")


def write_masked(vectors: Sequence[Array], plan: Plan) -> bytes:
    """Keep the low bits of Flower's masked vectors: its weight, and then our four.

    A sum's low bits depend on no others, and the plan's sums need no more.
    """
    from fedcomp_kernels.coders import bitstreams

    pairs = zip(vectors, (MODULUS_BITS, *plan.widths), strict=True)
    return seal(Kind.MASKED, [[bitstreams.pack(x % 2**w, w).tobytes() for x, w in pairs]])


def read_masked(data: object, plan: Plan) -> list[Array]:
    from fedcomp_kernels.coders import bitstreams

    fields = unseal(expect(data, bytes, "the masked vectors"), Kind.MASKED, _Masked).vectors
    shapes = zip((MODULUS_BITS, *plan.widths), (1, *plan.counts), strict=True)
    with reading("the masked vectors"):
        return [
            bitstreams.unpack(np.frombuffer(field, np.uint8), *shape)
            for field, shape in zip(fields, shapes, strict=True)
        ]
