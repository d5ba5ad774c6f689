"""How loops are compiled with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from .cache import LoopCache

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Scalar = TypeVar("_Scalar", bound=np.generic)

if numba.config.DISABLE_JIT:
    raise RuntimeError(
        "fedcomp's kernels cannot run as plain Python, so NUMBA_DISABLE_JIT must not be set"
    )


def compiled(function: _Function) -> _Function:
    """Compile on first use, and keep the machine code on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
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


def frozen(array: NDArray[Any], dtype: type[_Scalar]) -> NDArray[_Scalar]:
    """Return a read-only, aligned, contiguous view or copy, so each loop is compiled once."""
    view = np.asarray(array, dtype, order="C").view()
    view = view if view.flags.aligned else view.copy()
    view.setflags(write=False)
    return view
