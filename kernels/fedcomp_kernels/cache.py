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
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class LoopCache(caching.NullCache):  # type: ignore[misc]
    """Takes the place of the cache in one function's dispatcher."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own cache sets up its whole compiler here, which takes a third of a second.
        rtsys.initialize(context)
        with contextlib.suppress(Exception):
            data = self._path(signature, context.codegen()).read_bytes()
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
            path = self._path(result.signature.args, result.codegen)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial = path.with_suffix(f".{secrets.token_hex(8)}")
            try:
                partial.write_bytes(hashlib.sha256(saved).digest() + saved)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path:
        variant = str([tuple(signature), codegen.magic_tuple(), numba.config.BOUNDSCHECK])
        return _folder() / f"{self._name}-{hashlib.sha256(variant.encode()).hexdigest()[:20]}.nbc"


@functools.cache
def _folder() -> Path:
    package = Path(__file__).parent
    sources = sorted(path for path in package.rglob("*.py") if path.parent != package / "gpu")
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {np.__version__}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or Path.home() / ".cache") / "fedcomp" / "kernels" / digest.hexdigest()[:20]


@functools.cache
def _say_that_it_compiles() -> None:
    logging.getLogger("fedcomp").warning(
        "fedcomp: compiling its kernels, which can take a minute. They are cached for later runs"
    )
