"""Level sets: ascending tables, in which a code is a position.

A receiver builds the same table from the spec, so tables use exact or correctly rounded
arithmetic, never the platform's ``exp`` or ``pow``.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from statistics import NormalDist
from typing import Any

import numpy as np

from fedcomp._arrays.tensors import Array

_DECIMAL = Context(prec=30)
_EXPONENT_BITS = {2: 1, 3: 2, 4: 2, 5: 3, 6: 3, 7: 4, 8: 4}
# NormalFloat-4, as bitsandbytes defines it.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclass(frozen=True, eq=False)
class Levels:
    """The levels are ``numerators / denominator``, so that ties between whole steps are exact.

    ``ties`` says where nearest rounding sends them: "low", "even" or "inward".
    """

    numerators: Array
    denominator: float = 1
    ties: str = "low"

    @classmethod
    def of(cls, values: Iterable[object], denominator: float = 1, ties: str = "low") -> "Levels":
        return cls(np.array(list(values), np.float64), denominator, ties)

    def __len__(self) -> int:
        return len(self.numerators)

    @functools.cached_property
    def values(self) -> Array:
        return (self.numerators / self.denominator).astype(np.float32)

    @functools.cached_property
    def spacing(self) -> float | None:
        """The distance between numerators, if it is always the same."""
        steps = np.unique(np.diff(self.numerators))
        return float(steps[0]) if len(steps) == 1 and steps[0] else None

    @property
    def zero(self) -> int | None:
        """The code of zero, if the table is a magnitude with or without a sign."""
        if self.numerators[0] >= 0:
            return 0
        mirrored = len(self) % 2 and np.array_equal(self.numerators, -self.numerators[::-1])
        return len(self) // 2 if mirrored else None


@dataclass(frozen=True)
class Request:
    """What a level set is built from. ``option`` is its own argument, if it has one."""

    bits: int
    signed: bool
    option: int | None = None


@dataclass(frozen=True)
class Family:
    build: Callable[[Request], Levels]
    option: str | None = None  # The argument of quantize that it reads.
    most_bits: int = 8
    has_one_bit_form: bool = False  # Otherwise one bit means the one-bit table.


def _mirrored(magnitudes: Iterable[object], request: Request, denominator: float = 1) -> Levels:
    """Give magnitudes that start at zero a sign, on top of their bits."""
    half = Levels.of(magnitudes).numerators
    both = np.concatenate([-half[:0:-1], half])
    return Levels(both if request.signed else half, denominator, "inward")


def _both_signs(magnitudes: list[Any], request: Request) -> list[Any]:
    return [*(-m for m in reversed(magnitudes) if request.signed), *magnitudes]


def _linear(request: Request) -> Levels:
    top = 2 ** (request.bits - request.signed) - 1
    return Levels.of(range(-top * request.signed, top + 1), top, "even")


def _grid(request: Request, variant: str) -> tuple[range, int]:
    """Return evenly spaced numerators and their denominator."""
    count = 2**request.bits
    if not request.signed:
        if variant == "-shifted":
            raise ValueError("the shifted grids are signed; for unsigned values use -zero")
        return (range(count), count - 1) if variant else (range(1, count + 1), count)
    if not variant:
        return range(1 - count, count, 2), count - 1
    top = count // 2 - (variant == "-zero")
    return range(1 - count // 2, top + 1), top


def _power(power: int, variant: str, request: Request) -> Levels:
    points, top = _grid(request, variant)
    return Levels.of((t * abs(t) ** (power - 1) for t in points), top**power)


def _log(variant: str, request: Request) -> Levels:
    if variant:
        points, top = _grid(request, variant)
        grid = list(points)
    else:
        top = 2 ** (request.bits - request.signed)
        grid = [t for t in range(-top * request.signed, top + 1) if t]
    rise = [float(_DECIMAL.exp(_DECIMAL.divide(t, top))) - 1 for t in range(top + 1)]
    return Levels.of(math.copysign(rise[abs(t)] / rise[top], t) for t in grid)


def _dynamic(keep_zero: bool, request: Request) -> Levels:
    most = request.bits - 1
    decades = most if request.option is None else request.option
    if not 1 <= decades <= most:
        raise ValueError(f"decades must be from 1 to {most} at {request.bits} bits, not {decades}")
    sides = 1 if request.signed else 2
    fineness = 2 ** (most - decades)
    magnitudes: list[Fraction] = []
    # The cells that the decades leave unused go to one more decade below them.
    for decade in range(-1, decades):
        cells = sides * (fineness * 2**decade if decade >= 0 else fineness - 1)
        middles = (Fraction(1, 10) + Fraction(9 * (2 * c + 1), 20 * cells) for c in range(cells))
        magnitudes += [middle / 10 ** (decades - 1 - decade) for middle in middles]
    zero = 0 if keep_zero or request.signed else magnitudes[0]
    return Levels(np.sort(Levels.of([*_both_signs(magnitudes, request), zero, 1]).numerators))


def _float(request: Request) -> Levels:
    most = request.bits - request.signed
    exponent_bits = _EXPONENT_BITS[request.bits] if request.option is None else request.option
    if not 1 <= exponent_bits <= min(most, 6):
        raise ValueError(f"exponent_bits must be from 1 to {min(most, 6)}, not {exponent_bits}")
    steps = 2 ** (most - exponent_bits)
    magnitudes = [
        float(2**exponent * (steps + m) if exponent else 2 * m)
        for exponent in range(2**exponent_bits)
        for m in range(steps)
    ]
    return Levels.of(_both_signs(magnitudes, request), magnitudes[-1])


def _apot_sums(request: Request, signs: tuple[int, ...]) -> list[Fraction]:
    k = request.option or (1 if request.bits % 2 else 2)
    if request.bits % k or k > 4:
        raise ValueError(f"k must be at most 4 and divide the {request.bits} bits, unlike {k}")
    terms = request.bits // k
    choices = (
        [Fraction(0), *(Fraction(s, 2 ** (i + j * terms)) for j in range(2**k - 1) for s in signs)]
        for i in range(terms)
    )
    sums = {Fraction(0)}
    for choice in choices:
        sums = {total + term for total, term in itertools.product(sums, choice)}
    return sorted(sums)


def _apot(request: Request) -> Levels:
    sums = _apot_sums(request, (1,))
    return _mirrored(sums, request, float(sums[-1]))


def _apot_termwise(request: Request) -> Levels:
    sums = _apot_sums(request, (1, -1) if request.signed else (1,))
    return Levels.of(sums, float(sums[-1]))


def _signed_only(name: str, request: Request) -> None:
    if not request.signed:
        raise ValueError(f"the {name} levels are always signed")


def _symmetric(request: Request) -> Levels:
    _signed_only("symmetric", request)
    return _power(1, "", request)


def _nf4(request: Request) -> Levels:
    _signed_only("nf4", request)
    if request.bits != 4:
        raise ValueError(f"the nf4 levels have 4 bits, not {request.bits}")
    return Levels.of(_NF4)


def _normal(request: Request) -> Levels:
    """Lloyd-Max levels for a standard normal: each is the mean of the values nearest to it."""
    _signed_only("normal", request)
    count, unit = 2 ** (request.bits - 1), NormalDist()
    levels = np.array([3**0.5 * unit.inv_cdf(0.5 + (j + 0.5) / count / 2) for j in range(count)])
    for _ in range(12):  # Newton's method, since Lloyd's would need thousands of steps.
        edges = np.array([0, *(levels[:-1] + levels[1:]) / 2, 40])
        density = np.array([unit.pdf(edge) for edge in edges])
        mass = -np.diff([math.erfc(edge / 2**0.5) / 2 for edge in edges])
        means = -np.diff(density) / mass
        below = density[:-1] * (means - edges[:-1]) / mass / 2 * (edges[:-1] > 0)
        above = density[1:] * (edges[1:] - means) / mass / 2
        slope = np.diag(below + above - 1) + np.diag(below[1:], -1) + np.diag(above[:-1], 1)
        levels -= np.linalg.solve(slope, means - levels)
    # Five places are far coarser than any difference between platforms.
    return Levels.of(_both_signs([round(float(level), 5) for level in levels], request))


def _sign(request: Request) -> Levels:
    return Levels.of([-1, 0, 1] if request.signed else [1])


def _one_bit(request: Request) -> Levels:
    return Levels.of([-request.signed, 1])


def geometric(request: Request, with_zero: bool, least: float, greatest: float) -> Levels:
    """The exp levels, fitted to a tensor's least and greatest non-zero magnitudes."""
    count = 2 ** (request.bits - 1) if request.signed else 2**request.bits - 1
    span = _DECIMAL.ln(_DECIMAL.divide(Decimal(greatest), Decimal(least)))
    ratio = float(_DECIMAL.exp(_DECIMAL.divide(span, max(count - 1, 1))))
    magnitudes = [*itertools.accumulate([least, *[ratio] * (count - 2)], float.__mul__), greatest]
    zero = [0] if with_zero or not request.signed else []
    return Levels(np.sort(Levels.of([*_both_signs(magnitudes, request), *zero]).numerators))


