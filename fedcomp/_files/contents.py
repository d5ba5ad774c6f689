"""What reading a file gives, and the error for one that cannot be read or written."""

from dataclasses import dataclass, field

from .._tensors import Array


class FileError(ValueError):
    """The message is one line, and names the file."""


@dataclass
class Contents:
    """A file's tensors, and a remark on anything that was changed or left out on the way."""

    arrays: dict[str, Array]
    notes: list[str] = field(default_factory=list)
