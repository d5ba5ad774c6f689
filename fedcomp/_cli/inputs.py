"""Reads the files that a command was given."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fedcomp._output import FileError, check_target
from fedcomp._spec import options
from fedcomp._wire.envelope import START
from fedcomp._wire.fields import PayloadError

from .files.contents import Contents, listed
from .files.read import read
from .text import remark

FORMATS = "a PyTorch, safetensors, NumPy or Keras file, or a save_pretrained folder"

_Read = TypeVar("_Read")


def add_key_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--key",
        action="append",
        metavar="NAME",
        help="the entry that holds the model, where a file has several. May be repeated",
    )


def read_all(paths: list[Path], keys: list[str] | None, output: Path | None) -> list[Contents]:
    """Read the files, of which at least one must have the ``keys``, and none be the output."""
    found = [read(path, options.split(keys or [])) for path in paths]
    if keys and not any(contents.has_keys for contents in found):
        names = dict.fromkeys(name.partition(".")[0] for x in found for name in x.entries)
        raise FileError(
            f"{paths[-1]} has no tensors under {', '.join(keys)}. It has {listed(names, 12)}"
        )
    if output:
        check_target(output, *(path for contents in found for path in contents.sources))
    return found


def say_notes(path: Path, contents: Contents) -> None:
    """Call this once the file has proved usable, so that a failure gets one line."""
    for note in contents.notes:
        remark(f"{path}: {note}")


def payload_in(path: Path, read: Callable[[bytes], _Read]) -> tuple[_Read, int]:
    """Return a file's payload, as ``read`` gives it, and its size."""
    with path.open("rb") as file:
        if (data := file.read(len(START))) != START:
            raise FileError(f"{path} is not a fedcomp payload, which `fedcomp encode` writes")
        data += file.read()
    try:
        return read(data), len(data)
    except PayloadError as error:
        raise FileError(f"{path}: {error}") from error
