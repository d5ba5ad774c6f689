"""Operations on a whole model, so that a GPU is launched and waited for once, not per tensor."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from fedcomp_kernels.operands import RUN, Difference, MagnitudeStats

from . import backend, tensors
from .backend import Backend
from .tensors import Array, Model, Shape, Tensor


def by_back_end(model: Model) -> Iterator[tuple[Backend, list[str], list[Any]]]:
    """Yield each back end that float tensors need, with its tensors' names and operands."""
    shares: dict[Backend, dict[str, Any]] = {}
    for name, x in model.items():
        kernels, operand = tensors.kernels_for(x)
        shares.setdefault(kernels, {})[name] = operand
    return ((kernels, list(share), list(share.values())) for kernels, share in shares.items())


def magnitude_stats_all(model: Model) -> dict[str, MagnitudeStats]:
    """Measure the float tensors of a model, and leave out the others."""
    floats = {name: x for name, x in model.items() if tensors.is_float(tensors.dtype_of(x))}
    doubles = (name for name, x in floats.items() if tensors.dtype_of(x).itemsize == 8)
    found = {name: tensors.magnitude_stats(floats[name]) for name in doubles}
    for kernels, names, operands in by_back_end(
        {n: x for n, x in floats.items() if n not in found}
    ):
        found.update(zip(names, kernels.magnitude_stats_all(operands), strict=True))
    return {name: found[name] for name in floats}


def gather(model: Model, runs: Mapping[str, Array]) -> dict[str, Tensor]:
    """Return the numbered runs of each float tensor, or all of one that has none, as float32.

    The results are flat, and stay where their tensors are.
    """
    found: dict[str, Tensor] = {}
    for kernels, names, operands in by_back_end(model):
        results = kernels.gather(operands, [runs.get(name) for name in names])
        found.update(zip(names, results, strict=True))
    return {name: found[name] for name in model}


def materialize(model: Model) -> dict[str, Tensor]:
    """Work out each Difference in a model."""
    flat = gather({name: x for name, x in model.items() if isinstance(x, Difference)}, {})
    return {name: flat[name].reshape(x.shape) if name in flat else x for name, x in model.items()}


def fetch(model: Model) -> dict[str, Array]:
    """Bring a model to the host."""
    found = materialize(model)
    if away := {name: x for name, x in found.items() if not tensors.on_host(x)}:
        data = backend.gpu().fetch(list(away.values()))
        for (name, x), flat in zip(away.items(), data, strict=True):
            found[name] = flat.view(tensors.dtype_of(x)).reshape(tuple(x.shape))
    return found


def place(arrays: Mapping[str, Array], beside: Model) -> dict[str, Tensor]:
    """Move each flat array to wherever the tensor of the same name is."""
    found: dict[str, Tensor] = dict(arrays)
    devices = {name: beside[name].device for name in arrays if not tensors.on_host(beside[name])}
    for device in set(devices.values()):
        names = [name for name in devices if devices[name] == device]
        found.update(
            zip(names, backend.gpu().place([arrays[name] for name in names], device), strict=True)
        )
    return found


def samples(model: Model) -> dict[str, Array]:
    """Return a few runs of each tensor's values on the host, as float32 if they are floats."""
    floats = {name: x for name, x in model.items() if tensors.is_float(tensors.dtype_of(x))}
    counts = {name: tensors.size_of(x) // RUN for name, x in floats.items()}
    runs = {
        name: np.array([0, count // 2, count - 1]) for name, count in counts.items() if count > 3
    }
    with np.errstate(over="ignore"):
        found = fetch(gather(floats, runs))
    return {
        name: found[name] if name in found else x.reshape(-1)[:RUN] for name, x in model.items()
    }


def find_ties(model: Model, treatment: Callable[[str, Shape], Hashable]) -> dict[str, str]:
    """Map each tensor that repeats an earlier one, and is treated alike, to the first of them."""
    alike: dict[object, list[str]] = {}
    for name, sample in samples(model).items():
        x, shape = model[name], tuple(model[name].shape)
        key = shape, tensors.dtype_of(x), sample.tobytes(), treatment(name, shape)
        alike.setdefault(key, []).append(name)
    ties: dict[str, str] = {}
    for names in alike.values():
        # Samples of sparse tensors are often equal, and comparing every pair would be quadratic.
        firsts: dict[bytes, str] = {}
        for name in names[1:]:
            if tensors.identical(model[names[0]], model[name]):
                ties[name] = names[0]
            elif len(names) > 2:
                first = firsts.setdefault(tensors.digest(tensors.to_host(model[name])), name)
                ties |= {name: first} if first != name else {}
    return {name: ties[name] for name in model if name in ties}
