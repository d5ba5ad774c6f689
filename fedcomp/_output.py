"""Writes files whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path


class FileError(ValueError):
    """The message is one line, and names the file."""


def check_target(path: Path, *inputs: Path) -> None:
    """Refuse a path that cannot be written, or that is one of the inputs by any name."""
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is not an ordinary file")
    if not path.parent.is_dir():
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise FileError(f"cannot write {path}: it is an input. Choose another name")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which takes the place of ``path`` only if all goes well."""
    check_target(path)
    target = path.resolve()  # A link keeps pointing at the file.
    partial = target.with_name(f".fedcomp-{secrets.token_hex(8)}{path.suffix.lower()}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
