"""The Compressor interface, its result, and the exact compressor that all others fall back on."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias, overload

import numpy as np

from .. import _batches as batches
from .. import _tensors as tensors
from .._spec import Described, build, register
from .._tensors import Array, DType, Shape, Tensor
from .._wire.envelope import packed_length
from .._wire.fields import Form, PayloadError, expect, expect_list, read_array, reading, write_array
from .job import Job, State

Parts: TypeAlias = list[Any]

_SMALL = 2**16


@dataclass(frozen=True, eq=False)
class Compressed:
    """One compressed array. Get one from :meth:`Compressor.compress`."""

    _method: "Compressor"
    _parts: Parts = field(repr=False)
    _form: Form
    _fortran: bool = field(default=False, repr=False)

    @property
    def shape(self) -> Shape:
        return self._form.shape

    @property
    def dtype(self) -> DType:
        return self._form.dtype

    @property
    def nbytes(self) -> int:
        """The serialised size, with scales and positions but without a name, shape or spec."""
        return packed_length(self._parts)

    def to_scipy(self) -> Any:
        """Return the decompressed array as a ``scipy.sparse.coo_array``.

        SciPy has no half-precision or 0-d arrays, so those become float32 and shape (1,).
        """
        import scipy.sparse

        dense = np.atleast_1d(self._decode())
        return scipy.sparse.coo_array(
            tensors.widen(dense) if tensors.is_float(self.dtype) else dense
        )

    def _decode(self) -> Array:
        with reading(f"cannot decode {self._method}"):
            values = self._method._decode(self._parts, self._form)
        return np.asfortranarray(values) if self._fortran else values

    def _add_to(self, target: Tensor, sign: int = 1) -> None:
        """Only float32 may take a method's shortcut, since that skips the final cast."""
        method = type(self._method) if self.dtype == np.float32 else Compressor
        with reading(f"cannot decode {self._method}"), np.errstate(over="ignore", invalid="ignore"):
            method._add_to(self._method, target.reshape(-1), self._parts, self._form, sign)


