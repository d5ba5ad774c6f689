"""The max-norm family: one norm for a whole model, and for every client, so that integers add."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._compressors.base import Compressor, Parts, Quantizer, small_ones_fetched
from fedcomp._compressors.context import EncodeContext
from fedcomp._compressors.parts import coders, levels, rounding
from fedcomp._compressors.parts.levels import Levels
from fedcomp._compressors.shared_norm import Proposal, SharedNorm
from fedcomp._spec import arguments
from fedcomp._spec.registry import register
from fedcomp._wire.fields import PayloadError, expect_int, expect_list, read_array, write_array
from fedcomp._wire.integers import add_into, write_dense
from fedcomp_kernels.coders import lanes

from .blocks import Block

MOST_CLIENTS = 2**31
_MOST_SCALES, _MOST_VALUES = 8, 2**48


class Grid(NamedTuple):
    """What gives one tensor's integers their meaning."""

    norm: float
    gain: int
    positions: Array | None
    mask: Array | None
    length: int


@register("max_norm")
@dataclass(frozen=True, eq=False, repr=False)
class MaxNorm(Quantizer):
    """Sends integers j, which stand for N * j / s. Clients with one N can add their integers.

    Parameters
    ----------
    bits
        s is 2^bits - 1, or 2^bits for powers of two. A list gives several scales, and each value
        takes the finest on which it stays within the smallest s.
    measure
        N is the largest magnitude, ``max``, or the ``l2`` norm.
    norm
        N itself. Larger values are clipped, and the excess is carried in the caller's state.
    agreement
        How Flower's clients settle on N: by ``exact`` extra exchanges, or from ``earlier`` rounds.
    k, key, round, rescale
        Keep only this round's block of k values, times the number of blocks if ``rescale``.
    coder, clients
        ``fixed``, ``entropy``, or ``lanes`` that are wide enough for a sum over ``clients``.
    """

    bits: int | Sequence[int] = 8
    levels: str = "uniform"
    rounding: str = "stochastic"
    measure: str = "max"
    norm: float | None = None
    agreement: str = "exact"
    k: int | None = None
    key: int = 0
    round: int | None = None
    rescale: bool = False
    coder: str = "fixed"
    clients: int | None = None

    def __post_init__(self) -> None:
        given = self.bits if isinstance(self.bits, list | tuple) else [self.bits]
        bits = sorted(arguments.integer("bits", each, 1, 16) for each in given)
        if not 1 <= len(set(bits)) == len(bits) <= _MOST_SCALES:
            raise ValueError(f"bits must be 1 to {_MOST_SCALES} different numbers, not {bits}")
        self._settle(
            bits=tuple(bits) if len(bits) > 1 else bits[0],
            levels=arguments.choice("levels", self.levels, ["uniform", "powers-of-two"]),
            rounding=arguments.choice("rounding", self.rounding, ["stochastic", "truncate"]),
            measure=arguments.choice("measure", self.measure, ["max", "l2"]),
            agreement=arguments.choice("agreement", self.agreement, ["exact", "earlier"]),
            coder=arguments.choice("coder", self.coder, ["fixed", "entropy", "lanes"]),
            key=arguments.integer("key", self.key, 0, 2**52),
        )
        if self.norm is not None:
            self._settle(norm=arguments.number("norm", self.norm, 2.0**-90, 2.0**90))
        for name, *span in (
            ("k", 1, _MOST_VALUES),
            ("round", 0, 2**52),
            ("clients", 1, MOST_CLIENTS),
        ):
            if getattr(self, name) is not None:
                self._settle(**{name: arguments.integer(name, getattr(self, name), *span)})
        wants_blocks = arguments.flag("rescale", self.rescale) or self.key or self.round is not None
        if wants_blocks and not self.k:
            raise ValueError("key, round and rescale describe the blocks of k, which is not given")
        if self.clients and self.coder != "lanes":
            raise ValueError("clients sets the width of lanes, so it needs coder=lanes")
        if len(bits) > 1 and self.levels != "uniform":
            raise ValueError("several scales need uniform levels")

    @property
    def unbiased(self) -> bool:
        never_clips = self.norm is None and self.agreement == "exact"
        return self.rounding == "stochastic" and never_clips and (self.rescale or not self.k)

    @property
    def _all_bits(self) -> Sequence[int]:
        return [self.bits] if isinstance(self.bits, int) else self.bits

    @property
    def _table(self) -> Levels:
        return levels.table(self.levels, levels.Request(self._all_bits[0], True))

    @property
    def top(self) -> int:
        """The largest magnitude of an integer."""
        return int(self._table.denominator)

    @property
    def scale_sizes(self) -> Array:
        """Each s, the finest first, so that a mask indexes them."""
        return np.array([*(2**bits - 1 for bits in self._all_bits[:0:-1]), self.top], float)

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self.compress_tensors({"": x}, {}, EncodeContext(seed))[""]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        grid = self.read_grid(parts, math.prod(shape))
        values = self._values(self.read_integers(parts, grid.length), grid, math.prod(shape))
        with np.errstate(over="ignore"):
            return values.astype(np.float32).reshape(shape)

    def unscaled_levels(self, parts: Parts, shape: Shape) -> Array:
        return self.decompress_array([write_array(np.ones(1, np.float32)), *parts[1:]], shape)

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        shared_norm = context.shared_norm or SharedNorm()
        sizes = context.sizes or {name: tensors.size_of(x) for name, x in model.items()}
        offsets = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        turn = next(
            n for n in (self.round, shared_norm.round, context.seed % 2**52) if n is not None
        )
        block = Block(self.k, self.key, turn, sum(sizes.values())) if self.k else None
        # Error feedback around this compressor carries what is clipped along with the rest.
        state = {} if context.state is None or context.scope else context.state
        kept, where = {}, {}
        for name, x in small_ones_fetched(model).items():
            flat = tensors.widen(tensors.to_host(x)).reshape(-1)
            where[name] = block.positions(offsets[name], len(flat)) if block else slice(None)
            owed = state.get(context.slot(name, "clipped"))
            kept[name] = flat[where[name]]
            if owed is not None and owed.shape == flat.shape:
                kept[name] = kept[name] + owed[where[name]]
        own = self.norm_of(list(kept.values()))
        norm = _float32_at_least(
            self.norm or (shared_norm.agreed.norm if shared_norm.agreed else own)
        )
        shared_norm.own.widen(Proposal(own))
        done = {}
        for name, values in kept.items():
            if own > norm or context.slot(name, "clipped") in state:
                excess = values - np.clip(values, -norm, norm)
                _carry(state, context.slot(name, "clipped"), sizes[name], where[name], excess)
            mask = self._mask(name, values, norm, shared_norm)
            done[name] = [
                write_array(np.array([norm], np.float32)),
                [turn, offsets[name], block.total] if block else None,
                None if mask is None else write_dense(mask.astype(np.int32)),
                self._write_codes(
                    self.to_codes(values, norm, mask, context.seed_for(name)), shared_norm
                ),
            ]
        return done

    def norm_of(self, arrays: Sequence[Array]) -> float:
        if self.measure == "max":
            return max((float(np.abs(x).max(initial=0)) for x in arrays), default=0.0)
        return math.sqrt(sum(float(np.square(x, dtype=float).sum()) for x in arrays))

    def _mask(self, name: str, values: Array, norm: float, shared_norm: SharedNorm) -> Array | None:
        """The scale is chosen before any noise is drawn, which keeps the result unbiased."""
        if isinstance(self.bits, int):
            return None
        mask, key = np.zeros(len(values), np.uint8), (name, len(values))
        for scale in self.scale_sizes[:-1]:
            mask += scale * np.abs(values, dtype=float) > self.top * norm
        shared_norm.own.widen(Proposal(masks={key: mask}))
        agreed = shared_norm.agreed.masks.get(key, mask) if shared_norm.agreed else mask
        return np.asarray(np.clip(agreed, mask, len(self.bits) - 1))

    def to_codes(self, values: Array, norm: float, mask: Array | None, seed: int) -> Array:
        divisor = norm if mask is None else norm * self.top / self.scale_sizes[mask]
        divisor = np.broadcast_to(divisor, values.shape)
        return rounding.round_to_codes(values, divisor, self._table, self.rounding, seed)

    def to_integers(self, codes: Array) -> Array:
        return np.asarray(self._table.numerators[codes], np.int64)

    def lane_width(self, clients: int) -> int:
        return (2 * clients * self.top).bit_length()

    def _write_codes(self, codes: Array, shared_norm: SharedNorm) -> Any:
        if self.coder == "fixed":
            return coders.write("fixed", codes, self._table)[0]
        if self.coder == "entropy":
            return write_dense(self.to_integers(codes).astype(np.int32))
        clients = self.clients or shared_norm.cohort or 1
        words = lanes.pack(self.to_integers(codes) + self.top, self.lane_width(clients))
        return [clients, write_array(words)]

    def read_grid(self, parts: Parts, size: int) -> Grid:
        number, place, coded_mask, _ = expect_list(parts, 4, "the parts")
        norm = float(read_array(number, np.float32, 1, "the norm")[0])
        if not 0 <= norm < math.inf:
            raise PayloadError(f"the norm cannot be {norm}")
        gain, positions, mask = 1, None, None
        if self.k:
            turn, offset, total = expect_list(place, 3, "the place in the model")
            total = expect_int(total, size, _MOST_VALUES, "the model's size")
            block = Block(self.k, self.key, expect_int(turn, 0, 2**52, "the round"), total)
            positions = block.positions(expect_int(offset, 0, total - size, "the offset"), size)
            gain = block.per_cycle if self.rescale else 1
        count = size if positions is None else len(positions)
        if not isinstance(self.bits, int):
            mask = add_into(np.zeros(count, np.int64), coded_mask)
            _check_range(mask, 0, len(self.bits) - 1, "a scale")
        return Grid(norm, gain, positions, mask, count)

    def read_lanes(self, parts: Parts, count: int) -> tuple[int, Array]:
        """Return how many clients the lanes have room for, and the words."""
        clients, data = expect_list(parts[3], 2, "the lanes")
        width = self.lane_width(expect_int(clients, 1, MOST_CLIENTS, "the number of clients"))
        return clients, read_array(data, np.uint64, lanes.word_count(count, width), "the words")

    def read_integers(self, parts: Parts, count: int) -> Array:
        if self.coder == "fixed":
            return self.to_integers(coders.read("fixed", parts[3:], self._table, count))
        if self.coder == "entropy":
            integers = add_into(np.zeros(count, np.int64), parts[3])
        else:
            clients, words = self.read_lanes(parts, count)
            integers = lanes.unpack(words, self.lane_width(clients), count) - self.top
        _check_range(integers, -self.top, self.top, "an integer")
        return integers

    def _values(self, integers: Array, grid: Grid, size: int) -> Array:
        """Return, flat and in float64, what one client's integers or a sum of them stand for."""
        values = (
            grid.norm
            * grid.gain
            * integers
            / self.scale_sizes[0 if grid.mask is None else grid.mask]
        )
        if grid.positions is None:
            return np.asarray(values)
        dense = np.zeros(size)
        dense[grid.positions] = values
        return dense


