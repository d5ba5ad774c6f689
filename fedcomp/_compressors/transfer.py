"""The transfer plot: what a level set makes of each input."""

import os
from dataclasses import replace

import numpy as np

from fedcomp._arrays.tensors import Array
from fedcomp._spec.registry import REGISTRY, fold

from .base import Compressor, from_spec
from .parts import levels
from .quantize import Quantize


def plot_transfer(method: Compressor | str, path: str | os.PathLike[str]) -> tuple[Array, Array]:
    """Plot decoded against input at x = 0, 0.001, ..., 0.999, and return both.

    ``method`` is a quantising compressor or its spec, or the name of a level set, which is then
    rounded to nearest at 4 bits. A measured scale is taken as 1.
    """
    names = {fold(name) for name in (*levels.FAMILIES, *levels.ALIASES)} - REGISTRY.keys()
    if isinstance(method, str) and fold(method.strip()) in names:
        method = Quantize(levels=method.strip(), rounding="nearest")
    quantizer = from_spec(method)
    if not isinstance(quantizer, Quantize):
        raise ValueError(f"{quantizer} has no level set to plot; try apot or quantize(levels=log)")
    if isinstance(quantizer.scale, str):
        quantizer = replace(quantizer, scale="id", history=False)
    x = np.arange(1000) / 1000
    y = quantizer.decompress(quantizer.compress(x, seed=0))
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot(x, x, color="0.75", linewidth=1)
    axes.plot(x, y, ".", markersize=2)
    axes.set(xlabel="input", ylabel="decoded")
    axes.set_title(str(quantizer), fontsize=9, wrap=True)
    figure.savefig(path, dpi=110)
    return x, y