_VARIANTS = "", "-zero", "-shifted"
FAMILIES: dict[str, Family] = {
    "linear": Family(_linear),
    "uniform": Family(
        lambda r: _mirrored(range(2**r.bits), r, 2**r.bits - 1), most_bits=16, has_one_bit_form=True
    ),
    "ternary": Family(lambda r: _mirrored([0, 1], r), has_one_bit_form=True),
    "powers-of-two": Family(
        lambda r: _mirrored([0, *(2**j for j in range(r.bits + 1))], r, 2**r.bits),
        most_bits=16,
        has_one_bit_form=True,
    ),
    **{
        f"power-{power}{variant}": Family(functools.partial(_power, power, variant))
        for power in (1, 2, 3)
        for variant in _VARIANTS
    },
    "dynamic": Family(functools.partial(_dynamic, True), "decades"),
    "dynamic-nozero": Family(functools.partial(_dynamic, False), "decades"),
    "float": Family(_float, "exponent_bits"),
    **{f"log{variant}": Family(functools.partial(_log, variant)) for variant in _VARIANTS},
    # These two stand for tables of the same length, which are fitted to each tensor.
    "exp": Family(lambda r: geometric(r, False, 0.5, 1.0)),
    "exp-zero": Family(lambda r: geometric(r, True, 0.5, 1.0)),
    "one-bit": Family(_one_bit),
    "sign": Family(_sign, has_one_bit_form=True),
    "symmetric": Family(_symmetric, has_one_bit_form=True),
    "apot": Family(_apot, "k", has_one_bit_form=True),
    "apot-termwise": Family(_apot_termwise, "k", has_one_bit_form=True),
    "nf4": Family(_nf4, has_one_bit_form=True),
    "normal": Family(_normal, has_one_bit_form=True),
}
ALIASES = {"nonlinear": "dynamic", "nonlinear-nozero": "dynamic-nozero", "float-point": "float"}


@functools.lru_cache(maxsize=256)
def table(name: str, request: Request) -> Levels:
    family = FAMILIES[name]
    return (family.build if request.bits > 1 or family.has_one_bit_form else _one_bit)(request)
