"""Tables and numbers for a terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from fedcomp._formatting import printable


def print_table(alignment: str, rows: Sequence[Sequence[str]]) -> None:
    """``alignment`` has a ``<`` or ``>`` for each column."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    """Return a progress bar. It shows only on a terminal."""
    from tqdm import tqdm

    return tqdm(items, disable=not sys.stderr.isatty(), **options)


def remark(text: str) -> None:
    print(f"fedcomp: {printable(text)}", file=sys.stderr)


def rounded(number: float, digits: int = 3) -> str:
    """Return so many significant digits, with an exponent only for small numbers."""
    short = f"{number:.{digits}g}"
    return f"{float(short):.0f}" if "e+" in short else short


def duration(seconds: float) -> str:
    for unit, length in ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= length:
            return f"{rounded(seconds / length)} {unit}"
    return f"{rounded(1000 * seconds)} ms"
