"""Reads the files that a command was given."""

from pathlib import Path

from .._files.errors import FileError
from .._files.read import read
from .._payload import Payload
from .._tensors import Array
from .._wire.envelope import START
from .._wire.fields import PayloadError
from .text import remark

FORMATS = ".npz, .npy, .safetensors or a PyTorch checkpoint"


def arrays_in(path: Path) -> dict[str, Array]:
    contents = read(path)
    for note in contents.notes:
        remark(f"{path}: {note}")
    return contents.arrays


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
