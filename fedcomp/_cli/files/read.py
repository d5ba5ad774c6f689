"""Reads named arrays from a file, whose format is told by its content."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._output import FileError
from fedcomp._payload.payload import Payload
from fedcomp._wire.envelope import START

from .checkpoints import read_checkpoint
from .contents import Contents

_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # After the pickle's own header.
# DataParallel and torch.compile put these before every name.
_WRAPPERS = re.compile(r"((module|_orig_mod)\.)*")


def read(path: Path) -> Contents:
    with path.open("rb") as file:
        if not file.seekable():
            raise FileError(f"{path} is a pipe: save it as a file first")
        head = file.read(256)
    kind, reader = _format(path, head)
    try:
        found = reader(path)
        arrays = {name: tensors.as_tensor(name, x) for name, x in found.arrays.items()}
    except (FileError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        problem = "is not usable" if isinstance(error, TypeError) else "is cut short or damaged"
        raise FileError(f"{path} looks like {kind}, but {problem}: {cause}") from error
    if not arrays:
        raise FileError(f"{path} holds no tensors")
    prefixes = {match[0] for name in arrays if (match := _WRAPPERS.match(name))}
    if len(prefixes) == 1 and (prefix := prefixes.pop()):
        arrays = {name.removeprefix(prefix): x for name, x in arrays.items()}
        found.notes.append(f"removed {prefix!r} from the start of every name")
    return Contents(arrays, found.notes)


def _format(path: Path, head: bytes) -> tuple[str, Callable[[Path], Contents]]:
    if head.startswith(b"\x93NUMPY"):
        return "a .npy file", _npy
    if head.startswith(START):
        return "a fedcomp payload", lambda path: Contents(dict(Payload(path.read_bytes())))
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return "a .safetensors file", _safetensors
    if head.startswith(b"PK"):
        return "a .npz file" if b".npy" in head else "a zip archive or checkpoint", _archive
    if head.startswith(b"\x80") and _OLD_TORCH in head:
        return "a PyTorch checkpoint", read_checkpoint
    if not head:
        raise FileError(f"{path} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the real file")
    what = "a pickle, which could run code" if head.startswith(b"\x80") else "of an unknown format"
    raise FileError(f"{path} is {what}. Use .npz, .npy, .safetensors or a file from torch.save")


def _npy(path: Path) -> Contents:
    with path.open("rb") as file:
        return Contents({"arr_0": _array(file)})


def _array(file: Any) -> Array:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise TypeError("it holds Python objects, and reading those could run code") from error
        raise


def _archive(path: Path) -> Contents:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        if not any(member.endswith("data.pkl") for member in members):
            if other := [member for member in members if not member.endswith(".npy")]:
                raise FileError(f"{path} is a zip archive of other things, such as {other[0]!r}")
            arrays = {}
            for member in members:
                with archive.open(member) as file:
                    arrays[member.removesuffix(".npy")] = _array(file)
            return Contents(arrays)
    if any(member.endswith("constants.pkl") for member in members):
        raise FileError(f"{path} is a TorchScript program: save its state_dict() instead")
    return read_checkpoint(path)


def _safetensors(path: Path) -> Contents:
    from safetensors import safe_open

    tensors.dtype_named("bfloat16")  # NumPy must know the name before it is asked for it.
    with safe_open(path, "numpy") as file:
        names = file.offset_keys()
        for name in names:
            if (dtype := file.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                raise TypeError(f"{name!r} has dtype {dtype}, which fedcomp does not handle")
    arrays: dict[str, Array] = {}
    # The file is mapped, and what has been read of it stays in memory until it is closed.
    pace = max(len(names) // 16, 1)
    for start in range(0, len(names), pace):
        with safe_open(path, "numpy") as file:
            arrays |= {name: file.get_tensor(name) for name in names[start : start + pace]}
    return Contents(arrays)
