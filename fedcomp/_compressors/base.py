"""The Compressor interface, its result, and the exact compressor that all others fall back on."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, overload

import numpy as np

from fedcomp._arrays import batches, tensors
from fedcomp._arrays.tensors import Array, DType, Shape, Tensor, TensorSpec
from fedcomp._spec.registry import Described, build, register
from fedcomp._wire.envelope import packed_length
from fedcomp._wire.fields import PayloadError, expect, expect_list, read_array, reading, write_array

from .context import EncodeContext, State

Parts: TypeAlias = list[Any]

_SMALL = 2**16


@dataclass(frozen=True, eq=False)
class EncodedTensor:
    """A tensor's parts, and the method that wrote them."""

    method: "Compressor"
    parts: Parts = field(repr=False)
    tensor_spec: TensorSpec

    @property
    def nbytes(self) -> int:
        return packed_length(self.parts)

    def decode(self) -> Array:
        with reading(f"cannot decode {self.method}"):
            return self.method.decode_parts(self.parts, self.tensor_spec)

    def add_to(self, target: Tensor, sign: int = 1) -> None:
        """Only float32 may take a method's shortcut, since that skips the final cast."""
        kind = type(self.method) if self.tensor_spec.dtype == np.float32 else Compressor
        with reading(f"cannot decode {self.method}"), np.errstate(over="ignore", invalid="ignore"):
            kind.add_decoded(self.method, target.reshape(-1), self.parts, self.tensor_spec, sign)


@dataclass(frozen=True, eq=False)
class Compressed:
    """One compressed array. Get one from :meth:`Compressor.compress`."""

    _encoded: EncodedTensor
    _fortran: bool = field(default=False, repr=False)

    @property
    def shape(self) -> Shape:
        return self._encoded.tensor_spec.shape

    @property
    def dtype(self) -> DType:
        return self._encoded.tensor_spec.dtype

    @property
    def nbytes(self) -> int:
        """The serialised size, with scales and positions but without a name, shape or spec."""
        return self._encoded.nbytes

    def to_scipy(self) -> Any:
        """Return the decompressed array as a ``scipy.sparse.coo_array``.

        SciPy has no half-precision or 0-d arrays, so those become float32 and shape (1,).
        """
        import scipy.sparse

        dense = np.atleast_1d(self._encoded.decode())
        return scipy.sparse.coo_array(
            tensors.widen(dense) if tensors.is_float(self.dtype) else dense
        )

    def _to_numpy(self, scaled: bool) -> Array:
        method = self._encoded.method
        if scaled or method == RAW:
            values = self._encoded.decode()
            return np.asfortranarray(values) if self._fortran else values
        if not isinstance(method, Quantizer):
            raise ValueError(f"{method} has no levels to show; scaled=False is for quantisers")
        return method.unscaled_levels(self._encoded.parts, self.shape)


