"""Finds the files of a model that was saved as a folder, or in shards."""

import json
from pathlib import Path

from fedcomp._output import FileError

from .contents import listed

_ENDINGS = ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz", ".h5", ".keras"
# What ``save_pretrained`` writes, in the order in which its libraries look for them.
_USUAL = "adapter_model", "model", "pytorch_model", "diffusion_pytorch_model", "tf_model"


def model_file(folder: Path) -> Path:
    """Return the one file or index that stands for a folder's model."""
    for name in (
        f"{stem}{ending}" for stem in _USUAL for ending in (".safetensors", ".bin", ".h5")
    ):
        for path in folder / name, folder / f"{name}.index.json":
            if path.is_file():
                return path
    files = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    found = [path for path in files if path.name.endswith(".index.json")]
    found = found or [path for path in files if path.suffix.lower() in _ENDINGS]
    if len(found) == 1:
        return found[0]
    if not found:
        raise FileError(f"{folder} is a folder without a file of weights")
    raise FileError(f"{folder} has several files. Name one: {listed((p.name for p in found), 12)}")


def shards(index: Path) -> dict[Path, list[str]]:
    """Return each shard's file, with the names that it should hold."""
    content = json.loads(index.read_bytes())
    if not isinstance(content.get("weight_map"), dict):
        raise FileError(f"{index} is JSON, but no index of shards. Name the model's folder instead")
    found: dict[Path, list[str]] = {}
    for name, file in content["weight_map"].items():
        if Path(file).name != file or not (path := index.with_name(file)).is_file():
            raise FileError(f"{index} lists the shard {file!r}, which is not beside it")
        found.setdefault(path, []).append(name)
    return found
