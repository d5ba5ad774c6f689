"""How loops are compiled with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numpy.typing import NDArray

from .cache import LoopCache

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Scalar = TypeVar("_Scalar", bound=np.generic)

if numba.config.DISABLE_JIT:
    raise RuntimeError(
        "fedcomp's kernels cannot run as plain Python, so NUMBA_DISABLE_JIT must not be set"
    )


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    """Gives read-only arrays the code for writable ones, so that each loop is compiled once."""

    _known: frozenset[Any] = frozenset()

    @global_compiler_lock  # type: ignore[untyped-decorator]
    def compile(self, signature: Any) -> Any:
        general, given = tuple(map(_as_writable, signature)), tuple(signature)
        entry = super().compile(general)
        # Threads may all ask at once. A second entry would be ambiguous, and send every call here.
        if given != general and given not in self._known:
            self._known = self._known | {given}
            self._insert([kind._code for kind in given], entry, False)  # noqa: SLF001
        return entry


def _as_writable(kind: Any) -> Any:
    if isinstance(kind, types.BaseAnonymousTuple):
        return types.Tuple(list(map(_as_writable, kind)))
    return kind.copy(readonly=False) if isinstance(kind, types.Array) else kind


def compiled(function: _Function) -> _Function:
    """Compile on first use, and keep the machine code on disk.

    Pass what it reads through :func:`readable`, and a caller's array that it changes through
    :func:`writable`.
    """
    return _dispatcher(function, nogil=True)


def brief(function: _Function) -> _Function:
    """As :func:`compiled`, for a loop that nearly always ends within some tens of microseconds.

    It keeps the GIL. Handing that to a waiting thread takes some 50 microseconds in a virtual
    machine, and no thread runs Python meanwhile.
    """
    return _dispatcher(function, nogil=False)


def _dispatcher(function: _Function, *, nogil: bool) -> _Function:
    options = {"nopython": True, "nogil": nogil, "error_model": "numpy", "boundscheck": None}
    dispatcher = _Dispatcher(function, targetoptions=options)
    dispatcher._cache = LoopCache(function)  # noqa: SLF001
    return cast(_Function, dispatcher)


def inlined(function: _Function) -> _Function:
    """Mark a helper of compiled loops. It must neither allocate nor return an array.

    Counting references to its array arguments made the range coder 40% slower, so that is off.
    """
    return cast(_Function, numba.njit(forceinline=True, error_model="numpy", _nrt=False)(function))


def summing(function: _Function) -> _Function:
    """As :func:`inlined`, for a helper that may add in any order, which lets its sums vectorise.

    Their last bits then depend on the processor, so nothing that is decoded may rest on them.
    """
    options = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    return cast(_Function, numba.njit(fastmath={"reassoc"}, **options)(function))


@summing
def plus(total: Any, term: Any) -> Any:
    """Add to a running sum in any order, inside a loop whose other arithmetic must stay exact."""
    return total + term


@inlined
def larger_magnitude(best: Any, value: Any) -> Any:
    """Track a float32 peak as its int32 pattern, which vectorises and does not lose a NaN."""
    return max(best, np.int32(np.float32(value).view(np.int32) & np.int32(0x7FFFFFFF)))


def readable(array: NDArray[Any], dtype: type[np.generic] | None = None) -> NDArray[Any]:
    """Return the array if it is aligned, contiguous and of any type given, or else a copy."""
    found = np.asarray(array, dtype, "C")
    return found if found.flags.aligned else found.copy()


def writable(array: NDArray[_Scalar]) -> NDArray[_Scalar]:
    if not array.flags.behaved:
        raise ValueError("a kernel cannot change an array that is read-only or unaligned")
    return array
