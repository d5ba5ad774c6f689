"""Dense, unbiased coders, which fold a tensor into sums that are close to normal and round those.

Sparse rounding spends most of its bits on positions. These spend none, so at low rates they add a
fraction of its noise. But that noise is everywhere, except in lines that are all zeros.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import backend, tensors
from fedcomp._arrays.profile import LineSums, profiles
from fedcomp._arrays.tensors import FLOAT32, Array, Shape, Tensor, TensorSpec
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire.fields import PayloadError, expect_int, expect_list
from fedcomp._wire.independent import IndependentWriter
from fedcomp._wire.integers import (
    SEGMENT,
    add_into,
    add_multiples,
    add_unless_wrapped,
    write_sparse,
)
from fedcomp._wire.steps import finest_step, nearest_code, step_code, step_value
from fedcomp_kernels import parallel
from fedcomp_kernels.folding import ROWS

from .base import Compressor, Parts
from .context import EncodeContext
from .parts import normal_rounding
from .parts.signs import read_signs, write_signs
from .parts.whitening import Whitening

MOST_FOLDS = 1024
# Rescaling is unbiased only over many sums. With fewer columns, the step stays at this or below.
_ENOUGH_COLUMNS, _SAFE_STEP = 6, 2
# Rounding would magnify or shrink a value with this share of its column's energy, so it is listed.
_OUTLIER = 1 / 2
# Whitening may raise the noise of the weakest lines by no more than this.
_LARGEST_GAIN = 2
# The bytes of a tensor's parts, beyond its sums.
_FRAMING = 20


class Source(NamedTuple):
    """A tensor, the sums of its lines, and the noise that it may get, over its energy.

    What whitening gains is taken as fewer bytes, or if it ``keeps_rate``, as less noise.
    """

    values: Tensor
    sums: tuple[LineSums, LineSums]
    noise: float
    keeps_rate: bool = False


class _Scales(NamedTuple):
    whitening: Whitening
    field: list[Any] | None
    gain: float


class _Rounded(NamedTuple):
    """Rounded sums: their number, their gain and their field.

    For one that is still to be coded, that is the non-zeros' positions and integers.
    """

    length: int
    gain: float
    field: bytes | tuple[Tensor, Tensor]


class _Folded(NamedTuple):
    """A tensor's parts but the last, and a call that gives that one."""

    parts: Parts
    last_part: Callable[[], Any]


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
        found = profiles(model, model)
        noises = self._noises({n: (p.size, p.energy) for n, p in found.items()}, context)
        sources = {
            n: Source(model[n], (p.rows, p.columns), noises[n], keeps_rate=True)
            for n, p in found.items()
        }
        return self.code(sources, context)

    def code(self, sources: Mapping[str, Source], context: EncodeContext) -> dict[str, Parts]:
        """Return each tensor's parts."""
        # A pass over a tensor empties the caches, so this small work is several times as quick
        # when it is done for all of them at once.
        whitenings = {
            name: Whitening.choose(tuple(source.values.shape), source.sums, source.noise)
            for name, source in sources.items()
        }
        scales = {name: _Scales(x, x.write(), x.gain) for name, x in whitenings.items()}

        writer = IndependentWriter()
        here = [name for name, source in sources.items() if tensors.on_host(source.values)]
        away = [name for name, source in sources.items() if not tensors.on_host(source.values)]

        def fold(name: str) -> _Folded:
            return self._fold(sources[name], scales[name], context.seed_for(name) >> 32, writer)

        def work() -> Iterator[str | _Folded]:
            """Other threads are not on the caller's CUDA stream, so a GPU is used from here."""
            yield from here
            wave = []
            for name in away:
                wave.append(fold(name))
                if writer.is_full or name == away[-1]:
                    writer.flush()
                    yield from wave
                    wave = []

        def finish(item: str | _Folded) -> Parts:
            parts, field = fold(item) if isinstance(item, str) else item
            return [*parts, field()]

        size = sum(tensors.size_of(source.values) for source in sources.values())
        finished = parallel.each(finish, work() if away else here, size)
        found = dict(zip(here + away, finished, strict=True))
        return {name: found[name] for name in sources}

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        seed, columns, gain, scales, outliers, data = expect_list(parts, 6, "the parts")
        size = math.prod(shape)
        count = ROWS * expect_int(
            columns, -(-size // ROWS // MOST_FOLDS), size // ROWS + 1, "columns"
        )
        seed = expect_int(seed, 0, 2**32 - 1, "the seed")
        values = backend.cpu().unfold(self._read(data, count), size, seed, step_value(gain))
        if outliers is not None:
            code, coded = expect_list(outliers, 2, "the outliers")
            add_multiples(values, coded, step_value(code))
        if not math.isfinite(Whitening.read(scales, shape).restore(values.reshape(shape))):
            raise PayloadError("the values are not finite")
        return values.reshape(shape)

    def decode_parts(self, parts: Parts, tensor_spec: TensorSpec) -> Array:
        if tensor_spec.dtype == FLOAT32:  # It needs no further check.
            return self.decompress_array(parts, tensor_spec.shape)
        return super().decode_parts(parts, tensor_spec)

    def _fold(
        self, source: Source, scales: _Scales, seed: int, writer: IndependentWriter
    ) -> _Folded:
        size = tensors.size_of(source.values)
        x, peaks, energy = scales.whitening.divide(source.values)
        before = float(source.sums[0].energy.sum())
        moving = math.prod(axis.moving_share for axis in source.sums)
        gain = max(scales.gain * energy / before, moving / _LARGEST_GAIN)
        noise = source.noise if source.keeps_rate else source.noise / gain
        columns = self._columns(size, noise)
        limit = math.sqrt(_OUTLIER * energy / columns)
        outliers, taken = _take_outliers(x.reshape(-1), peaks, limit)
        left = energy - taken if 2 * taken <= energy else tensors.energy(x)
        rounded = self._round(x.reshape(-1), columns, energy, left, noise, seed)
        field = rounded.field
        parts = [seed, columns, nearest_code(rounded.gain), scales.field, outliers]
        write = (lambda: field) if isinstance(field, bytes) else writer.add(*field, rounded.length)
        return _Folded(parts, write)

    @abstractmethod
    def _noises(
        self, model: Mapping[str, tuple[int, float]], context: EncodeContext
    ) -> dict[str, float]:
        """Share the rate among tensors, given the size and the energy of each."""

    @abstractmethod
    def _columns(self, size: int, noise: float) -> int: ...

    @abstractmethod
    def _round(
        self, x: Tensor, columns: int, energy: float, left: float, noise: float, seed: int
    ) -> _Rounded:
        """Fold and round a flat tensor. It had ``energy``, of which its outliers ``left`` some."""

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

    def _round(
        self, x: Tensor, columns: int, energy: float, left: float, noise: float, seed: int
    ) -> _Rounded:
        count = ROWS * columns
        step = normal_rounding.step_for((1 + noise) / max(len(x) / count, 1) - 1)
        step = step if count >= ROWS * _ENOUGH_COLUMNS else min(step, _SAFE_STEP)
        spread = math.sqrt(energy / count)
        # What a few outliers leave is far from normal. Rounding at random is unbiased regardless.
        is_normal = 2 * left > energy
        step *= math.sqrt(left / count) if is_normal else spread / math.sqrt(2)
        # No sum is far above the root of their energy, so most steps need no look at the peak.
        is_fine = step < finest_step(4 * math.sqrt(left))
        is_fused = is_normal and not is_fine and tensors.on_host(x)
        sums = None if is_fused else _sums(x, columns, seed)
        if is_fine:
            step = max(step, finest_step(tensors.peak(sums)))
        step = step_value(step_code(max(step, 2.0**-120)))
        if is_fused:
            found = backend.cpu().fold_and_round(x, columns, seed, 1 / step)
            positions, integers, overlap, _ = found
        else:
            positions, integers = _round_sparse(sums, step, None if is_normal else seed + 2**32)
            overlap, _ = tensors.sparse_dots(sums, positions, integers)
        gain = left / overlap if is_normal and overlap and step > spread / 4 else step
        return _Rounded(count, gain, (positions, integers))

    def _read(self, data: object, count: int) -> Array:
        if add_unless_wrapped(narrow := np.zeros(count, np.int8), data):
            return narrow
        return add_into(np.zeros(count, FLOAT32), data)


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

    def _round(
        self, x: Tensor, columns: int, energy: float, left: float, noise: float, seed: int
    ) -> _Rounded:
        gain, signs = write_signs(sums := _sums(x, columns, seed), left)
        return _Rounded(len(sums), gain, signs)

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


def _sums(x: Tensor, columns: int, seed: int) -> Tensor:
    kernels, operand = tensors.kernels_for(x)
    return kernels.fold(operand, columns, seed)


def _take_outliers(x: Tensor, peaks: Array, limit: float) -> tuple[list[Any] | None, float]:
    """Round the values beyond a limit coarsely, and subtract that in place.

    ``x`` is flat, and has a row for each peak. Return their field, and the energy that went.
    """
    if (peak := float(peaks.max())) <= limit:
        return None, 0
    rows, width = np.flatnonzero(peaks > 0.99 * limit), len(x) // len(peaks)
    if len(rows) == len(peaks):
        where, _ = _round_sparse(x, 2 * limit, None)
    else:
        found, _ = _round_sparse(x.reshape(-1, width)[rows].reshape(-1), 2 * limit, None)
        where = rows[found // width] * width + found % width
    code = step_code(max(limit / 2, finest_step(peak), 2.0**-120))
    step, values = np.float32(step_value(code)), tensors.to_host(x[where])
    integers = np.rint(values / step)
    x[where] = tensors.beside(rest := values - integers * step, x)
    coded = write_sparse(tensors.to_host(where), integers.astype(np.int32), len(x))
    return [code, coded], tensors.energy(values) - tensors.energy(rest)


def _round_sparse(x: Tensor, step: float, seed: int | None) -> tuple[Tensor, Tensor]:
    """Return the non-zeros' positions and integers, wherever ``x`` is."""
    (kernels, operand), factor = tensors.kernels_for(x), float(np.float32(1 / step))
    if len(x) <= SEGMENT or not tensors.on_host(x):
        return kernels.round_sparse(operand, factor, seed)
    segments = kernels.round_segments([operand], [factor], [seed], SEGMENT)
    found = parallel.each(lambda segment: segment[1](), segments, len(x))
    positions = [at + np.int64(i * SEGMENT) for i, (at, _) in enumerate(found)]
    return np.concatenate(positions), np.concatenate([integers for _, integers in found])
