"""Finds the model in a file from ``torch.save``, without running anything in it."""

import importlib
import importlib.util
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedcomp._output import FileError

from .contents import Contents

_MODEL_KEYS = "state_dict", "model_state_dict", "model", "module", "net", "weights"
# A training script's options and best score. ``weights_only`` would refuse the file for these.
_BESIDE_MODELS = (
    *("argparse.Namespace", "numpy.dtype"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
)


class _Unread:
    """Stands in for each of those, and does nothing with what the file gives it."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_checkpoint(path: Path) -> Contents:
    if importlib.util.find_spec("torch") is None:
        raise FileError(f"{path} is a PyTorch checkpoint, and torch is not installed")
    torch = importlib.import_module("torch")
    try:
        stand_ins = torch.serialization.safe_globals([(_Unread, name) for name in _BESIDE_MODELS])
        # An open file, because torch chooses another reader for some names.
        with path.open("rb") as file, stand_ins, warnings.catch_warnings(action="ignore"):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (found := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise
        raise FileError(
            f"{path} needs {found[1]}, and loading that could run code. "
            "Save model.state_dict() alone"
        ) from error
    notes = []
    while isinstance(saved, Mapping) and (key := _model_key(saved)):
        if others := [str(other) for other in saved if other != key]:
            notes.append(f"took {key!r}, and left out {_listed(others)}")
        saved = saved[key]
    leaves: dict[str, Any] = {}
    for name, leaf in _leaves(saved, ""):
        if name in leaves:
            raise FileError(f"{path} has two entries that would both be named {name!r}")
        leaves[name] = leaf
    if others := [name for name, x in leaves.items() if not torch.is_tensor(x)]:
        notes.append(f"left out what is not a tensor: {_listed(others)}")
    return Contents({name: x for name, x in leaves.items() if torch.is_tensor(x)}, notes)


def _model_key(saved: Mapping[Any, Any]) -> str | None:
    return next((key for key in _MODEL_KEYS if isinstance(saved.get(key), Mapping)), None)


def _leaves(saved: object, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(saved, list | tuple):
        saved = {i if name else f"arr_{i}": item for i, item in enumerate(saved)}
    if isinstance(saved, Mapping):
        for key, item in saved.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key))
    else:
        yield name or "arr_0", saved


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more
