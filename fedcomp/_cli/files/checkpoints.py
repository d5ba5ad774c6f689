"""Loads a file from ``torch.save``, without running anything in it."""

import importlib
import importlib.util
import pickle
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedcomp._output import FileError

from .contents import Contents
from .entries import find_model

_MOST_CLASSES = 100


class _Unread:
    """Stands in for any class or function that a file names, and only keeps what it is given."""

    arguments: Any = ()
    state: Any = ()

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _SavedArray(_Unread):
    """Stands in for NumPy's function that rebuilds an array."""

    def values(self) -> object:
        _, shape, dtype, is_fortran, data = self.state
        dtype = np.dtype(dtype.state[1] + dtype.arguments[0])
        if dtype.kind not in "biufc":
            return None
        return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def read_checkpoint(path: Path, keys: Sequence[str]) -> Contents:
    if importlib.util.find_spec("torch") is None:
        raise FileError(f"{path} is a PyTorch checkpoint, and torch is not installed")
    torch, unread = importlib.import_module("torch"), list[str]()

    def tensor_in(leaf: object) -> object:
        if isinstance(leaf, _SavedArray):
            return leaf.values()
        return leaf if torch.is_tensor(leaf) else None

    found = find_model(_load(torch, path, unread), tensor_in, keys, path)
    if unread and not found.arrays:
        raise _needs(path, unread[0])
    return found


def _load(torch: Any, path: Path, unread: list[str]) -> object:
    """Torch names one class that it refuses at a time, which then gets a stand-in."""
    while True:
        stand_ins = [
            (type(name, (_SavedArray if name.endswith("y._reconstruct") else _Unread,), {}), name)
            for name in unread
        ]
        try:
            allowed = torch.serialization.safe_globals(stand_ins)
            # An open file, because torch chooses another reader for some names.
            with path.open("rb") as file, allowed, warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (found := re.search(r"GLOBAL ([\w.]+)", str(error))):
                raise _unsupported(path, error, unread) from error
            if found[1] in unread or len(unread) >= _MOST_CLASSES:
                raise _needs(path, found[1]) from error
            unread.append(found[1])


def _needs(path: Path, name: str) -> FileError:
    return FileError(
        f"{path} needs {name}, and loading that could run code. Save model.state_dict() alone"
    )


def _unsupported(path: Path, error: Exception, unread: list[str]) -> Exception:
    if "Unsupported operand" in str(error):
        return FileError(
            f"{path} has a pickle protocol that torch cannot load safely. Save it again without "
            "pickle_protocol=, or as .safetensors"
        )
    if unread:
        return _needs(path, unread[-1])
    if zipfile.is_zipfile(path):
        return FileError(f"{path} holds objects that torch cannot load safely. Save a state_dict")
    return ValueError("it cannot be unpickled")
