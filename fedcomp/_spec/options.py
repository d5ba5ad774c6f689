"""Options as people type them in a run or node config.

A config cannot hold None, so there the empty string leaves an option unset.
"""

import contextlib
import fnmatch
import logging
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import arguments

_BYTE_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_BYTE_UNITS |= {"k": 1e3, "m": 1e6, "g": 1e9, "bytes": 1}


def word(value: Any) -> Any:
    """Strip text of spaces, and of quotes that outlived a shell."""
    return value.strip(" \t\n'\"") if isinstance(value, str) else value


def ratio(value: object) -> float | None:
    if value is None or word(value) == "":
        return None
    if isinstance(value, str):  # As in 100:1, 1:100 and x100.
        value = re.sub(
            r"^(1\s*:|x)(?!\s*$)|:\s*1$|\N{MULTIPLICATION SIGN}", "", word(value).lower(), count=1
        )
    return arguments.number("ratio", _number(value, {"x": 1}), 1, 10_000)


def cap(what: str, value: object) -> int | None:
    if value is None or word(value) == "":
        return None
    count = math.floor(arguments.number(what, _number(value, _BYTE_UNITS), 1, 2**62))
    # A run config reads 50.000 as a float, so a small one may have been typed with that point.
    has_point = isinstance(value, float) and value < 1000
    if has_point or re.fullmatch(r"\d{1,3}\.\d{3}\s*(B|bytes)?", text := word(str(value))):
        warn(f"{what}={value!r} is read as {count:,} bytes: the point does not mark thousands")
    elif re.search(r"[KMG]i?b$", text):
        warn(f"{what}={value!r} is read as {count:,} bytes, not as bits. Write B to be clear")
    return count


def folder(what: str, value: object) -> Path | None:
    """Return an absolute path. The folder need not exist yet, but it must be possible."""
    if value is None or word(value) == "":
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be the path of a folder, not {value!r}")
    path = Path(word(value)).expanduser().absolute()
    nearest = next(part for part in (path, *path.parents) if part.exists())
    if not nearest.is_dir():
        raise ValueError(f"{what} must be a folder, and {nearest} is a file")
    return path


def warn(text: str) -> None:
    logging.getLogger("flwr").warning("fedcomp: %s", text)


def warn_if_little_is_dropped(spec: str) -> None:
    """Many papers give the share that top-k keeps, and ``sparse_rate`` is the share it drops."""
    for rate in map(float, re.findall(r"sparse_rate=([\d.e-]+)", spec)):
        if 0 < rate <= 0.25:
            warn(
                f"{spec} drops only {100 * rate:g}% of the values, and so saves next to nothing. "
                f"To keep that share, write sparse_rate={1 - rate:g}"
            )


def split(texts: Iterable[str]) -> list[str]:
    """Split lists of specs at the commas that are outside any brackets."""
    items = []
    for text in texts:
        depth, item = 0, ""
        for character in f"{word(text)},":
            depth += (character in "([") - (character in ")]")
            if character == "," and not depth:
                items.append(item.strip())
            item = "" if character == "," and not depth else item + character
        items.append(item.removesuffix(","))
    return list(filter(None, items))


def _number(value: object, units: Mapping[str, float]) -> object:
    """Read text as a number with an optional unit. Anything else is left for the caller's check."""
    if isinstance(value, str):
        match = re.fullmatch(rf"(.*?)({'|'.join(units)})?", word(value).lower())
        with contextlib.suppress(ValueError):
            if match:
                has_groups = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+\s*", match[1])
                number = float(match[1].replace(",", "") if has_groups else match[1])
                return number * units.get(match[2], 1)
    return value


def seed(value: object) -> int | None:
    if value is None or word(value) == "":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(value, bool):
            return int(word(value)) if isinstance(value, str) else operator.index(value)  # type: ignore[arg-type]
    return arguments.integer("seed", _number(value, {}), -(2**53), 2**53)


def patterns(what: str, value: object) -> tuple[str, ...]:
    """Read a list of patterns, or one string of them with commas between."""
    if isinstance(value, str) or value is None:
        text = word(value or "")
        # A run config has no lists, so people write one out inside a string.
        is_written_list = re.fullmatch(r"""\[\s*(["'].*["']\s*,?\s*)?\]""", text, re.DOTALL)
        value = (text[1:-1] if is_written_list else text).split(",")
    if not isinstance(value, list | tuple | set) or not all(isinstance(x, str) for x in value):
        raise TypeError(f'{what} takes names or patterns, as in "bn*, *.bias", not {value!r}')
    return tuple(filter(None, map(word, sorted(value) if isinstance(value, set) else value)))


def matches(name: str, pattern: str) -> bool:
    """A name with brackets in it matches itself too."""
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def flag(what: str, value: object) -> bool:
    meanings = {"true": True, "yes": True, "on": True, "1": True, "": False}
    meanings |= dict.fromkeys(["false", "no", "off", "0", "none"], False)
    if (text := word(str(value)).lower()) not in meanings:
        raise ValueError(f"{what} is true or false, not {value!r}")
    return meanings[text]
