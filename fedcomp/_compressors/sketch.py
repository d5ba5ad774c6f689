"""Dense, unbiased coders, which fold a tensor into sums that are close to normal and round those.

Sparse rounding spends most of its bits on positions. These spend none, so at low rates they add a
fraction of its noise. But that noise is everywhere, except in lines that are all zeros.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import backend, batches, lines, tensors
from fedcomp._arrays.backend import Backend
from fedcomp._arrays.profile import profiles
from fedcomp._arrays.tensors import FLOAT32, Array, Shape, Tensor, TensorSpec
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire import independent, integers
from fedcomp._wire.fields import expect_int, expect_list
from fedcomp._wire.steps import finest_step, nearest_code, step_code, step_value
from fedcomp_kernels.folding import ROWS
from fedcomp_kernels.operands import LineCodes, ReplyProfile, Scaled, Sketched

from .base import Compressor, Parts
from .context import EncodeContext
from .parts import normal_rounding, whitening
from .parts.signs import read_signs, write_signs

MOST_FOLDS = 1024
# Rescaling is unbiased only over many sums. With fewer columns, the step stays at this or below.
_ENOUGH_COLUMNS, _SAFE_STEP = 6, 2
# Rounding would magnify or shrink a value with this share of its column's energy, so it is listed.
_OUTLIER = 1 / 2
# Whitening may raise the noise of the weakest lines by no more than this.
_LARGEST_GAIN = 2
# The bytes of a tensor's parts, beyond its sums.
_FRAMING = 20
_SMALLEST_STEP = 2.0**-120
# From this step on, in standard deviations, Rice codes are within 3% of the range coder's bytes.
_RICE_STEP = 1.3
_NO_OUTLIERS = np.zeros(0, np.int32), np.zeros(0, np.int64), 1.0


class Source(NamedTuple):
    """A tensor, its profile, and the noise that it may get, over its energy.

    What whitening gains is taken as fewer bytes, or if it ``keeps_rate``, as less noise.
    """

    values: Tensor
    profile: ReplyProfile
    noise: float
    seed: int
    keeps_rate: bool = False


class _Whitened(NamedTuple):
    """A flat tensor to fold. It had ``energy``, of which taking its outliers has ``left`` some."""

    values: Tensor
    seed: int
    columns: int
    noise: float
    energy: float
    left: float

    @property
    def is_normal(self) -> bool:
        """Whether its sums will be. What a few outliers leave is far from that."""
        return 2 * self.left > self.energy

    @property
    def limit(self) -> float:
        """The magnitude beyond which a value is an outlier."""
        return max(math.sqrt(_OUTLIER * self.energy / self.columns), _SMALLEST_STEP)

    def spread(self, energy: float) -> float:
        """Return the root mean square of the sums, if they have this energy."""
        return math.sqrt(energy / (ROWS * self.columns))


class _Folding(Compressor):
    """Whitens, lists the outliers, and folds the rest. A subclass rounds the sums."""

    takes_any_tensor = True

    @property
    def unbiased(self) -> bool:
        return True

    def can_compress(self, size: int, peak: float) -> bool:
        return size >= ROWS

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self.compress_tensors({"": x}, {}, EncodeContext(seed))[""]

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        found = profiles(model)
        noises = self._noises({n: (p.size, p.energy) for n, p in found.items()}, context)

        def source(name: str) -> Source:
            return Source(model[name], found[name], noises[name], context.seed_for(name), True)

        return batches.in_waves(lambda k, names: self.code(k, list(map(source, names))), model)

    def code(self, kernels: Backend, sources: Sequence[Source]) -> list[Parts]:
        """Return the parts of each tensor in a wave. Each pass takes all of them at once."""
        shapes = [tuple(source.values.shape) for source in sources]
        pairs = zip(shapes, sources, strict=True)
        scales = [whitening.choose(shape, x.profile.energies, x.noise) for shape, x in pairs]
        factors = list(map(lines.factors, (x.factors for x in scales), shapes))
        operands = [tensors.kernels_for(source.values)[1] for source in sources]
        scaled = kernels.scale_lines(operands, [x for x, _ in factors], [x for _, x in factors])
        wave = list(map(self._planned, sources, scales, scaled))
        outliers = _take_outliers(kernels, wave, [x.peak for x in scaled])
        return [
            [x.seed, x.columns, nearest_code(gain), whitening.write(scale), listed, field]
            for x, scale, listed, (gain, field) in zip(
                wave, scales, outliers, self._round(kernels, wave), strict=True
            )
        ]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        return backend.cpu().expand(self.read(parts, shape)).reshape(shape)

    def read(self, parts: Parts, shape: Shape) -> Sketched:
        """Check and entropy-decode the parts."""
        seed, columns, gain, scales, outliers, data = expect_list(parts, 6, "the parts")
        size = math.prod(shape)
        columns = expect_int(columns, -(-size // ROWS // MOST_FOLDS), size // ROWS + 1, "columns")
        return Sketched(
            size,
            *lines.matrix_shape(shape),
            self._read(data, ROWS * columns),
            expect_int(seed, 0, 2**32 - 1, "the seed"),
            step_value(gain),
            _read_outliers(outliers, size),
            whitening.read(scales, shape),
        )

    def decode_parts(self, parts: Parts, tensor_spec: TensorSpec) -> Array:
        if tensor_spec.dtype == FLOAT32:  # It needs no further check.
            return self.decompress_array(parts, tensor_spec.shape)
        return super().decode_parts(parts, tensor_spec)

    def _planned(self, source: Source, scales: LineCodes, scaled: Scaled) -> _Whitened:
        values, _, energy = scaled
        gain = max(scales.gain * energy / source.profile.energy, scales.moving / _LARGEST_GAIN)
        noise = source.noise if source.keeps_rate else source.noise / gain
        columns = self._columns(source.profile.size, noise)
        return _Whitened(values, source.seed >> 32, columns, noise, energy, energy)

    @abstractmethod
    def _noises(
        self, model: Mapping[str, tuple[int, float]], context: EncodeContext
    ) -> dict[str, float]:
        """Share the rate among tensors, given the size and the energy of each."""

    @abstractmethod
    def _columns(self, size: int, noise: float) -> int: ...

    @abstractmethod
    def _round(self, kernels: Backend, wave: Sequence[_Whitened]) -> list[tuple[float, Any]]:
        """Fold and round each tensor, and return its gain and its field."""

    @abstractmethod
    def _read(self, data: object, count: int) -> Array: ...


@register("sketch")
@dataclass(frozen=True, eq=False, repr=False)
class Sketch(_Folding):
    """Rotates each tensor, rounds it to nearest, entropy codes it, and rescales it to be unbiased.

    Below 0.3 bits, values are added together first. The presets upload weights in this way.

    Source: Vargaftik et al. 2022, for the rescaling

    Parameters
    ----------
    bits
        The average bits per value to aim for, over the tensors that are rounded.
    """

    bits: float = 1

    def __post_init__(self) -> None:
        self._settle(bits=arguments.number("bits", self.bits, 1e-3, 16))

    def _noises(
        self, model: Mapping[str, tuple[int, float]], context: EncodeContext
    ) -> dict[str, float]:
        total = sum(size for size, _ in model.values())
        allowed = self.bits * total - 8 * (context.overhead + _FRAMING * len(model))
        budget = max(allowed, self.bits * total / 4) * context.squeeze
        shares, low, high = _noise_shares(model), -60.0, 12.0
        for _ in range(16):
            middle = (low + high) / 2
            cost = sum(model[n][0] * normal_rounding.bits_for(2**middle * shares[n]) for n in model)
            low, high = (middle, high) if cost > budget else (low, middle)
        return {name: 2**high * share for name, share in shares.items()}

    def _columns(self, size: int, noise: float) -> int:
        folds = min(normal_rounding.folds_for(noise), MOST_FOLDS)
        return min(max(-(-size // ROWS // folds), _ENOUGH_COLUMNS), -(-size // ROWS))

    def _round(self, kernels: Backend, wave: Sequence[_Whitened]) -> list[tuple[float, Any]]:
        normal = [x for x in wave if x.is_normal]
        steps = list(map(_step, normal))
        arguments = *_folding(normal), [1 / step for step in steps], integers.SEGMENT
        rounded, gains, are_coarse = kernels.fold_and_round(*arguments), [], []
        for x, step, (_, overlap) in zip(normal, steps, rounded, strict=True):
            gains.append(x.left / overlap if overlap and step > x.spread(x.energy) / 4 else step)
            are_coarse.append(step >= _RICE_STEP * x.spread(x.left))
        fields = independent.write(kernels, [segments for segments, _ in rounded], are_coarse)
        nearest = zip(gains, fields, strict=True)
        random = iter(_round_at_random(kernels, [x for x in wave if not x.is_normal]))
        return [next(nearest if x.is_normal else random) for x in wave]

    def _read(self, data: object, count: int) -> Array:
        narrow = integers.read_narrow(data, count)
        return integers.add_into(np.zeros(count, FLOAT32), data) if narrow is None else narrow


@register("fold")
@dataclass(frozen=True, eq=False, repr=False)
class Fold(_Folding):
    """Adds values together with random signs, and sends one sign for each sum.

    It is noisier than ``sketch`` at the same rate, but needs no entropy coder.

    Parameters
    ----------
    times
        How many values a sum holds, so that each takes 1 / times bits.
    """

    times: int = 8

    def __post_init__(self) -> None:
        self._settle(times=arguments.integer("times", self.times, 1, MOST_FOLDS))

    def _noises(
        self, model: Mapping[str, tuple[int, float]], context: EncodeContext
    ) -> dict[str, float]:
        return dict.fromkeys(model, self.times * math.pi / 2 - 1)

    def _columns(self, size: int, noise: float) -> int:
        return -(-size // ROWS // self.times)

    def _round(self, kernels: Backend, wave: Sequence[_Whitened]) -> list[tuple[float, Any]]:
        sums = kernels.fold(*_folding(wave))
        return [write_signs(found, x.left) for found, x in zip(sums, wave, strict=True)]

    def _read(self, data: object, count: int) -> Array:
        return read_signs(data, count)


def _noise_shares(model: Mapping[str, tuple[int, float]]) -> dict[str, float]:
    """Given sizes and energies, return each tensor's multiple of a model's noise over its energy.

    The total is least if a tensor's variance of noise is in proportion to its root mean square.
    """
    spreads = {name: math.sqrt(energy / size) for name, (size, energy) in model.items()}
    energy = sum(energy for _, energy in model.values())
    level = energy / (sum(model[name][0] * spread for name, spread in spreads.items()) or 1)
    return {name: level / spread for name, spread in spreads.items()}


def _folding(wave: Sequence[_Whitened]) -> tuple[list[Tensor], list[int], list[int]]:
    return [x.values for x in wave], [x.columns for x in wave], [x.seed for x in wave]


def _take_outliers(
    kernels: Backend, wave: list[_Whitened], peaks: Sequence[float]
) -> list[list[Any] | None]:
    """Round each tensor's outliers coarsely, and subtract that in place. Return their fields."""
    limits = {i: limit for i, x in enumerate(wave) if peaks[i] > (limit := x.limit)}
    codes = [step_code(max(x / 2, finest_step(peaks[i]))) for i, x in limits.items()]
    arrays, steps = [wave[i].values for i in limits], list(map(step_value, codes))
    found = kernels.take_outliers(arrays, list(limits.values()), steps)
    fields: list[list[Any] | None] = [None] * len(wave)
    for i, code, (listed, taken) in zip(limits, codes, found, strict=True):
        fields[i] = [code, integers.write_sparse(*listed, wave[i].values.shape[0])]
        wave[i] = wave[i]._replace(left=max(wave[i].energy - taken, 0))
    return fields


def _read_outliers(field: object, size: int) -> tuple[Array, Array, float]:
    if field is None:
        return _NO_OUTLIERS
    code, coded = expect_list(field, 2, "the outliers")
    return *integers.read_sparse(coded, size), step_value(code)


def _step(x: _Whitened) -> float:
    folds = x.values.shape[0] / (ROWS * x.columns)
    step = normal_rounding.step_for((1 + x.noise) / max(folds, 1) - 1)
    step = step if x.columns >= _ENOUGH_COLUMNS else min(step, _SAFE_STEP)
    step *= x.spread(x.left if x.is_normal else x.energy / 2)
    largest_sum = math.sqrt(ROWS) * math.ceil(folds) * x.limit
    return step_value(step_code(max(step, finest_step(largest_sum), _SMALLEST_STEP)))


def _round_at_random(kernels: Backend, wave: Sequence[_Whitened]) -> list[tuple[float, Any]]:
    """That is unbiased, whatever the sums are like."""
    if not wave:
        return []
    steps, seeds = list(map(_step, wave)), [x.seed + 2**32 for x in wave]
    fields = independent.round_and_write(kernels, kernels.fold(*_folding(wave)), steps, seeds)
    return list(zip(steps, fields, strict=True))
