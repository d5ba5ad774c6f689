"""Quantisation: a scale, a level set, a rounding rule and a coder."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedcomp._arrays import backend, batches, tensors
from fedcomp._arrays.tensors import Array, Shape, Tensor, TensorSpec
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire.fields import Binary, PayloadError, expect_list, read_array, write_array
from fedcomp_kernels.reference import packed_size

from .base import Parts, Quantizer, small_ones_fetched
from .context import EncodeContext
from .parts import coders, levels, rounding, scales
from .parts.levels import Levels, Request

_OPTIONS = "decades", "exponent_bits", "k"


@register("quantize")
@dataclass(frozen=True, eq=False, repr=False)
class Quantize(Quantizer):
    """Divides each value by a scale, rounds it to a level, and packs the level's code.

    ``docs/format.md`` defines every choice.

    Parameters
    ----------
    bits
        The size of the level set.
    scale
        A name, or a number to divide by.
    levels
        A name, or an ascending list.
    group
        The length of the runs that share a scale.
    signed
        If false, the levels cover 0 to 1 and negative input is an error.
    history
        Keep a running maximum of the scale in the caller's state.
    rescale
        Send a gain that makes the result's projection on the input equal the input.
    decades, exponent_bits, k
        Options of the dynamic, float and APoT levels.
    """

    bits: int = 4
    scale: str | float = "group"
    levels: str | Sequence[float] = "linear"
    rounding: str = "stochastic"
    group: int = 128
    signed: bool = True
    coder: str = "fixed"
    history: bool = False
    rescale: bool = False
    decades: int | None = None
    exponent_bits: int | None = None
    k: int | None = None

    takes_any_tensor = True

    def __post_init__(self) -> None:
        self._settle(
            scale=arguments.choice("scale", self.scale, scales.SCALES)
            if isinstance(self.scale, str)
            else arguments.number("scale", self.scale, 2.0**-90, 2.0**90),
            levels=_named_or_custom(self.levels),
            rounding=arguments.choice("rounding", self.rounding, rounding.RULES, rounding.ALIASES),
            group=arguments.integer("group", self.group, 1, 2**31 - 1),
            coder=arguments.choice("coder", self.coder, coders.CODERS, coders.ALIASES),
        )
        for name in "signed", "history", "rescale":
            arguments.flag(name, getattr(self, name))
        family = levels.FAMILIES[self.levels] if isinstance(self.levels, str) else None
        self._settle(
            bits=arguments.integer("bits", self.bits, 1, family.most_bits if family else 8)
        )
        for name in _OPTIONS:
            if getattr(self, name) is not None:
                if not family or family.option != name:
                    raise ValueError(f"{name} is not an option of the levels {self.levels}")
                self._settle(**{name: arguments.integer(name, getattr(self, name), 1, 8)})
        if not family:
            self._settle(signed=bool(self._table.numerators[0] < 0))
        coders.check(self.coder, self._table)
        if self.history and self.scale not in scales.RUNNING:
            raise ValueError(f"history needs one of the scales {', '.join(scales.RUNNING)}")
        least = rounding.LEAST_CODE.get(self.rounding, 0)
        if least and self.signed and self.levels in ("linear", "uniform", "ternary"):
            raise ValueError(f"{self.rounding} is not defined for signed {self.levels} levels")
        if least >= len(self._table):
            raise ValueError(f"{self.rounding} needs more than {least} levels")

    @property
    def unbiased(self) -> bool:
        if self.rounding != "stochastic" or self.rescale or self.levels == "sign":
            return False
        lowest, highest = self._table.values[[0, -1]]
        bounded = isinstance(self.scale, str) and self.scale not in scales.UNBOUNDED
        return self._is_fitted or bool(bounded and lowest <= -self.signed and highest >= 1)

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self.compress_tensors({"": x}, {"": tensors.peak(x)}, EncodeContext(seed))[""]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        if self._is_fused:
            flat: Array = backend.cpu().unpack_dequantize(*self._read_fused(parts, shape))
            return flat.reshape(shape)
        numbers, table, codes = self._read(parts, shape)
        scale = self._scale(shape)
        with np.errstate(over="ignore", invalid="ignore"):
            values: Array = table.values[codes].reshape(shape or (1,))
            values *= scale.divisor(numbers[: scale.count])
            values *= numbers[-1] if self.rescale else 1
            values += 0  # Turns -0.0 into 0.0.
        return values.reshape(shape)

    def add_decoded(self, target: Tensor, parts: Parts, tensor_spec: TensorSpec, sign: int) -> None:
        if tensors.on_host(target) or not self._is_fused:
            super().add_decoded(target, parts, tensor_spec, sign)
            return
        packed, maxima, *options = self._read_fused(parts, tensor_spec.shape)
        inputs = (tensors.beside(part.copy(), target) for part in (packed, maxima))
        target.add_(tensors.kernels_for(target)[0].unpack_dequantize(*inputs, *options), alpha=sign)

    def unscaled_levels(self, parts: Parts, shape: Shape) -> Array:
        _, table, codes = self._read(parts, shape)
        values: Array = table.values[codes].reshape(shape)
        return values

    @property
    def accepts_negative(self) -> bool:
        return self.signed

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        if not self.signed:
            for name, x in model.items():
                if (least := float(tensors.widen(x).min() if tensors.size_of(x) else 0)) < 0:
                    raise ValueError(f"{self} has unsigned levels, but {name!r} holds {least:g}")
        if self._is_fused:
            return self._compress_fused(model, peaks, context)
        return {
            name: self._compress_one(name, x, context)
            for name, x in small_ones_fetched(model).items()
        }

    def _compress_fused(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        done: dict[str, Parts] = {}
        for kernels, names, operands in batches.by_back_end(model):
            seeds = [
                context.seed_for(name) if self.rounding == "stochastic" else None for name in names
            ]
            given = [peaks[name] if self.scale == "tensor" else 0 for name in names]
            bits, group, table = self._kernel_options
            results = kernels.quantize_all(operands, bits, group, seeds, table, given)
            for name, (packed, maxima) in zip(names, results, strict=True):
                done[name] = [
                    write_array(maxima[:1] if self.scale == "tensor" else maxima),
                    packed.view(Binary),
                ]
        return done

    def _read_fused(
        self, parts: Parts, shape: Shape
    ) -> tuple[Array, Array, int, int, int, Array | None]:
        """Return the arguments of the kernel that undoes :meth:`_compress_fused`."""
        (bits, group, table), size = self._kernel_options, math.prod(shape)
        maxima, packed = expect_list(parts, 2, "the parts")
        packed = read_array(packed, np.uint8, packed_size(size, bits), "the codes")
        maxima = read_array(maxima, np.float32, self._scale(shape).count, "the scales")
        return packed, np.broadcast_to(maxima, -(-size // group)), bits, group, size, table

    def _compress_one(self, name: str, x: Tensor, context: EncodeContext) -> Parts:
        if self._is_threshold:
            kernels, flat = tensors.kernels_for(tensors.materialize(x))
            return [b"", write_array(tensors.to_host(kernels.pack_bits(flat)))]
        x = np.atleast_1d(tensors.to_host(x)).astype(np.float32, copy=False)
        scale = self._scale(x.shape)
        numbers = scale.statistics(x)
        if self.history and context.state is not None:
            slot = context.slot(name, f"scale {self.scale} {x.shape}")
            numbers = context.state[slot] = np.maximum(numbers, context.state.get(slot, numbers))
        table = self._table
        divisor = np.broadcast_to(scale.divisor(numbers), x.shape).reshape(-1)
        x = x.reshape(-1)
        if self._is_fitted:
            ends = _ends(scales.divide(x.astype(np.float64), divisor))
            numbers, table = np.append(numbers, ends), self._fitted(ends)
        dividends = np.sign(x) * divisor if self.levels == "sign" else x
        codes = rounding.round_to_codes(
            dividends, divisor, table, self.rounding, context.seed_for(name)
        )
        if self.rescale:
            exact, sent = x.astype(np.float64), table.values[codes] * divisor
            overlap = (exact * sent).sum()
            numbers = np.append(
                numbers, np.float32((exact**2).sum() / overlap if overlap > 0 else 1)
            )
        return [write_array(numbers), *coders.write(self.coder, codes, table)]

    def _read(self, parts: Parts, shape: Shape) -> tuple[Array, Levels, Array]:
        """Return the float32 numbers (scales, then ends, then gain), the table and the codes."""
        if not parts:
            raise PayloadError("the parts are missing")
        count = self._scale(shape).count
        numbers = read_array(
            parts[0], np.float32, count + 2 * self._is_fitted + self.rescale, "the scales"
        )
        table = self._fitted(numbers[count : count + 2]) if self._is_fitted else self._table
        return numbers, table, coders.read(self.coder, parts[1:], table, math.prod(shape))

    def _scale(self, shape: Shape) -> scales.Scale:
        if isinstance(self.scale, str):
            return scales.SCALES[self.scale](shape or (1,), self.group)
        return scales.constant(self.scale)

    @property
    def _request(self) -> Request:
        return Request(self.bits, self.signed, self.decades or self.exponent_bits or self.k)

    @functools.cached_property
    def _table(self) -> Levels:
        if isinstance(self.levels, str):
            return levels.table(self.levels, self._request)
        return Levels.of(self.levels)

    @property
    def _is_fitted(self) -> bool:
        return self.levels in ("exp", "exp-zero") and self.bits > 1

    def _fitted(self, ends: Array) -> Levels:
        if not 0 < ends[0] <= ends[1] < math.inf:
            raise PayloadError(f"the levels cannot run from {ends[0]} to {ends[1]}")
        return levels.geometric(self._request, self.levels == "exp-zero", *map(float, ends))

    @property
    def _is_fused(self) -> bool:
        """Whether one kernel does it all. The parts are laid out alike either way."""
        table = self._table
        if self.coder != "fixed" or self.rescale or self.history or self._is_fitted:
            return False
        if self.scale != "tensor" and not self._has_kernel_groups:
            return False
        exact_ties = self._is_linear or table.ties == "low"
        rounds = self.rounding == "stochastic" or (self.rounding == "nearest" and exact_ties)
        return rounds and 2 <= len(table) <= 256 and self.levels != "sign"

    @property
    def _has_kernel_groups(self) -> bool:
        return self.scale == "group" and 8 <= self.group <= 4096 and self.group.bit_count() == 1

    @property
    def _is_linear(self) -> bool:
        """Whether the kernel computes the levels, rather than looking them up."""
        return self.levels == "linear" and self.signed and self._has_kernel_groups

    @property
    def _kernel_options(self) -> tuple[int, int, Array | None]:
        group = self.group if self._has_kernel_groups else 2048
        return (
            (len(self._table) - 1).bit_length(),
            group,
            None if self._is_linear else self._table.values,
        )

    @property
    def _is_threshold(self) -> bool:
        plain = (self.scale, self.rounding, self.coder, self.rescale) == (
            "id",
            "nearest",
            "fixed",
            False,
        )
        return plain and self._table.values.tolist() == [0, 1]


def _named_or_custom(value: object) -> str | tuple[float, ...]:
    if not isinstance(value, list | tuple | np.ndarray):
        return arguments.choice("levels", value, levels.FAMILIES, levels.ALIASES)
    table = tuple(arguments.number("a level", level, -(2.0**30), 2.0**30) for level in value)
    if len(set(table)) < 2 or list(table) != sorted(table):
        raise ValueError(f"custom levels must be two or more ascending numbers, not {list(table)}")
    return table


def _ends(scaled: Array) -> Array:
    """Return the least and greatest non-zero magnitudes, as positive float32."""
    magnitudes = np.abs(scaled[scaled != 0])
    ends = [magnitudes.min(), magnitudes.max()] if len(magnitudes) else [1, 1]
    return np.clip(ends, 2.0**-126, 2.0**126).astype(np.float32)
