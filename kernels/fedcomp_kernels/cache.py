"""Keeps Numba's machine code in the user's cache folder, under a hash of this package's source.

Numba's own cache lies beside the source, so it goes whenever Flower deletes an app's environment.
It also misses changes to inlined files, and fails on a full disk or a damaged index. Here each
compiled loop is one checksummed file, and any fault only means that it is compiled again.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import platform
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, codegen, compiler, serialize
from numba.core.runtime import rtsys

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The name and features of a processor whose code nearly every machine of this architecture runs.
_AVX2 = "+avx,+avx2,+bmi,+bmi2,+lzcnt,+movbe,+popcnt,+sse3,+sse4.1,+sse4.2,+ssse3"
PORTABLE = ("x86-64", _AVX2) if platform.machine() in ("x86_64", "AMD64") else ("generic", "")


class LoopCache(caching.NullCache):  # type: ignore[misc]
    """Takes the place of the cache in one function's dispatcher."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache sets up its whole compiler here, which takes a third of a second.
        rtsys.initialize(context)
        triple, *own = context.codegen().magic_tuple()
        for processor in [own, PORTABLE] if runs_portable_code() else [own]:
            with contextlib.suppress(Exception):
                data = self._path(signature, (triple, *processor)).read_bytes()
                checksum, saved = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
                if checksum == hashlib.sha256(saved).digest():
                    # This is the user's own file, and Numba has no other format for it.
                    return compiler.CompileResult._rebuild(context, *pickle.loads(saved))  # noqa: SLF001
        _say_that_it_compiles()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # It holds addresses in this process.
            return
        with contextlib.suppress(Exception):
            saved = serialize.dumps(result._reduce())  # noqa: SLF001
            path = self._path(result.signature.args, result.codegen.magic_tuple())
            path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
            partial = path.with_suffix(f".{secrets.token_hex(8)}")
            try:
                partial.write_bytes(hashlib.sha256(saved).digest() + saved)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, signature: Any, target: tuple[str, ...]) -> Path:
        variant = str([tuple(signature), target, numba.config.BOUNDSCHECK])
        return folder() / f"{self._name}-{hashlib.sha256(variant.encode()).hexdigest()[:20]}.nbc"


@functools.cache
def folder() -> Path:
    package = Path(__file__).parent
    sources = sorted(path for path in package.rglob("*.py") if path.parent != package / "gpu")
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {np.__version__}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache") / "fedcomp" / "kernels" / digest.hexdigest()[:20]


@functools.cache
def runs_portable_code() -> bool:
    """Whether this processor has every feature that :data:`PORTABLE` names."""
    needed = set(filter(None, PORTABLE[1].split(",")))
    return needed <= set(codegen.get_host_cpu_features().split(","))


@functools.cache
def _say_that_it_compiles() -> None:
    logging.getLogger("fedcomp").warning(
        "fedcomp: compiling its kernels, which can take a minute. They are cached for later runs. "
        "Where no cache lasts, as in a container, run `fedcomp warm` as you build the image"
    )
