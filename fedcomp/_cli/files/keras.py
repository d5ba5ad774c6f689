"""Reads the weights in Keras's files, which are HDF5."""

import importlib.util
import zipfile
from pathlib import Path
from typing import Any

from fedcomp._arrays.tensors import dtype_named
from fedcomp._output import FileError

from .contents import Contents, listed

ARCHIVED = "model.weights.h5"  # The member of a .keras file.
_NOT_THE_MODEL = "optimizer", "_optimizer", "metrics", "_compile_metrics"


def read_keras(path: Path) -> Contents:
    if importlib.util.find_spec("h5py") is None:
        raise FileError(f"{path} holds Keras weights, which need fedcomp's 'keras' extra, or h5py")
    if not zipfile.is_zipfile(path):
        return _weights(path)
    with zipfile.ZipFile(path) as archive, archive.open(ARCHIVED) as file:
        return _weights(file)


def _weights(source: Any) -> Contents:
    import h5py

    arrays = {}

    def take(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and not name.startswith(_NOT_THE_MODEL):
            if item.external or item.is_virtual:
                raise TypeError(f"{name!r} is kept in another file")
            x = item[...]
            x = x.view(dtype_named("bfloat16")) if item.attrs.get("dtype") == "bfloat16" else x
            arrays[name.removeprefix("model_weights/").replace("/", ".")] = x

    with h5py.File(source, "r") as file:
        file.visititems(take)
        others = [name for name in file if name.startswith(_NOT_THE_MODEL)]
    return Contents(arrays, [f"left out {listed(others)}"] * bool(others), is_ordered=False)