class Compressor(Described, ABC):
    """An immutable description of a way to compress arrays. ``str()`` gives its spec.

    A subclass writes :meth:`compress_array` and :meth:`decompress_array`. Lists, ranks, dtypes
    and tensors that must travel exactly are handled here.

    The other members are how fedcomp drives a compressor, and each has a default that rests on
    those two. Built-in methods override them to share a step or a norm across a model, to keep
    state, or to stay on a GPU. ``docs/api.md`` says which of them are public.
    """

    @abstractmethod
    def compress_array(self, x: Array, seed: int) -> Parts:
        """Compress one array into a list of numbers, strings, bytes, arrays and such lists.

        ``x`` is read-only, finite, not all zero, and float32 or float64. Draw all randomness
        from ``seed``.
        """

    @abstractmethod
    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        """Rebuild a float array from its parts alone. Raise any exception if they are wrong."""

    @property
    def unbiased(self) -> bool:
        """Whether the expected result equals the input."""
        return False

    @property
    def accepts_negative(self) -> bool:
        """Whether the input may have negative values, as a difference between models does."""
        return True

    @property
    def tensor_methods(self) -> Sequence["Compressor"]:
        """Every compressor that :meth:`method_for` may return."""
        return [self]

    # Whether compress_array takes halves and GPU tensors as they are.
    takes_any_tensor: ClassVar[bool] = False

    @overload
    def compress(
        self, x: list[Any] | tuple[Any, ...], *, seed: int | None = ..., state: State | None = ...
    ) -> list[Compressed]: ...
    @overload
    def compress(self, x: Any, *, seed: int | None = ..., state: State | None = ...) -> Any: ...
    def compress(self, x: Any, *, seed: int | None = None, state: State | None = None) -> Any:
        """Compress a NumPy array or torch tensor, or a list of them.

        Parameters
        ----------
        x
            Integers and bools are kept exactly. A lossy compressor refuses NaN and infinity.
        seed
            The same seed gives the same result. Without one, each call draws fresh noise.
        state
            A dict that carries error feedback from call to call. It is updated in place.

        Returns
        -------
        A :class:`Compressed`, or a list or tuple of them, as ``x`` was.
        """
        items = x if isinstance(x, list | tuple) else [x]
        named = {str(i): tensors.as_tensor(str(i), item) for i, item in enumerate(items)}
        done = self.compress_model(named, EncodeContext.start(seed, state, named, strict=True))
        results = [
            Compressed(done[name], isinstance(item, np.ndarray) and item.flags.fnc)
            for name, item in zip(named, items, strict=True)
        ]
        if isinstance(x, list | tuple):
            return results if isinstance(x, list) else tuple(results)
        return results[0]

    @overload
    def decompress(self, compressed: Compressed, *, scaled: bool = ...) -> Array: ...
    @overload
    def decompress(self, compressed: Sequence[Any], *, scaled: bool = ...) -> list[Array]: ...
    def decompress(self, compressed: Any, *, scaled: bool = True) -> Any:
        """Undo :meth:`compress`, giving NumPy arrays. A ``scipy.sparse`` array is accepted too.

        With ``scaled=False``, for debugging, a quantiser gives its levels without their scale.
        """
        if isinstance(compressed, list | tuple):
            arrays = [self.decompress(item, scaled=scaled) for item in compressed]
            return arrays if isinstance(compressed, list) else tuple(arrays)
        if isinstance(compressed, Compressed):
            return compressed._to_numpy(scaled)  # noqa: SLF001
        if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(compressed):
            return np.asarray(compressed.toarray())
        raise TypeError(
            "decompress takes what compress returned, or a scipy.sparse array, "
            f"not {type(compressed).__name__}; use fedcomp.decode for bytes"
        )

    def can_compress(self, size: int, peak: float) -> bool:
        """Whether a tensor can be compressed. If not, it travels exactly."""
        return True

    def method_for(self, name: str, shape: Shape) -> "Compressor":
        """Return the compressor that will write this tensor's parts."""
        return self

    def compress_model(
        self, model: Mapping[str, Tensor], context: EncodeContext
    ) -> dict[str, EncodedTensor]:
        """Set aside what must not or need not be approximated, and compress the rest."""
        done, peaks, magnitudes = {}, {}, batches.magnitude_stats_all(model)
        for name, x in model.items():
            peak = magnitudes[name].peak if name in magnitudes else None
            if context.strict and peak is not None and not math.isfinite(peak):
                raise ValueError(
                    f"array {name} holds NaN or infinity, which {self} cannot compress; "
                    "fedcomp.encode sends such an array exactly"
                )
            if peak == 0:
                done[name] = EncodedTensor(RAW, [], TensorSpec.of(x))
            elif (
                peak
                and tensors.in_lossy_range(peak)
                and self.can_compress(tensors.size_of(x), peak)
            ):
                peaks[name] = peak
        done |= RAW.compress_model(
            {n: x for n, x in model.items() if n not in done and n not in peaks}, context
        )
        lossy = {name: model[name] for name in peaks}
        for name, parts in self.compress_tensors(lossy, peaks, context).items():
            done[name] = EncodedTensor(self, parts, TensorSpec.of(model[name]))
        return done

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        """Compress all the tensors of a model that may be approximated."""
        done = {}
        for name, x in small_ones_fetched(model).items():
            x = tensors.materialize(x) if self.takes_any_tensor else read_only(x)
            try:
                parts = self.compress_array(x, context.seed_for(name))
            except ValueError as error:
                raise ValueError(f"{self} cannot compress {name!r}: {error}") from error
            if not isinstance(parts, list | tuple):
                raise TypeError(f"compress_array of {self} must return a list of parts")
            done[name] = list(parts)
        return done

    def decode_parts(self, parts: Parts, tensor_spec: TensorSpec) -> Array:
        """Decode parts that cannot be trusted, to a new array of this type and shape."""
        if not tensors.is_float(tensor_spec.dtype):
            raise PayloadError(f"a tensor of {tensor_spec.dtype} must travel exactly")
        values = np.asarray(self._decompress(parts, tensor_spec))
        values = values if tensors.is_float(values.dtype) else values.astype(np.float64)
        if values.shape != tensor_spec.shape:
            raise PayloadError(f"expected shape {tensor_spec.shape}, but got {values.shape}")
        if not math.isfinite(tensors.peak(values)):
            raise PayloadError("the values are not finite")
        result: Array = tensors.cast(values, tensor_spec.dtype)
        return np.require(result, requirements=["C", "W"])

    def add_decoded(self, target: Tensor, parts: Parts, tensor_spec: TensorSpec, sign: int) -> None:
        """Add or subtract the decoded values in place, wherever the flat, wide target is."""
        decoded = tensors.widen(self.decode_parts(parts, tensor_spec)).reshape(-1)
        target += tensors.beside(decoded if sign == 1 else sign * decoded, target)

    def _decompress(self, parts: Parts, tensor_spec: TensorSpec) -> Array:
        """Override this if the parts of a half-precision tensor depend on its type."""
        return self.decompress_array(parts, tensor_spec.shape)


