"""Writes tensors in other libraries' formats."""

import importlib
import importlib.util
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._output import FileError, replacing

TORCH_SUFFIXES = ".pt", ".pth", ".ckpt", ".bin"
SUFFIXES = ".npz", ".npy", ".safetensors", *TORCH_SUFFIXES


def write(path: Path, arrays: Mapping[str, Array]) -> list[str]:
    """Write arrays in the format that the suffix names. Return remarks on what had to change."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise FileError(f"the name {path} must end in one of {', '.join(SUFFIXES)}")
    if suffix == ".npy" and len(arrays) != 1:
        raise FileError(f"a .npy file holds one array, not {len(arrays)}: use .npz")
    with replacing(path) as partial:
        if suffix in TORCH_SUFFIXES:
            _checkpoint(partial, arrays)
        elif suffix == ".safetensors":
            _safetensors(partial, arrays)
        else:
            return _numpy(partial, arrays)
    return []


def _numpy(path: Path, arrays: Mapping[str, Array]) -> list[str]:
    notes = set()

    def storable(x: Array) -> Array:
        if tensors.dtype_name(x.dtype) != "bfloat16":
            return x
        notes.add("NumPy's formats have no bfloat16, so those tensors are float32")
        return x.astype(np.float32)

    if path.suffix == ".npy":
        np.save(path, storable(*arrays.values()))
        return list(notes)
    # np.savez would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name in arrays:
            _check_member(name, arrays)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, storable(arrays[name]), allow_pickle=False)
    return list(notes)


def _check_member(name: str, arrays: Mapping[str, Array]) -> None:
    """Refuse a name that zipfile would alter, or under which NumPy would find another tensor."""
    member = f"{name}.npy"
    is_kept = zipfile.ZipInfo(member).filename == member and len(member.encode()) < 2**16
    if not is_kept or member in arrays:
        raise FileError(f"a .npz file cannot hold a tensor named {name!r:.100}: use .pt")


def _safetensors(path: Path, arrays: Mapping[str, Array]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    if "__metadata__" in arrays:
        raise FileError("a .safetensors file cannot hold a tensor named '__metadata__': use .pt")
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(dict(arrays), path)
    except SafetensorError as error:
        raise FileError(f"these tensors do not fit .safetensors: {error}") from error
    path.chmod(usual_mode)


def _checkpoint(path: Path, arrays: Mapping[str, Array]) -> None:
    if importlib.util.find_spec("torch") is None:
        raise FileError("writing a PyTorch checkpoint needs torch: use .npz or .safetensors")
    torch = importlib.import_module("torch")
    saved = {name: tensors.to_torch(x) for name, x in arrays.items()}
    with path.open("wb") as file:
        torch.save(saved, file)
