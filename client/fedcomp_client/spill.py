"""Keeps a large state in a private file, since Flower loses a context that is slow to save."""

import contextlib
import os
import re
import secrets
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedcomp._session.state_container import Buffer
from fedcomp._spec import options
from fedcomp_kernels import parallel

_PIECE = 2**24
_TOKEN = re.compile(r"[0-9a-f]{32}")
# No hook runs when a run ends, so a file is removed once it has been left alone this long.
_STALE_SECONDS = 2 * 24 * 3600
# The oldest go sooner, once the folder holds more than this.
_CAP_KEY, _DEFAULT_CAP = "FEDCOMP_STATE_MAX_BYTES", 8 * 10**9


def folder() -> Path:
    if chosen := os.environ.get("FEDCOMP_STATE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / "fedcomp-state"


def is_token(value: object) -> bool:
    return isinstance(value, str) and bool(_TOKEN.fullmatch(value))


def write(pieces: Sequence[Buffer], token: str | None) -> str:
    """Replace a token's file with a whole new one, or start a new one. Return the token."""
    token = token or secrets.token_hex(16)
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    _sweep(token, sum(map(len, pieces)))
    descriptor, partial = tempfile.mkstemp(".part", f"{token}.", folder())  # For its owner only.
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        remove(token)  # Renaming over a file makes ext4 write the new one out at once.
        os.replace(partial, _path(token))
    finally:
        Path(partial).unlink(missing_ok=True)
    return token


def read(token: str) -> Buffer:
    """Threads share the work, most of which is to fill fresh pages."""
    path = _path(token)
    data = np.empty(path.stat().st_size, np.uint8).data

    def fill(start: int) -> None:
        with path.open("rb") as file:
            file.seek(start)
            piece = np.asarray(data[start : start + _PIECE])
            piece[file.readinto(piece.data) :] = 0  # In case it has just been cut short.

    parallel.each(fill, range(0, len(data), _PIECE), len(data))
    return data


def remove(token: str) -> None:
    with contextlib.suppress(OSError):
        _path(token).unlink()


def _path(token: str) -> Path:
    return folder() / f"{token}.state"


def _sweep(token: str, size: int) -> None:
    """Remove stale files, and then the oldest until there is room to replace this token's."""
    cap = options.cap(_CAP_KEY, os.environ.get(_CAP_KEY))
    room, found = (cap or max(_DEFAULT_CAP, 4 * size)) - size, []
    for path in folder().iterdir():
        is_ours = is_token(path.name.partition(".")[0]) and path.suffix in (".state", ".part")
        with contextlib.suppress(OSError):  # Another node may be sweeping too.
            if is_ours and path != _path(token):
                found.append(((status := path.stat()).st_mtime, status.st_size, path))
    for changed, length, path in sorted(found, reverse=True):
        room -= length
        if changed < time.time() - _STALE_SECONDS or (room < 0 and path.suffix == ".state"):
            with contextlib.suppress(OSError):
                path.unlink()
