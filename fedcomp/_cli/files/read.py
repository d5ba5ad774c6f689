"""Reads named arrays from a file, whose format is told by its content."""

import codecs
import re
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._output import FileError
from fedcomp._payload.payload import Payload
from fedcomp._wire.envelope import START

from . import keras
from .checkpoints import read_checkpoint
from .contents import Contents, listed, under_keys
from .folders import model_file, shards

_OLD_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # After the pickle's own header.
# Opacus, torch.compile, FSDP and activation checkpointing put these anywhere in a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_DATA_PARALLEL = "module."


def read(path: Path, keys: Sequence[str] = ()) -> Contents:
    """``keys`` choose among the entries, if the file has them."""
    path = model_file(path) if path.is_dir() else path
    found = _read_file(path, keys)
    found.sources.append(path)
    if not found.arrays:
        raise FileError(": ".join([f"{path} holds no tensors", *found.notes[:1]]))
    found.entries = found.entries or list(found.arrays)
    if not found.has_keys and (chosen := under_keys(found.arrays, keys)):
        found.arrays, found.has_keys = chosen, True
    names = {_WRAPPERS.sub("", name): name for name in found.arrays}
    if len(names) == len(found.arrays):
        if removed := {match[0] for name in found.arrays for match in _WRAPPERS.finditer(name)}:
            found.notes.append(f"removed {listed(sorted(removed))} from the names")
        found.arrays = {new: found.arrays[old] for new, old in names.items()}
    while all(name.startswith(_DATA_PARALLEL) for name in found.arrays):
        found.arrays = {name.removeprefix(_DATA_PARALLEL): x for name, x in found.arrays.items()}
        found.notes.append(f"removed {_DATA_PARALLEL!r} from the start of every name")
    return found


def _read_file(path: Path, keys: Sequence[str], *, is_shard: bool = False) -> Contents:
    with path.open("rb") as file:
        if not file.seekable():
            raise FileError(f"{path} is a pipe: save it as a file first")
        head = file.read(256)
    kind, reader = _format(path, head, keys)
    if is_shard and reader is _index:
        raise FileError(f"{path} is listed as a shard, but is an index")
    try:
        found = reader(path)
        for name, x in list(found.arrays.items()):
            if isinstance(x, np.ndarray) and x.dtype.kind in "USOMm":
                found.notes.append(
                    f"{name!r} has dtype {found.arrays.pop(name).dtype}, and is left out"
                )
        found.arrays = {name: tensors.as_tensor(name, x) for name, x in found.arrays.items()}
    except (FileError, MemoryError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
        is_sound = isinstance(error, TypeError | NotImplementedError | RecursionError)
        problem = "is not usable" if is_sound else "is cut short or damaged"
        raise FileError(f"{path} looks like {kind}, but {problem}: {cause}") from error
    return found


def _index(path: Path) -> Contents:
    found = Contents({}, is_ordered=False)
    for shard, names in shards(path).items():
        arrays = _read_file(shard, (), is_shard=True).arrays
        if missing := [name for name in names if name not in arrays]:
            raise FileError(f"{shard} lacks {listed(missing)}, which {path.name} puts there")
        found.arrays |= {name: arrays[name] for name in names}
        found.sources.append(shard)
    return found


def _format(path: Path, head: bytes, keys: Sequence[str]) -> tuple[str, Callable[[Path], Contents]]:
    if head.startswith(b"\x93NUMPY"):
        return "a .npy file", _npy
    if head.startswith(START):
        return "a fedcomp payload", lambda path: Contents(dict(Payload(path.read_bytes())))
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return "a .safetensors file", _safetensors
    if head.startswith(b"PK"):
        return "a .npz file" if b".npy" in head else "a zip archive or checkpoint", partial(
            _archive, keys=keys
        )
    if head.startswith(b"\x89HDF"):
        return "Keras weights", keras.read_keras
    if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return "an index of shards", _index
    if head.startswith(b"\x80") and _OLD_TORCH in head:
        return "a PyTorch checkpoint", partial(read_checkpoint, keys=keys)
    if not head:
        raise FileError(f"{path} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer: run `git lfs pull` to get the real file")
    what = "a pickle, which could run code" if head.startswith(b"\x80") else "of an unknown format"
    raise FileError(f"{path} is {what}. Use a file from torch.save, safetensors, NumPy or Keras")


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


def _archive(path: Path, keys: Sequence[str]) -> Contents:
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        if keras.ARCHIVED in members:
            return keras.read_keras(path)
        if not any(member.endswith("data.pkl") for member in members):
            if other := [member for member in members if not member.endswith(".npy")]:
                raise FileError(f"{path} is a zip archive of other things, such as {other[0]!r}")
            found = Contents({})
            for member in members:
                try:
                    with archive.open(member) as file:
                        found.arrays[member.removesuffix(".npy")] = _array(file)
                except TypeError as error:
                    found.notes.append(f"left out {member.removesuffix('.npy')!r}: {error}")
            return found
    if any(member.endswith("constants.pkl") for member in members):
        raise FileError(f"{path} is a TorchScript program: save its state_dict() instead")
    return read_checkpoint(path, keys)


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
    return Contents(arrays, is_ordered=False)
