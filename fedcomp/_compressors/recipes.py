"""Published methods, each a recipe over shared parts. A "Source:" line feeds the docs' table."""

from collections.abc import Sequence

from fedcomp._spec import arguments
from fedcomp._spec.registry import register

from .base import RAW, Compressor
from .quantize import Quantize
from .rotate import Rotate


@register("none")
def none() -> Compressor:
    """No compression."""
    return RAW


@register("qsgd")
def qsgd(bits: int = 8) -> Compressor:
    """Levels j / s of the L2 norm, s = 2^bits - 1, each a sign and the Elias code of j + 1.

    Source: Alistarh et al. 2017
    """
    return Quantize(bits, "l2", "uniform", coder="elias")


@register("qsgdwec")
def qsgdwec(bits: int = 8) -> Compressor:
    """QSGD on the largest magnitude, with signs and magnitudes packed apart.

    Source: Vineeth 2021
    """
    return Quantize(bits, "tensor", "uniform", coder="split")


@register("qsgdwec_mod")
def qsgdwec_mod(bits: int = 8) -> Compressor:
    """qsgdwec with each sign and magnitude merged into one code.

    Source: Vineeth 2021
    """
    return Quantize(bits, "tensor", "uniform")


@register("qsgdbp")
def qsgdbp(bits: int = 8) -> Compressor:
    """qsgdwec in four-mode words.

    Source: Vineeth 2021
    """
    return Quantize(bits, "tensor", "uniform", coder="four-mode")


@register("terngrad")
def terngrad() -> Compressor:
    """sign(x) * max|x| with probability |x| / max|x|, and otherwise 0.

    Source: Wen et al. 2017
    """
    return Quantize(scale="tensor", levels="ternary", coder="split")


@register("terngrad_mod")
def terngrad_mod() -> Compressor:
    """terngrad with each sign and magnitude merged into one code.

    Source: Vineeth 2021
    """
    return Quantize(scale="tensor", levels="ternary")


@register("nuqsgd_mod")
def nuqsgd_mod(bits: int = 8) -> Compressor:
    """Levels 0 and 2^-j of the L2 norm, j from 0 to bits.

    Source: Ramezani-Kebrya et al. 2021
    """
    return Quantize(bits, "l2", "powers-of-two")


@register("spike_packing")
def spike_packing() -> Compressor:
    """One bit a value: 1 above 0.5.

    Source: SpikingJelly
    """
    return Quantize(1, "id", "one-bit", "nearest", signed=False)


@register("vectorwise")
def vectorwise(
    bits: int = 4,
    scale: str | float = "group",
    levels: str | Sequence[float] = "linear",
    rounding: str = "stochastic",
    group: int = 128,
    signed: bool = True,
) -> Compressor:
    """Any scale, table and rounding, at fixed width.

    Source: Li et al. 2023
    """
    return Quantize(bits, scale, levels, rounding, group, signed)


@register("first_moment_4bit")
def first_moment_4bit(group: int = 128) -> Compressor:
    """The signed dynamic table in groups, for an optimiser's first moment.

    Source: Li et al. 2023
    """
    return Quantize(4, "group", "dynamic", "nearest", group)


@register("second_moment_4bit")
def second_moment_4bit() -> Compressor:
    """Levels j / 16, never zero, of the smaller of the row's and the column's maximum.

    Source: Li et al. 2023
    """
    return Quantize(4, "rank1", "power-1", "nearest", signed=False)


@register("sm3")
def sm3(
    bits: int = 4, rounding: str = "stochastic", signed: bool = True, history: bool = False
) -> Compressor:
    """Linear levels of the least maximum over the axes. At 0 bits, only sign(x) of that.

    Source: Li et al. 2023
    """
    if arguments.integer("bits", bits, 0, 8) == 0:
        return Quantize(scale="sm3", levels="sign", signed=signed, history=history)
    return Quantize(bits, "sm3", "linear", rounding, signed=signed, history=history)


@register("adafactor")
def adafactor(signed: bool = True) -> Compressor:
    """sign(x) times row sum times column sum over the total, all of magnitudes.

    Source: Li et al. 2023
    """
    return Quantize(scale="adafactor", levels="sign", signed=signed)


@register("symmetric")
def symmetric(bits: int = 4, step: float | None = None, rounding: str = "stochastic") -> Compressor:
    """Levels (j - (2^bits - 1) / 2) * step. Without a step they span the largest magnitude.

    Source: Li et al. 2023
    """
    if step is None:
        return Quantize(bits, "tensor", "symmetric", rounding)
    half_span = (2 ** arguments.integer("bits", bits, 1, 8) - 1) / 2
    return Quantize(
        bits, arguments.number("step", step, 1e-25, 1e24) * half_span, "symmetric", rounding
    )


@register("apot")
def apot(
    bits: int = 4,
    k: int | None = None,
    alpha: float | None = None,
    signed: bool = True,
    termwise: bool = False,
    history: bool = False,
) -> Compressor:
    """Sums of bits / k powers of two, up to alpha or else the largest magnitude, and a sign.

    Source: Li et al. 2020
    """
    levels = "apot-termwise" if arguments.flag("termwise", termwise) else "apot"
    scale = "tensor" if alpha is None else alpha
    return Quantize(bits, scale, levels, "nearest", signed=signed, history=history, k=k)


@register("nf4")
def nf4(group: int = 64) -> Compressor:
    """Sixteen quantiles of a normal distribution, scaled by each group's largest magnitude.

    Source: Dettmers et al. 2023
    """
    return Quantize(4, "group", "nf4", "nearest", group)


@register("eden")
def eden(bits: int = 1) -> Compressor:
    """Rotates, rounds to the best levels for a normal, and rescales by |x|^2 / <x, result>.

    Source: Vargaftik et al. 2022
    """
    return Rotate(Quantize(bits, "rms", "normal", "nearest", rescale=True))
