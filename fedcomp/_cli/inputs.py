"""Reads the files that a command was given."""

from pathlib import Path

from .._files.contents import Contents, FileError
from .._payload import Payload
from .._wire.envelope import START
from .._wire.fields import PayloadError
from .text import remark

FORMATS = ".npz, .npy, .safetensors or a PyTorch checkpoint"


def say_notes(path: Path, contents: Contents) -> None:
    """Call this once the file has proved usable, so that a failure gets one line."""
    for note in contents.notes:
        remark(f"{path}: {note}")


def payload_in(path: Path) -> tuple[Payload, int]:
    """Return a file's payload and its size."""
    with path.open("rb") as file:
        if (data := file.read(len(START))) != START:
            raise FileError(f"{path} is not a fedcomp payload, which `fedcomp encode` writes")
        data += file.read()
    try:
        return Payload(data), len(data)
    except PayloadError as error:
        raise FileError(f"{path}: {error}") from error