def max_norm_methods(compressor: Compressor) -> list[MaxNorm]:
    """Return the methods in a compressor whose clients must share a norm."""
    return [method for method in compressor.tensor_methods if isinstance(method, MaxNorm)]


def shares_between_clients(compressor: Compressor) -> bool:
    """Whether one client's update decides anything about how another rounds its own."""
    return any(
        method.norm is None or (method.agreement == "exact" and not isinstance(method.bits, int))
        for method in max_norm_methods(compressor)
    )


def why_not_summable(compressor: Compressor) -> str:
    return (
        f"{compressor} lets each client choose its own scales, positions or codes, so the integers "
        "of two clients do not add up. Use a max-norm method, such as qsgd_max_norm"
    )


def _float32_at_least(number: float) -> float:
    nearest = np.float32(number)
    return float(nearest if float(nearest) >= number else np.nextafter(nearest, np.float32("inf")))


def _carry(state: Any, slot: Hashable, size: int, where: Array | slice, excess: Array) -> None:
    before = state.pop(slot, None)
    is_owed = before is not None and before.shape == (size,)
    owed = before.copy() if is_owed else np.zeros(size, np.float32)
    owed[where] = excess
    if owed.any():
        state[slot] = owed


def _check_range(numbers: Array, low: int, high: int, what: str) -> None:
    if len(numbers) and not low <= numbers.min() <= numbers.max() <= high:
        raise PayloadError(f"{what} lies outside {low} to {high}")