class Compressor(Described, ABC):
    """An immutable description of a way to compress arrays. ``str()`` gives its spec.

    A subclass writes :meth:`compress_array` and :meth:`decompress_array`. Lists, ranks, dtypes
    and tensors that must travel exactly are handled here.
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
        done = self._compress_model(named, Job.start(seed, state, named, strict=True))
        results = [
            replace(done[name], _fortran=isinstance(item, np.ndarray) and item.flags.fnc)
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
            if scaled or compressed._method == RAW:
                return compressed._decode()
            return compressed._method._unscaled(compressed._parts, compressed.shape)
        if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(compressed):
            return np.asarray(compressed.toarray())
        raise TypeError(
            "decompress takes what compress returned, or a scipy.sparse array, "
            f"not {type(compressed).__name__}; use fedcomp.decode for bytes"
        )

    # Whether compress_array takes halves and GPU tensors as they are.
    _takes_any_tensor: ClassVar[bool] = False

    def _suits(self, size: int, peak: float) -> bool:
        """Whether a tensor can be compressed. If not, it travels exactly."""
        return True

    def _method_for(self, name: str, shape: Shape) -> "Compressor":
        """Return the compressor that will write this tensor's parts."""
        return self

    def _unsigned_part(self) -> "Compressor | None":
        """Return the part, if any, that refuses negative values."""
        return None

    def _shared_parts(self) -> list["Compressor"]:
        """Return the parts that work on a grid which all clients share."""
        return []

    def _why_not_summable(self) -> str:
        return (
            f"{self} lets each client choose its own scales, positions or codes, so the integers "
            "of two clients do not add up. Use a max-norm method, such as qsgd_max_norm"
        )

    def _require_signed(self, source: str) -> None:
        if part := self._unsigned_part():
            raise ValueError(f"{part} has unsigned levels, but {source} gives negative values")

    def _unscaled(self, parts: Parts, shape: Shape) -> Array:
        raise ValueError(f"{self} has no levels to show; scaled=False is for quantisers")

    def _compress_model(self, model: Mapping[str, Tensor], job: Job) -> dict[str, Compressed]:
        """Set aside what must not or need not be approximated, and compress the rest."""
        done, peaks, surveys = {}, {}, batches.surveys(model)
        for name, x in model.items():
            peak = surveys[name].peak if name in surveys else None
            if job.strict and peak is not None and not math.isfinite(peak):
                raise ValueError(
                    f"array {name} holds NaN or infinity, which {self} cannot compress; "
                    "fedcomp.encode sends such an array exactly"
                )
            if peak == 0:
                done[name] = Compressed(RAW, [], Form.of(x))
            elif peak and tensors.in_lossy_range(peak) and self._suits(tensors.size_of(x), peak):
                peaks[name] = peak
        done |= RAW._compress_model(
            {n: x for n, x in model.items() if n not in done and n not in peaks}, job
        )
        lossy = {name: model[name] for name in peaks}
        for name, parts in self._compress_lossy(lossy, peaks, job).items():
            done[name] = Compressed(self, parts, Form.of(model[name]))
        return done

    def _compress_lossy(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], job: Job
    ) -> dict[str, Parts]:
        done = {}
        for name, x in small_ones_fetched(model).items():
            x = tensors.solid(x) if self._takes_any_tensor else read_only(x)
            try:
                parts = self.compress_array(x, job.seed_for(name))
            except ValueError as error:
                raise ValueError(f"{self} cannot compress {name!r}: {error}") from error
            if not isinstance(parts, list | tuple):
                raise TypeError(f"compress_array of {self} must return a list of parts")
            done[name] = list(parts)
        return done

    def _decode(self, parts: Parts, form: Form) -> Array:
        if not tensors.is_float(form.dtype):
            raise PayloadError(f"a tensor of {form.dtype} must travel exactly")
        values = self._decompress(parts, form)
        if values.shape != form.shape:
            raise PayloadError(f"expected shape {form.shape}, but got {values.shape}")
        if not math.isfinite(tensors.peak(values)):
            raise PayloadError("the values are not finite")
        result: Array = tensors.cast(values, form.dtype)
        return np.require(result, requirements=["C", "W"])

    def _add_to(self, target: Tensor, parts: Parts, form: Form, sign: int) -> None:
        """Add or subtract the decoded values in place, wherever the flat, wide target is."""
        target += sign * tensors.beside(
            tensors.widen(self._decode(parts, form)).reshape(-1), target
        )

    def _decompress(self, parts: Parts, form: Form) -> Array:
        values = np.asarray(self.decompress_array(parts, form.shape))
        return values if tensors.is_float(values.dtype) else values.astype(np.float64)


class Composite(Compressor):
    """A compressor that works on a whole model and has no parts of its own to write."""

    def compress_array(self, x: Array, seed: int) -> Parts:
        raise TypeError(f"{self} has no one-array form; call compress")

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        raise TypeError(f"{self} has no one-array form; call decompress")


@register("raw")
class Raw(Composite):
    """Exact. No parts mean all zeros, and bools or integers that are all 0 or 1 take a bit."""

    @property
    def unbiased(self) -> bool:
        return True

    def _compress_model(self, model: Mapping[str, Tensor], job: Job) -> dict[str, Compressed]:
        return {name: exactly(x) for name, x in small_ones_fetched(model).items()}

    def _decode(self, parts: Parts, form: Form) -> Array:
        if not parts:
            return np.zeros(form.shape, form.dtype)
        (data,) = expect_list(parts, 1, "the parts")
        is_short = form.dtype.kind in "iu" and len(expect(data, bytes, "the values")) < form.nbytes
        if form.dtype == bool or is_short:
            packed = read_array(data, np.uint8, -(-form.size // 8), "the bits")
            flat = np.unpackbits(packed, count=form.size, bitorder="little")
            return flat.astype(form.dtype).reshape(form.shape)
        return read_array(data, form.dtype, form.size, "the values").reshape(form.shape).copy()


RAW = Raw()


def exactly(x: Tensor) -> Compressed:
    host = tensors.to_host(x)
    if not tensors.patterns(host).any():
        return Compressed(RAW, [], Form.of(host))
    is_binary = host.dtype.kind in "biu" and host.min() >= 0 and host.max() <= 1
    values = np.packbits(host, bitorder="little") if is_binary else host
    return Compressed(RAW, [write_array(values)], Form.of(host))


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


def nested(spec: Compressor | str | None) -> Compressor:
    """Read a compressor's argument, where the bare word ``none`` has been parsed as None."""
    return RAW if spec is None else from_spec(spec)
