"""The arrays that fedcomp accepts, and the few operations needed on both NumPy and CUDA ones.

A ``Tensor`` is a contiguous native-endian ndarray, a torch tensor on a GPU, or a Difference in
either place. torch is never imported here: whoever holds a torch tensor has imported it already.
"""

import functools
import io
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedcomp_kernels.operands import Difference, MagnitudeStats
from fedcomp_kernels.reference import LARGEST_HALF

from . import backend
from .backend import Backend

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]
Tensor: TypeAlias = Any
Model: TypeAlias = Mapping[str, Tensor]

FLOAT32 = np.dtype(np.float32)
# A type's position here is its code on the wire, so only append.
DTYPE_NAMES = (
    *("float32", "float64", "float16", "bfloat16", "bool", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "complex64", "complex128"),
)
MAX_VALUES = 2**31 - 1

_HOST_TYPES = np.ndarray, np.generic
_LARGEST = {
    **LARGEST_HALF,
    "float32": float(np.finfo(np.float32).max),
    "float64": sys.float_info.max,
}
# Between these peaks, float32 steps and their reciprocals neither overflow nor vanish.
_PEAK_RANGE = 2.0**-90, 2.0**90


class TensorSpec(NamedTuple):
    """A tensor's type and shape."""

    dtype: DType
    shape: Shape

    @classmethod
    def of(cls, x: Tensor) -> "TensorSpec":
        return _spec(x.dtype, x.shape)

    def write(self) -> list[Any]:
        """Return the two fields that stand for it on the wire."""
        return [DTYPE_NAMES.index(dtype_name(self.dtype)), list(self.shape)]

    def widened(self) -> "TensorSpec":
        """Return the type and shape in which a difference between such float tensors is taken."""
        return self if self.dtype.itemsize >= 4 else TensorSpec(FLOAT32, self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@functools.lru_cache(maxsize=4096)
def _spec(dtype: Any, shape: Shape) -> TensorSpec:
    return TensorSpec(_native(dtype), tuple(shape))


@functools.lru_cache(maxsize=4096)
def npy_bytes(tensor_spec: TensorSpec) -> int:
    """Return a tensor's size in NumPy's file format, which is how Flower sends it."""
    return len(npy_header(tensor_spec)) + tensor_spec.nbytes


@functools.lru_cache(maxsize=4096)
def npy_header(tensor_spec: TensorSpec) -> bytes:
    header = {"descr": tensor_spec.dtype.str, "fortran_order": False, "shape": tensor_spec.shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def check(name: str, value: object) -> None:
    """Refuse a caller's array, by name, if fedcomp cannot take it."""
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(value, torch.Tensor)
    if not is_torch and not isinstance(value, _HOST_TYPES):
        raise TypeError(f"{name!r} is a {type(value).__name__}, not a NumPy array or torch tensor")
    x: Tensor = value
    if dtype_name(x.dtype) not in DTYPE_NAMES:
        raise TypeError(f"{name!r} has dtype {x.dtype}; fedcomp takes {', '.join(DTYPE_NAMES)}")
    if size_of(x) > MAX_VALUES:
        raise ValueError(f"{name!r} has {size_of(x)} values; split it into parts under 2^31")
    if is_torch and str(x.layout) != "torch.strided":
        raise TypeError(f"{name!r} has layout {x.layout}; call .to_dense() on it first")
    if is_torch and hasattr(x, "full_tensor"):
        raise TypeError(f"{name!r} is a DTensor; call .full_tensor() on it first")
    if is_torch and size_of(x) and not x.data_ptr() and x.device.type in ("cpu", "cuda", "meta"):
        raise TypeError(f"{name!r} is a {type(x).__name__} on {x.device} with no values of its own")


def as_tensor(name: str, value: object, *, may_stay: bool = False) -> Tensor:
    """Check a caller's array and bring it to standard form, without ever writing to it.

    If it ``may_stay``, a real tensor that no kernel takes is left on its GPU, for the caller to
    fetch together with others.
    """
    check(name, value)
    x: Tensor = value
    if on_host(x):
        x = np.asarray(x, dtype_of(x), "C")
        return x if x.flags.aligned else x.copy()
    x = x.detach().resolve_conj().resolve_neg().contiguous()
    stays = is_operand(x) or (may_stay and not x.is_complex())
    return x if stays and _has_kernels(x) else to_host(x)


def is_operand(x: Tensor) -> bool:
    """Whether a GPU's kernels take a tensor of this type and size."""
    return is_float(dtype := dtype_of(x)) and dtype.itemsize <= 4 and size_of(x) > 0


def _has_kernels(x: Tensor) -> bool:
    return bool(x.is_cuda) and backend.gpu_works(x.device)


@functools.cache
def dtype_name(dtype: Any) -> str:
    """Name a NumPy or torch dtype, whatever its byte order."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


@functools.cache
def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # It takes most of a second, which a client would pay for each message.

        dtype: DType = np.dtype(ml_dtypes.bfloat16)
    else:
        dtype = np.dtype(name)
    return dtype


def dtype_of(x: Tensor) -> DType:
    return _native(x.dtype)


@functools.cache
def _native(dtype: Any) -> DType:
    return dtype_named(dtype_name(dtype))


def size_of(x: Tensor) -> int:
    return math.prod(x.shape)


@functools.cache
def is_float(dtype: DType) -> bool:
    return dtype_name(dtype) in _LARGEST


def on_host(x: Tensor) -> bool:
    return isinstance(x.values if type(x) is Difference else x, _HOST_TYPES)


def namespace(x: Tensor) -> Any:
    """Return NumPy or torch, whichever works where ``x`` is."""
    return np if on_host(x) else sys.modules["torch"]


def materialize(x: Tensor) -> Tensor:
    """Work out a Difference, where it is."""
    if not isinstance(x, Difference):
        return x
    return kernels_for(x)[0].gather([x], [None])[0].reshape(x.shape)


def to_host(x: Tensor) -> Array:
    if on_host(x := materialize(x)):
        return np.asarray(x)
    if dtype_name(x.dtype) == "bfloat16":
        return np.asarray(x.view(sys.modules["torch"].int16).cpu().numpy()).view(dtype_of(x))
    return np.asarray(x.cpu().numpy())


def to_torch(x: Array) -> Tensor:
    """Return a CPU tensor, which shares the array's memory if that can be written."""
    torch, x = sys.modules["torch"], np.require(x, requirements="W")
    if dtype_name(x.dtype) == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def beside(values: Tensor, x: Tensor) -> Tensor:
    """Move float32, float64, bool or integer ``values`` to wherever ``x`` is."""
    if on_host(x):
        return to_host(values)
    if not on_host(values):
        return values.to(x.device)
    return backend.gpu().place([values.reshape(-1)], x.device)[0].reshape(values.shape)


def widen(x: Tensor) -> Tensor:
    """Return half-precision floats as float32, and wider ones as they are."""
    if x.dtype.itemsize >= 4:
        return materialize(x) if type(x) is Difference else x
    return x.astype(np.float32) if on_host(x) else x.float()


def as_floats(flags: Tensor) -> Tensor:
    """Return bools as float32."""
    return flags.astype(np.float32) if on_host(flags) else flags.float()


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Convert finite floats to a float type, stopping at its largest value."""
    if dtype_of(x := materialize(x)) == dtype:
        return x
    limit = min(_LARGEST[dtype_name(dtype)], _LARGEST[dtype_name(x.dtype)])
    if not on_host(x):
        return x.clamp(-limit, limit).to(getattr(sys.modules["torch"], dtype.name))
    x = widen(x)
    if dtype.itemsize < x.dtype.itemsize:
        # Always by way of float32, so that no library's rounding of float64 to a half matters.
        x = np.clip(x, -limit, limit).astype(np.float32, copy=False)
    return np.asarray(x).astype(dtype, copy=False)


def kernels_for(x: Tensor) -> tuple[Backend, Tensor]:
    """Return the back end for a float tensor, and the flat operand to give it."""
    kernels = backend.cpu() if on_host(x) else backend.gpu()
    return kernels, x if isinstance(x, Difference) else x.reshape(-1)


def magnitude_stats(x: Tensor) -> MagnitudeStats:
    if dtype_of(x) == np.float64:
        magnitudes = np.abs(x)
        with np.errstate(over="ignore"):
            return MagnitudeStats(float(magnitudes.max(initial=0)), float(magnitudes.sum()))
    kernels, operand = kernels_for(x)
    return kernels.magnitude_stats_all([operand])[0]


def peak(x: Tensor) -> float:
    """Return a float tensor's largest magnitude, which is not finite if any value is not."""
    return magnitude_stats(x).peak


def dot(a: Tensor, b: Tensor) -> float:
    """Return the dot product of two flat tensors in one place, taken in float64."""
    if not on_host(a):
        return float(a.double() @ b.double())
    if a.dtype == b.dtype == FLOAT32:
        return backend.cpu().dot(a, b)
    return float(np.einsum("i,i", a, b, dtype=float))


def energy(x: Tensor) -> float:
    """Return the sum of the squares of a float32 or float64 tensor, taken in float64."""
    flat = x.reshape(-1)
    if on_host(x):
        return dot(flat, flat)
    torch = sys.modules["torch"]
    return float(
        sum(torch.linalg.vector_norm(p, dtype=torch.float64) ** 2 for p in flat.split(2**24))
    )


def in_lossy_range(largest: float) -> bool:
    """Whether float32 arithmetic is safe on a tensor with this peak."""
    return largest == 0 or _PEAK_RANGE[0] <= largest <= _PEAK_RANGE[1]


def can_round(x: Tensor) -> bool:
    """Whether a tensor may be approximated: finite floats, of a size that float32 can handle."""
    return is_float(dtype_of(x)) and in_lossy_range(peak(x))


def patterns(x: Array) -> Array:
    """View an array's bits as flat signed integers."""
    return np.ascontiguousarray(x).reshape(-1).view(pattern_type(x.dtype))


def digest(x: Array) -> bytes:
    """Hash an array's bits, to tell it from others in this process."""
    return xxhash.xxh3_128_digest(patterns(x).data)


@functools.cache
def pattern_type(dtype: DType) -> DType:
    return np.dtype(f"i{min(dtype.itemsize, 8)}")


def identical(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have the same type, shape and bits."""
    if tuple(a.shape) != tuple(b.shape) or dtype_of(a) != dtype_of(b):
        return False
    if on_host(a) or on_host(b) or a.device != b.device:
        left, right = patterns(to_host(a)), patterns(to_host(b))
        starts = range(0, len(left), 2**18)  # In pieces, so that a difference ends it early.
        return all(np.array_equal(left[i : i + 2**18], right[i : i + 2**18]) for i in starts)
    if a.data_ptr() == b.data_ptr():
        return True
    byte = sys.modules["torch"].uint8
    return bool(a.reshape(-1).view(byte).equal(b.reshape(-1).view(byte)))
