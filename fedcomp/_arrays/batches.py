"""Operations on a whole model, so that a GPU is launched and waited for once, not per tensor."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fedcomp_kernels import parallel
from fedcomp_kernels.operands import RUN, Centres, Difference, MagnitudeStats

from . import backend, tensors
from .backend import Backend
from .tensors import Array, Model, Shape, Tensor

_Result = TypeVar("_Result")

# A wave on the host stays in the processor's caches from one pass to the next.
_HOST_WAVE = 2**19


def in_waves(
    work: Callable[[Backend, list[str]], list[_Result]], model: Model
) -> dict[str, _Result]:
    """Give ``work`` a back end and a run of the tensors' names, for it to return a result for each.

    A wave of tensors fits a GPU's free memory. Those on the host are shared among threads, which
    are not on the caller's CUDA stream.
    """
    places: dict[Any, dict[str, int]] = defaultdict(dict)
    for name, x in model.items():
        places[None if tensors.on_host(x) else _device(x)][name] = tensors.size_of(x)
    found: dict[str, _Result] = {}
    for device, sizes in places.items():
        if device is None:
            largest = {tuple(x): max(map(sizes.__getitem__, x)) for x in _waves(sizes, _HOST_WAVE)}
            results = parallel.each_tensor(lambda x: work(backend.cpu(), list(x)), largest)
        else:
            gpu = backend.gpu()
            results = {tuple(x): work(gpu, x) for x in _waves(sizes, gpu.wave_size(device))}
        for names, each in results.items():
            found.update(zip(names, each, strict=True))
    return {name: found[name] for name in model}


def _waves(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    waves, filled = list[list[str]](), most
    for name, size in sizes.items():
        if filled + size > most or not waves:
            waves.append([])
            filled = 0
        waves[-1].append(name)
        filled += size
    return waves


def _device(x: Tensor) -> Any:
    return (x.values if isinstance(x, Difference) else x).device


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


def gather(model: Model, runs: Mapping[str, Array | None]) -> dict[str, Tensor]:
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


def place(operands: Mapping[str, Array | Centres], beside: Model) -> dict[str, Any]:
    """Move each flat array, or what Centres are made of, to wherever the tensor of its name is."""
    found: dict[str, Any] = dict(operands)
    devices = {name: beside[name].device for name in operands if not tensors.on_host(beside[name])}
    for device in set(devices.values()):
        going = {name: operands[name] for name in devices if devices[name] == device}
        arrays = [
            part
            for x in going.values()
            for part in ((x.integers, *(x.scales or ())) if isinstance(x, Centres) else (x,))
        ]
        moved = iter(backend.gpu().place([x for x in arrays if tensors.on_host(x)], device))
        placed = (next(moved) if tensors.on_host(x) else x for x in arrays)
        for name, x in going.items():
            found[name] = first = next(placed)
            if isinstance(x, Centres):
                scales = x.scales and (next(placed), next(placed))
                found[name] = replace(x, integers=first, scales=scales)
    return found


def samples(model: Model) -> dict[str, Array]:
    """Return a few runs of each tensor's values on the host, as float32 if they are floats."""
    away = {name: x for name, x in model.items() if not tensors.on_host(x)}
    runs = {name: _sampled(tensors.size_of(x))[0] for name, x in away.items()}
    found = fetch(gather(away, runs)) if away else {}
    with np.errstate(over="ignore"):
        return {name: found[name] if name in found else _sample(x) for name, x in model.items()}


def _sample(x: Array) -> Array:
    part = x.reshape(-1)[_sampled(x.size)[1]]
    return part.astype(np.float32, copy=False) if tensors.is_float(x.dtype) else part


@functools.lru_cache(maxsize=1024)
def _sampled(size: int) -> tuple[Array | None, Array | slice]:
    """Return the numbers of a sample's runs, and the index of their values."""
    if (count := size // RUN) <= 3:
        return None, slice(None)
    runs = np.array([0, count // 2, count - 1])
    return runs, (RUN * runs[:, None] + np.arange(RUN)).reshape(-1)


def find_ties(
    model: Model,
    treatment: Callable[[str, Shape], Hashable],
    sampled: Mapping[str, Array] | None = None,
) -> dict[str, str]:
    """Map each tensor that repeats an earlier one, and is treated alike, to the first of them.

    ``sampled`` has the model's :func:`samples`, if those have been taken.
    """
    alike: dict[object, list[str]] = {}
    for name, sample in (sampled or samples(model)).items():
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
