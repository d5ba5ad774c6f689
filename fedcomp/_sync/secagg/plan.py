"""How every client of a round lays its update out as integers, and the messages that carry it.

A contribution is two vectors. The coarse one has a shared block of each large tensor, on that
tensor's grid. The fine one has all the rest in fixed point, cut into limbs.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcomp._arrays.tensors import Array, Shape
from fedcomp._compressors.base import Compressor, from_spec
from fedcomp._compressors.feedback import Feedback
from fedcomp._compressors.summable.blocks import Block
from fedcomp._compressors.summable.maxnorm import MaxNorm, why_not_summable
from fedcomp._sync.proposals import read_norm
from fedcomp._wire.envelope import Kind, open_envelope, seal, unseal
from fedcomp._wire.fields import PayloadError, expect, expect_int, reading
from fedcomp._wire.versions import FIRST_VERSION, VERSION

from .folded import SummedFold

MODULUS_BITS = 32
MOST_COHORT = 2**15 - 1
_LONGEST_LIMB = 22
# Marks in place of a norm.
FINE, KEPT = "fine", "kept"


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
        For each tensor, its grid's norm, ``FINE``, or ``KEPT`` for one that cannot be summed.
    is_wide
        No norm has been measured yet, so coarse integers fill a whole limb.
    seed
        For the clients' rounding, in a run that must be repeatable. It has no part in the masks.
    fold
        The coarse tensors that are folded or whole, in place of a block. A folded one's norm is
        for one value, so its grid ends at that times the root of its folds.
    """

    uplink: Compressor
    round: int
    cohort: int
    unit: float
    is_wide: bool
    norms: Sequence[float | str]
    sizes: Mapping[str, int]
    seed: int | None = None
    fold: SummedFold = field(default_factory=SummedFold)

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

    def block(self, name: str) -> Block:
        """Tensors of one size keep the same positions, so that tied ones stay equal."""
        total = sum(self.sizes[name] for name in self.coarse if name not in self.fold.whole) or 1
        method = self.method
        per_cycle = 1 if name in self.fold.whole else -(-total // (method.k or total))
        size = self.sizes[name]
        turn = self.round if method.round is None else method.round
        return Block(-(-size // per_cycle), method.key, turn, size)

    def gain(self, name: str) -> float:
        """Return the energy of a tensor's decoded update, over its own."""
        if name in self.fold:
            return self.sizes[name] / self.fold.sums(name)
        return self.block(name).per_cycle if self.method.rescale else 1

    @functools.cached_property
    def positions(self) -> dict[str, Array]:
        names = (name for name in self.coarse if name not in self.fold)
        return {name: self.block(name).positions(0, self.sizes[name]) for name in names}

    def count(self, name: str) -> int:
        """Return how many integers a coarse tensor takes."""
        return self.fold.count(name) if name in self.fold else len(self.positions[name])

    @property
    def counts(self) -> tuple[int, int]:
        """The lengths of the two vectors. A tensor that stood still last time sends nothing."""
        coarse = sum(self.count(name) for name, norm in self.coarse.items() if norm)
        return coarse, self.limbs * (len(self.coarse) + sum(self.sizes[n] for n in self.fine))

    @property
    def widths(self) -> tuple[int, int]:
        """The bits that hold any sum of the cohort's integers."""
        return (2 * self.cohort * self.top).bit_length(), (self.cohort << self.limb).bit_length()


def write_plan(plan: Plan, received: int | None) -> bytes:
    """``received`` is the last round in which this client's contribution was summed."""
    terms = [str(plan.uplink), plan.round, plan.cohort, float(plan.unit), plan.is_wide]
    notes: dict[str, Any] = {} if plan.seed is None else {"seed": plan.seed}
    if plan.fold.shared.columns:
        notes["fold"] = plan.fold.write(list(plan.sizes))
    version = VERSION if "fold" in notes else FIRST_VERSION
    return seal(Kind.PLAN, [*terms, list(plan.norms), received], version, notes or None)


def read_plan(data: object, shapes: Mapping[str, Shape]) -> tuple[Plan, int | None]:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    body, _, _, notes = open_envelope(expect(data, bytes, "the plan"), Kind.PLAN, 7)
    spec, turn, cohort, unit, is_wide, norms, received = body
    with reading("the uplink"):
        summable(uplink := from_spec(expect(spec, str, "its spec")))
    if len(expect(norms, list, "the norms")) != len(sizes) or not read_norm(unit):
        raise PayloadError("the plan does not fit the model")
    with reading("the fold"):
        fold = SummedFold.read(notes["fold"], shapes) if "fold" in notes else SummedFold()
    plan = Plan(
        uplink,
        expect_int(turn, 0, 2**52, "the round"),
        expect_int(cohort, 1, MOST_COHORT, "the cohort"),
        unit,
        expect(is_wide, bool, "whether it is wide"),
        [norm if norm in (FINE, KEPT) else read_norm(norm) for norm in norms],
        sizes,
        expect(notes["seed"], int, "the seed") if "seed" in notes else None,
        fold,
    )
    return plan, None if received is None else expect(received, int, "the last round")


def write_masked(vectors: Sequence[Array], plan: Plan) -> bytes:
    """Keep the low bits of Flower's masked vectors: its weight, and then our two.

    A sum's low bits depend on no others, and the plan's sums need no more.
    """
    from fedcomp_kernels.coders import bitstreams

    pairs = zip(vectors, (MODULUS_BITS, *plan.widths), strict=True)
    return seal(Kind.MASKED, [bitstreams.pack(x % 2**w, w).tobytes() for x, w in pairs])


def read_masked(data: object, plan: Plan) -> list[Array]:
    from fedcomp_kernels.coders import bitstreams

    fields = unseal(expect(data, bytes, "the masked vectors"), Kind.MASKED, 3)
    shapes = zip((MODULUS_BITS, *plan.widths), (1, *plan.counts), strict=True)
    with reading("the masked vectors"):
        return [
            bitstreams.unpack(np.frombuffer(expect(field, bytes, "each"), np.uint8), *shape)
            for field, shape in zip(fields, shapes, strict=True)
        ]
