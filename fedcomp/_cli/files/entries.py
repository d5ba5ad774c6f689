"""Finds the model among the entries of a checkpoint, by what they hold."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcomp._output import FileError

from .contents import Contents, listed, under_keys

# Where several entries could be the model, one of these names settles it.
_MODEL_KEYS = "state_dict", "model_state_dict", "model", "module", "net", "weights"


def find_model(
    saved: object, tensor_in: Callable[[object], object], keys: Sequence[str], path: Path
) -> Contents:
    """``tensor_in`` gives a leaf's tensor, or None if it is none."""

    def flat(entry: object, *, with_optimisers: bool = False) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        for name, leaf in _leaves(entry, "", with_optimisers):
            if name in leaves:
                raise FileError(f"{path} has two entries that would both be named {name!r}")
            leaves[name] = tensor_in(leaf)
        return leaves

    def tensors_in(entry: object, *, with_optimisers: bool = False) -> dict[str, Any]:
        leaves = flat(entry, with_optimisers=with_optimisers)
        return {name: x for name, x in leaves.items() if x is not None}

    everything, notes = tensors_in(saved, with_optimisers=True), []
    if chosen := under_keys(everything, keys):
        return Contents(chosen, has_keys=True)
    while isinstance(saved, Mapping):
        held = {key: found for key, entry in saved.items() if (found := tensors_in(entry))}
        if (key := _model_key(saved, held, path)) is None:
            if parts := [key for key in held if _is_state_dict(saved[key])]:
                notes.append(f"took {listed(parts)} together. To take fewer, use --key")
            break
        if others := [other for other in saved if other != key]:
            notes.append(f"took {key!r}, and left out {listed(others)}")
        saved = saved[key]
    if others := [name for name, x in flat(saved).items() if x is None]:
        notes.append(f"left out optimisers and what is not a tensor: {listed(others)}")
    return Contents(tensors_in(saved), notes, entries=everything)


def _model_key(saved: Mapping[Any, Any], held: Mapping[Any, Mapping[str, Any]], path: Path) -> Any:
    """Return None if the model is the whole mapping."""
    groups = [key for key in held if isinstance(saved[key], Mapping | list | tuple)]
    if usual := [key for key in _MODEL_KEYS if key in groups and isinstance(saved[key], Mapping)]:
        return usual[0]
    if len(groups) == len(held) == 1 < len(saved):
        return groups[0]
    sizes = {key: sum(math.prod(x.shape) for x in held[key].values()) for key in held}
    models = [key for key in groups if _is_state_dict(saved[key])]
    shapes = {key: [tuple(x.shape) for x in held[key].values()] for key in models}
    if twins := [key for key in models if list(shapes.values()).count(shapes[key]) > 1]:
        raise FileError(
            f"{path} holds several models of one shape: {listed(twins, 12)}. Choose with --key, "
            f"as in --key {twins[0]}"
        )
    # What else lies beside a lone model is a loss, a history or a generator's state.
    floats = (k for k in held if any("float" in str(x.dtype) for x in held[k].values()))
    if len(models) == 1 and 2 * sizes[models[0]] > sum(sizes[key] for key in floats):
        return models[0]
    return None


def _is_state_dict(entry: object) -> bool:
    """Whether it looks like a whole model's tensors, rather than one layer's."""
    if isinstance(entry, Mapping):
        return isinstance(entry, OrderedDict) or any("." in str(key) for key in entry)
    return isinstance(entry, list | tuple)


def _is_optimiser(entry: object) -> bool:
    """Torch's optimisers save their groups, and the moments under each parameter's number."""
    if not isinstance(entry, Mapping) or not entry:
        return False
    is_state = all(
        isinstance(key, int)
        and isinstance(x, Mapping)
        and not _is_state_dict(x)
        and "weight" not in x
        for key, x in entry.items()
    )
    return is_state or "param_groups" in entry


def _leaves(saved: object, name: str, with_optimisers: bool) -> Iterator[tuple[str, Any]]:
    if _is_optimiser(saved) and not with_optimisers:
        saved = None
    if isinstance(saved, list | tuple):
        saved = {str(i) if name else f"arr_{i}": item for i, item in enumerate(saved)}
    if isinstance(saved, Mapping):
        for key, item in saved.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key), with_optimisers)
    else:
        yield name or "arr_0", saved
