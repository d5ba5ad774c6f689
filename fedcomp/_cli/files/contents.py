"""What reading a file gives."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedcomp._arrays.tensors import Array


@dataclass
class Contents:
    """A file's tensors, and a remark on anything that was changed or left out on the way.

    Attributes
    ----------
    is_ordered
        Whether the format keeps the order that the model gave.
    sources
        The files that were read, if they are not the one that was named.
    has_keys, entries
        Whether the user's keys chose the tensors, and the names that there were to choose from.
    """

    arrays: dict[str, Array]
    notes: list[str] = field(default_factory=list)
    is_ordered: bool = True
    sources: list[Path] = field(default_factory=list)
    has_keys: bool = False
    entries: Collection[str] = ()


def under_keys(named: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """Return what lies under all of these keys, or else nothing. A lone key leaves the names."""
    found = [{n: x for n, x in named.items() if f"{n}.".startswith(f"{key}.")} for key in keys]
    prefix = f"{keys[0]}." if len(keys) == 1 else ""
    return {n.removeprefix(prefix): x for each in found for n, x in each.items() if all(found)}


def listed(names: Iterable[object], most: int = 4) -> str:
    shown = [repr(str(name)) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
