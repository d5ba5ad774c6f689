"""A run's report, as a web page or as JSON."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from fedcomp._output import replacing
from fedcomp_server.grid import CompressedGrid
from fedcomp_server.secagg.workflow import CompressedSecAgg
from fedcomp_server.strategy import CompressedStrategy

from .figures import gather


def write_report(
    run: CompressedStrategy | CompressedGrid | CompressedSecAgg,
    path: str | os.PathLike[str],
    *,
    metrics: Mapping[int, Mapping[str, float]] | None = None,
) -> None:
    """Write what a run has moved so far, by round, direction, client and layer.

    The report also has the steps chosen, the recoveries, and your metrics against the bytes.

    Parameters
    ----------
    run
        The wrapper that did the compressing.
    path
        Ends in ``.html`` for one self-contained page, or in ``.json`` for the same figures.
    metrics
        More metrics by round, such as ``{1: {"accuracy": 0.8}}``. A strategy's are found unasked.
    """
    if not isinstance(run, CompressedStrategy | CompressedGrid | CompressedSecAgg):
        raise TypeError(
            "write_report takes the CompressedStrategy, CompressedGrid or CompressedSecAgg of a "
            f"run, not a {type(run).__name__}"
        )
    if (suffix := (path := Path(path)).suffix.lower()) not in (".html", ".htm", ".json"):
        raise ValueError(f"a report's name must end in .html or .json, unlike {path}")
    if not all(isinstance(r, int) and isinstance(m, Mapping) for r, m in (metrics or {}).items()):
        raise TypeError('metrics maps each round to its metrics, as in {1: {"accuracy": 0.8}}')
    figures = gather(run._run, metrics or {})  # noqa: SLF001
    if suffix == ".json":
        text = json.dumps(figures, indent=1, allow_nan=False)
    else:
        from .page import render

        text = render(figures)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
