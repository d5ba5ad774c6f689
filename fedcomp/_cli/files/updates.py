"""The update between two saved models."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._output import FileError


def aligned(
    before: Mapping[str, Array], after: Mapping[str, Array], paths: list[Path]
) -> dict[str, Array]:
    """Return ``before`` under the names of ``after``. Numbered arrays are paired by position."""
    first, second = paths
    is_numbered = _are_numbers(before) or _are_numbers(after)
    if before.keys() != after.keys() and is_numbered:
        if len(before) != len(after):
            raise FileError(f"{first} has {len(before)} tensors, and {second} has {len(after)}")
        pairs = list(zip(_in_order(before), _in_order(after), strict=True))
    elif odd := [name for name in (*before, *after) if name not in before or name not in after]:
        has, lacks = (first, second) if odd[0] in before else (second, first)
        raise FileError(
            f"{has} has the tensor {odd[0]!r}, and {lacks} does not ({len(odd)} names differ)"
        )
    else:
        pairs = [(name, name) for name in after]
    for old, new in pairs:
        if before[old].shape != after[new].shape:
            raise FileError(
                f"{old!r} has shape {before[old].shape} in {first}, "
                f"but {new!r} has {after[new].shape} in {second}"
            )
    return {new: before[old] for old, new in pairs}


def difference(before: dict[str, Array], after: dict[str, Array]) -> dict[str, Array]:
    """Return ``after - before``, emptying both on the way so that memory is given back.

    Tensors that travel exactly keep their values, if they changed.
    """
    update = {}
    for name in list(after):
        start, x = before.pop(name), after.pop(name)
        if tensors.can_round(x) and tensors.can_round(start):
            update[name] = np.asarray(tensors.widen(x) - tensors.widen(start))
        else:
            update[name] = np.zeros_like(x) if tensors.identical(x, start) else x
    return update


def _in_order(names: Collection[str]) -> list[str]:
    """A .safetensors file puts 10 before 2."""
    if _are_numbers(names):
        return sorted(names, key=lambda name: int(name.removeprefix("arr_")))
    return list(names)


def _are_numbers(names: Collection[str]) -> bool:
    return all(re.fullmatch(r"(arr_)?\d+", name) for name in names)
