"""Applies a download's differences on a client's GPU, where its app will want the model."""

from collections.abc import Callable
from typing import Any

from fedcomp._arrays import backend
from fedcomp._lattice.tensor import LatticeTensor, Version
from fedcomp._wire import integers

from .changes import Change, LatticeDelta

# A tensor of fewer values is as quick on the host.
_SMALLEST = 2**16


class Device:
    """A torch device, and the integers that the latest download has left on it.

    They also come back to the host, for the client's state. The version's digest is checked there,
    so it covers both what the device worked out and what is saved.
    """

    def __init__(self, device: Any) -> None:
        self.device = device
        self._resident: dict[int, tuple[LatticeTensor, Any]] = {}

    def apply(
        self, version: Version, change_of: Callable[[str], Change]
    ) -> dict[str, LatticeTensor]:
        """Return the new tensors. Those left out are for the host, which says what is wrong."""
        suited = {
            name: (held, change, streams)
            for name, held in version.items()
            if held.tensor_spec.size >= _SMALLEST and held.has_centres
            if isinstance(change := change_of(name), LatticeDelta) and change.stays
            if (streams := _rice_streams(change.data, held.tensor_spec.size))
        }
        if not suited:
            return {}
        gpu, before = backend.gpu(), [held.integers for held, _, _ in suited.values()]
        placed = gpu.place(before, self.device)
        targets = [segment for x in placed for segment in x.split(integers.SEGMENT)]
        try:
            fitted = iter(gpu.add_rice(targets, [x for *_, own in suited.values() for x in own]))
        except ValueError:
            return {}
        found = {}
        for name, there, data in zip(suited, placed, gpu.fetch(placed), strict=True):
            held, change, streams = suited[name]
            if all([next(fitted) for _ in streams]):  # noqa: C419 (it must take all of its own)
                moved = data.view(held.integers.dtype)
                found[name] = new = LatticeTensor(
                    held.tensor_spec, held.lattice, moved, change.bounds
                )
                self._resident[id(new)] = new, there
        return found

    def take(self, held: LatticeTensor) -> Any:
        """Return a tensor's integers on the device, if they are there, and let go of them."""
        return self._resident.pop(id(held), (None, None))[1]

    def clear(self) -> None:
        self._resident.clear()


def _rice_streams(data: Any, size: int) -> list[bytes] | None:
    streams = data if isinstance(data, list) and size > integers.SEGMENT else [data]
    is_whole = len(streams) == -(-size // integers.SEGMENT) and set(map(type, streams)) == {bytes}
    return streams if is_whole and integers.is_rice(streams) else None
