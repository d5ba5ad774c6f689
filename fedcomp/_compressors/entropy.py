"""One step for a whole model, chosen to meet a rate, with the integers entropy coded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, Shape, Tensor, TensorSpec
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import expect_list
from fedcomp._wire.integers import (
    SEGMENT,
    add_multiples,
    contexts_pay,
    join_segments,
    read_segments,
    write_matrix,
    write_segment,
)
from fedcomp._wire.steps import finest_step, step_code, step_value
from fedcomp_kernels import parallel
from fedcomp_kernels.operands import RUN, Segment

from .base import Parts, Quantizer
from .context import EncodeContext
from .parts.search import coarseness, search

# A model up to this size is searched whole. A larger one is searched on a sample first.
_WHOLE = 2**18
_LEAST_RUNS = 16
_PIECE = 2**17
# Below this, a reply would be a few huge values: unbiased, but enough to wreck a model.
_LEAST_SQUEEZED_BITS = 0.005


@register("entropy")
@dataclass(frozen=True, eq=False, repr=False)
class Entropy(Quantizer):
    """Rounds every tensor to multiples of one step and entropy codes the integers.

    Parameters
    ----------
    bits
        The average bits per value to aim for, over the tensors that are rounded.
    rounding
        ``stochastic``, which is unbiased, or ``nearest``.
    min_bytes
        Aim for at least this many bytes, so that a tiny model is not drowned in noise.
    """

    bits: float = 1
    rounding: str = "stochastic"
    min_bytes: int = 0

    takes_any_tensor = True

    def __post_init__(self) -> None:
        self._settle(
            bits=arguments.number("bits", self.bits, 1e-4, 32),
            rounding=arguments.choice("rounding", self.rounding, ["stochastic", "nearest"]),
            min_bytes=arguments.integer("min_bytes", self.min_bytes, 0, 2**31),
        )

    @property
    def unbiased(self) -> bool:
        return self.rounding == "stochastic"

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self.compress_tensors({"": x}, {"": tensors.peak(x)}, EncodeContext(seed))[""]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        values = np.zeros(shape, np.float32)
        self.add_decoded(values.reshape(-1), parts, TensorSpec.of(values), 1)
        return values

    def add_decoded(self, target: Tensor, parts: Parts, tensor_spec: TensorSpec, sign: int) -> None:
        code, coded = expect_list(parts, 2, "the parts")
        step, pending = np.float32(sign * step_value(code)), []
        if tensors.on_host(target):
            add_multiples(target, coded, float(step))
            return

        def keep(start: int, positions: Array, integers: Array) -> None:
            """Other threads are not on the caller's CUDA stream."""
            with np.errstate(over="ignore", invalid="ignore"):
                pending.append((positions + start, integers.astype(np.float32) * step))

        read_segments(coded, tensor_spec.size, keep)
        for positions, values in pending:
            target[tensors.beside(positions, target)] += tensors.beside(values, target)

    def unscaled_levels(self, parts: Parts, shape: Shape) -> Array:
        return self.decompress_array([step_code(1), parts[1]], shape)

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        if not model:
            return {}
        done: dict[str, Parts] = {}

        def cost(step: float) -> float:
            done.update(self._code(model, peaks, _steps(model, step, context), context))
            return sum(_coded_length(parts) for parts in done.values())

        step = self._estimate_step(model, peaks, context)
        if sum(map(tensors.size_of, model.values())) > _WHOLE:
            # Here the noise barely affects the size, so choosing by size adds no bias to speak of.
            step = search(cost, self._budget(model, context), step, model, peaks, tolerance=0.03)
        return done or self._code(model, peaks, _steps(model, step, context), context)

    def _estimate_step(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> float:
        """Find the step on samples, with other noise than will be sent."""
        total = sum(map(tensors.size_of, model.values()))
        samples, weights = _samples(model, context.step_scales)
        sample_peaks = {
            name: peaks.get(name, 0) / context.step_scales.get(name, 1)
            or tensors.peak(x)
            or max(peaks.values())
            for name, x in samples.items()
        }
        pilot = EncodeContext(context.seed ^ 1 << 63)

        def cost(step: float) -> float:
            coded = self._code(samples, sample_peaks, dict.fromkeys(samples, step), pilot)
            return sum(weights[name] * _coded_length(parts) for name, parts in coded.items())

        mass = sum(weights[name] * np.abs(x).sum(dtype=float) for name, x in samples.items())
        budget = self._budget(model, context)
        typical = max(mass / total, finest_step(max(peaks.values())))
        guess = typical * 2 ** coarseness(8 * budget / total)
        return search(cost, budget, guess, model, peaks, tolerance=0.01)

    def _budget(self, model: Mapping[str, Tensor], context: EncodeContext) -> float:
        """Bytes for the coded integers. Headers may squeeze them, but only so far."""
        total = sum(map(tensors.size_of, model.values()))
        allowed, framing = self.bits * total / 8, context.overhead + _FRAMING * len(model)
        budget = max(allowed - framing, allowed / 4, self.min_bytes, 2 * len(model))
        return max(budget * context.squeeze, min(budget, max(_LEAST_SQUEEZED_BITS * total / 8, 32)))

    def _code(
        self,
        model: Mapping[str, Tensor],
        peaks: Mapping[str, float],
        steps: Mapping[str, float],
        context: EncodeContext,
    ) -> dict[str, Parts]:
        """Code the tensors that have a step here."""
        codes = {name: step_code(max(x, finest_step(peaks[name]))) for name, x in steps.items()}
        model = {name: model[name] for name in steps}
        segments: dict[str, list[bytes]] = {name: [] for name in model}
        for kernels, names, operands in batches.by_back_end(model):
            factors = [float(np.float32(1) / np.float32(step_value(codes[name]))) for name in names]
            seeds = [context.seed_for(name) if self.unbiased else None for name in names]
            work = kernels.round_segments(operands, factors, seeds, SEGMENT)
            code = partial(_code_segment, [tuple(model[name].shape) for name in names])
            for i, data in parallel.each(code, work, sum(map(len, operands))):
                segments[names[i]].append(data)
        return {name: [codes[name], join_segments(segments[name])] for name in model}


def _steps(model: Mapping[str, Tensor], step: float, context: EncodeContext) -> dict[str, float]:
    return {name: step * context.step_scales.get(name, 1) for name in model}


def _code_segment(shapes: list[Shape], segment: Segment) -> tuple[int, bytes]:
    shape, (positions, values) = shapes[segment[0]], segment[1]()
    if not contexts_pay(shape, len(positions)):
        return segment[0], write_segment(positions, values)
    integers = np.zeros(shape, np.int32)
    integers.reshape(-1)[positions] = values
    return segment[0], cast(bytes, write_matrix(integers))


# What a tensor's parts take when all its integers are zero.
_FRAMING = packed_length([step_code(1), b""])


def _coded_length(parts: Parts) -> int:
    return max(0, packed_length(parts) - _FRAMING)


def _samples(
    model: Mapping[str, Tensor], scales: Mapping[str, float]
) -> tuple[dict[str, Array], dict[str, float]]:
    """Return samples on the host, over their scales, and how many values each value stands for.

    Runs from all over a tensor keep the local structure that the coder uses. A sample pays as much
    as its whole tensor for the coder's learning, so those of large tensors are pooled.
    """
    total = sum(map(tensors.size_of, model.values()))
    share = 1 if total <= _WHOLE else max(1 / 512, min(1 / 16, _WHOLE / total))
    runs = {}
    for name, x in model.items():
        available = tensors.size_of(x) // RUN
        if (wanted := max(_LEAST_RUNS, math.ceil(share * available))) < available:
            # Evenly spaced runs could all fall in the same columns.
            jitter = np.arange(wanted) * (math.sqrt(5) - 1) / 2 % 1
            runs[name] = ((np.arange(wanted) + jitter) * available / wanted).astype(np.int64)
    samples = {
        name: x if name in runs else x.reshape(model[name].shape)
        for name, x in batches.fetch(batches.gather(model, runs)).items()
    }
    samples |= {name: x / np.float32(scales[name]) for name, x in samples.items() if name in scales}
    weights = {name: tensors.size_of(model[name]) / x.size for name, x in samples.items()}
    if pooled := [name for name in runs if len(runs[name]) > _LEAST_RUNS]:
        pool = np.concatenate([samples.pop(name) for name in pooled])
        weight = sum(tensors.size_of(model[name]) for name in pooled) / len(pool)
        for i, piece in enumerate(np.array_split(pool, -(-len(pool) // _PIECE))):
            samples[f"\0{i}"], weights[f"\0{i}"] = piece, weight
    return samples, weights
