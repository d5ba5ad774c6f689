"""Pairs the tensors of two files of one model, which libraries name and list in their own ways."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import stride_for
from fedcomp._arrays.tensors import Array
from fedcomp._content.exactness import has_two_values
from fedcomp._output import FileError

from .contents import Contents, listed

# DataParallel's part of a name, and that of PEFT's adapter, which it leaves out of its files.
_IGNORED = "module", "default"
_OLDER_WORDS = {"gamma": "weight", "beta": "bias"}


def aligned(files: list[Contents], paths: list[Path], *, only_common: bool) -> dict[str, Array]:
    """Return the first file's tensors under the second's names, and leave the second only those."""
    (before, after), (first, second) = (found.arrays for found in files), paths
    if before.keys() != after.keys() and (_are_numbers(before) or _are_numbers(after)):
        if len(before) != len(after):
            raise FileError(f"{first} has {len(before)} tensors, and {second} has {len(after)}")
        is_ordered = all(found.is_ordered or _are_numbers(found.arrays) for found in files)
        pairs = dict(zip(_in_order(after), _in_order(before), strict=True))
        pairs = pairs if is_ordered else _by_values(before, after) or pairs
    else:
        pairs = _by_name(before, after)
    for new, old in pairs.items():
        if before[old].shape != after[new].shape:
            raise FileError(
                f"{old!r} has shape {before[old].shape} in {first}, "
                f"but {new!r} has {after[new].shape} in {second}"
            )
    for found, paired, (has, lacks) in zip(
        files, (set(pairs.values()), pairs), (paths, paths[::-1]), strict=True
    ):
        alone = [name for name in found.arrays if name not in paired]
        odd = [name for name in alone if not _is_spare(name, found.arrays, paired)]
        if odd and not (only_common and pairs):
            remedy = "To compare the rest, pass --common" if pairs else "No name is in both"
            raise FileError(
                f"{has} has the tensor {listed(odd, 1)}, and {lacks} does not. {remedy}"
            )
        if alone:
            what = "tensors" if odd else "tied weights and buffers"
            found.notes.append(f"left out {what} that {lacks} lacks: {listed(alone)}")
    files[1].arrays = {name: after[name] for name in pairs}
    return {new: before[old] for new, old in pairs.items()}


def _by_name(before: Collection[str], after: Collection[str]) -> dict[str, str]:
    """One file's names may have a prefix, as a model with a head has over its body."""
    same = {name: name for name in after if name in before}
    old, new = ({_plain(name): name for name in names} for names in (before, after))
    votes: Counter[tuple[str, str]] = Counter({("", ""): len(old.keys() & new.keys())})
    for side, (longer, shorter) in enumerate([(old, new), (new, old)]):
        for name in longer:
            for dot in re.finditer(r"\.", name):
                prefix = name[: dot.end()]
                votes[("", prefix) if side else (prefix, "")] += name[dot.end() :] in shorter
    (((of_old, of_new), _),) = votes.most_common(1)
    old = {plain.removeprefix(of_old): name for plain, name in old.items()}
    found = {n: old[key] for plain, n in new.items() if (key := plain.removeprefix(of_new)) in old}
    return found if len(set(found.values())) > len(same) else same


def _plain(name: str) -> str:
    return ".".join(_OLDER_WORDS.get(w, w) for w in name.split(".") if w not in _IGNORED)


def _by_values(before: Mapping[str, Array], after: Mapping[str, Array]) -> dict[str, str] | None:
    """Give each tensor the nearest of its shape, since training only nudges them."""
    old, new = (
        {n: x.reshape(-1)[:: stride_for(x.shape, 256)].real.astype(float) for n, x in model.items()}
        for model in (before, after)
    )
    distances = sorted(
        (float(np.nansum(abs(new[a] - old[b]))), a, b)
        for a in after
        for b in before
        if after[a].shape == before[b].shape
    )
    pairs: dict[str, str] = {}
    for _, a, b in distances:
        if a not in pairs and old.pop(b, None) is not None:
            pairs[a] = b
    return {name: pairs[name] for name in after} if len(pairs) == len(after) else None


def _is_spare(name: str, arrays: Mapping[str, Array], paired: Collection[str]) -> bool:
    """Whether it repeats a paired tensor, or is a buffer, such as a mask or frequencies."""
    x = arrays[name]
    if not tensors.is_float(x.dtype) or x.size <= 1:
        return True
    is_mask = x.min() < x.max() and has_two_values(x)
    is_monotonic = (
        x.ndim == 1 and x.size > 7 and abs(np.sign(np.diff(tensors.widen(x))).sum()) == x.size - 1
    )
    return bool(is_mask or is_monotonic) or any(tensors.identical(x, arrays[n]) for n in paired)


def _in_order(names: Collection[str]) -> list[str]:
    """A .safetensors file puts 10 before 2."""
    if _are_numbers(names):
        return sorted(names, key=lambda name: int(name.removeprefix("arr_")))
    return list(names)


def _are_numbers(names: Collection[str]) -> bool:
    return all(re.fullmatch(r"(arr_)?\d+", name) for name in names)
