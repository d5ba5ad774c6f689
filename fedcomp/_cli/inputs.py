"""Reads the files that a command was given."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fedcomp._output import FileError
from fedcomp._wire.envelope import START
from fedcomp._wire.fields import PayloadError

from .files.contents import Contents
from .text import remark

FORMATS = ".npz, .npy, .safetensors or a PyTorch checkpoint"

_Read = TypeVar("_Read")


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
