"""What reading a file gives."""

from dataclasses import dataclass, field

from fedcomp._arrays.tensors import Array


@dataclass
class Contents:
    """A file's tensors, and a remark on anything that was changed or left out on the way."""

    arrays: dict[str, Array]
    notes: list[str] = field(default_factory=list)