class Quantizer(Compressor):
    """A compressor whose values are levels times a scale."""

    @abstractmethod
    def unscaled_levels(self, parts: Parts, shape: Shape) -> Array: ...


class Wrapper(Compressor):
    """A compressor that hands each tensor to another, and writes no parts of its own."""

    @property
    def accepts_negative(self) -> bool:
        return all(method.accepts_negative for method in self.tensor_methods)

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self.method_for("", x.shape).compress_array(x, seed)

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        return self.method_for("", shape).decompress_array(parts, shape)


@register("raw")
class Raw(Compressor):
    """Exact. No parts mean all zeros, and bools or integers that are all 0 or 1 take a bit."""

    def compress_array(self, x: Array, seed: int) -> Parts:
        return [write_array(x)]

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        is_double = bool(parts) and len(parts[0]) == 8 * math.prod(shape)
        return self.decode_parts(parts, TensorSpec(np.dtype("f8" if is_double else "f4"), shape))

    @property
    def unbiased(self) -> bool:
        return True

    def compress_model(
        self, model: Mapping[str, Tensor], context: EncodeContext
    ) -> dict[str, EncodedTensor]:
        return {name: exactly(x) for name, x in small_ones_fetched(model).items()}

    def decode_parts(self, parts: Parts, tensor_spec: TensorSpec) -> Array:
        if not parts:
            return np.zeros(tensor_spec.shape, tensor_spec.dtype)
        (data,) = expect_list(parts, 1, "the parts")
        is_short = (
            tensor_spec.dtype.kind in "iu"
            and len(expect(data, bytes, "the values")) < tensor_spec.nbytes
        )
        if tensor_spec.dtype == bool or is_short:
            packed = read_array(data, np.uint8, -(-tensor_spec.size // 8), "the bits")
            flat = np.unpackbits(packed, count=tensor_spec.size, bitorder="little")
            return flat.astype(tensor_spec.dtype).reshape(tensor_spec.shape)
        return (
            read_array(data, tensor_spec.dtype, tensor_spec.size, "the values")
            .reshape(tensor_spec.shape)
            .copy()
        )


RAW = Raw()


def exactly(x: Tensor) -> EncodedTensor:
    host = tensors.to_host(x)
    if not tensors.patterns(host).any():
        return EncodedTensor(RAW, [], TensorSpec.of(host))
    is_binary = host.dtype.kind in "biu" and host.min() >= 0 and host.max() <= 1
    values = np.packbits(host, bitorder="little") if is_binary else host
    return EncodedTensor(RAW, [write_array(values)], TensorSpec.of(host))


def small_ones_fetched(model: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Where work goes tensor by tensor, one transfer beats waiting for a GPU on each small one."""
    small = {
        name: x
        for name, x in model.items()
        if not tensors.on_host(x) and tensors.size_of(x) < _SMALL
    }
    return {**model, **batches.fetch(small)}


def read_only(x: Tensor) -> Array:
    """Return a float tensor as a subclass is promised it: on the host, wide and unwritable."""
    view: Array = tensors.widen(tensors.to_host(x)).view()
    view.flags.writeable = False
    return view


def from_spec(spec: "str | Compressor") -> Compressor:
    """Return the compressor that a spec such as ``"topk(sparse_rate=0.99)"`` describes.

    A compressor is returned as it is. Raises ValueError, with the closest matches for an unknown
    name or argument.
    """
    compressor = build(spec) if isinstance(spec, str) else spec
    if not isinstance(compressor, Compressor):
        error = ValueError if isinstance(spec, str) else TypeError
        raise error(f"expected a Compressor or its spec string, not {spec!r}")
    return compressor


def require_signed(compressor: Compressor, source: str) -> None:
    if not compressor.accepts_negative:
        raise ValueError(f"{compressor} has unsigned levels, but {source} gives negative values")


def nested(spec: Compressor | str | None) -> Compressor:
    """Read a compressor's argument, where the bare word ``none`` has been parsed as None."""
    return RAW if spec is None else from_spec(spec)
