"""Keeps a client's state in private files, since Flower loses a context that is slow to save.

Each file is named after its holder and its content. Holders of one content share it through hard
links, so the disk has one copy for as long as anybody needs it.
"""

import contextlib
import itertools
import os
import re
import secrets
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcomp._session.state_container import Buffer
from fedcomp._spec import options
from fedcomp_kernels import parallel

_PIECE = 2**23
_NO_SCOPE = "run"
_NAME = re.compile(rf"({_NO_SCOPE}|[0-9a-f]{{16}})-([0-9a-f]{{16}})-([0-9a-f]{{16}})")
# No hook runs when a run ends, so a file is removed once it has been left alone this long.
_STALE_SECONDS = 2 * 24 * 3600
# The oldest go sooner, once the folder holds more than this.
_CAP_KEY, _DEFAULT_CAP = "FEDCOMP_STATE_MAX_BYTES", 8 * 10**9


class Token(NamedTuple):
    """The name of a file, in three parts of hex digits.

    Attributes
    ----------
    scope
        For a model that a later run may ask for: which run's successors may find it.
    holder
        Who keeps it. A holder has one file at a time.
    content
        What it holds. Only files that are equal in this are worth comparing.
    """

    scope: str
    holder: str
    content: str

    @classmethod
    def new(cls) -> "Token":
        return cls(_NO_SCOPE, secrets.token_hex(8), secrets.token_hex(8))

    @classmethod
    def parse(cls, value: object) -> "Token | None":
        found = _NAME.fullmatch(value) if isinstance(value, str) else None
        return cls(*found.groups()) if found else None

    @property
    def outlives_its_run(self) -> bool:
        return self.scope != _NO_SCOPE

    @property
    def path(self) -> Path:
        return folder() / f"{self}.state"

    def __str__(self) -> str:
        return "-".join(self)


def folder() -> Path:
    if chosen := os.environ.get("FEDCOMP_STATE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / "fedcomp-state"


def write(pieces: Sequence[Buffer], token: Token) -> None:
    """Make a token's file, whole, and then remove any other that its holder has."""
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    files = [found for path in folder().glob("*.state") if (found := Token.parse(path.stem))]
    earlier = [found for found in files if found[:2] == token[:2]]
    remove(token)  # Renaming over a file makes ext4 write the new one out at once.
    if not any(_link(found, token, pieces) for found in files if found.content == token.content):
        _sweep([found.path for found in earlier], sum(map(len, pieces)))
        descriptor, partial = tempfile.mkstemp(".part", f"{token}.", folder())  # It is private.
        try:
            with open(descriptor, "wb") as file:
                file.writelines(pieces)
            os.replace(partial, token.path)
        finally:
            Path(partial).unlink(missing_ok=True)
    for found in set(earlier) - {token}:
        remove(found)


def find(scope: str) -> dict[str, Token]:
    """Return the files in a scope, by their content."""
    tokens = (Token.parse(path.stem) for path in folder().glob(f"{scope}-*.state"))
    return {token.content: token for token in tokens if token}


def read(token: Token) -> Buffer:
    """Threads share the work, most of which is to fill fresh pages."""
    path = token.path
    data = np.empty(path.stat().st_size, np.uint8).data

    def fill(start: int) -> None:
        with path.open("rb") as file:
            file.seek(start)
            piece = np.asarray(data[start : start + _PIECE])
            piece[file.readinto(piece.data) :] = 0  # In case it has just been cut short.

    parallel.each(fill, range(0, len(data), _PIECE), len(data))
    return data


def remove(token: Token) -> None:
    with contextlib.suppress(OSError):
        token.path.unlink()


def _link(existing: Token, token: Token, pieces: Sequence[Buffer]) -> bool:
    """The other file is compared first, since another server chose what is in it."""
    from fedcomp_kernels.copying import are_equal  # Importing the mod must not import Numba.

    try:
        data = np.asarray(np.memmap(existing.path, np.uint8, "r"))
        runs = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
        pairs = zip(runs, pieces, strict=True)
        if not are_equal([(data[a:b], np.frombuffer(piece, np.uint8)) for (a, b), piece in pairs]):
            return False
        os.utime(existing.path)
        os.link(existing.path, token.path)
    except (OSError, ValueError):  # It has just gone or is short, or the file system has no links.
        return False
    return True


def _sweep(spared: Sequence[Path], size: int) -> None:
    """Remove stale files, and then the oldest until there is room for one in place of those."""
    cap = options.cap(_CAP_KEY, os.environ.get(_CAP_KEY))
    room, found = (cap or max(_DEFAULT_CAP, 4 * size)) - size, []
    for path in folder().iterdir():
        is_ours = Token.parse(path.name.partition(".")[0]) and path.suffix in (".state", ".part")
        with contextlib.suppress(OSError):  # Another node may be sweeping too.
            if is_ours and path not in spared:
                status = path.stat()
                found.append((status.st_mtime, status.st_size // max(status.st_nlink, 1), path))
    for changed, share, path in sorted(found, reverse=True):
        room -= share
        if changed < time.time() - _STALE_SECONDS or (room < 0 and path.suffix == ".state"):
            with contextlib.suppress(OSError):
                path.unlink()
