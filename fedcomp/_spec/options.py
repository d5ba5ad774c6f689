"""Options as people type them in a run or node config.

A config cannot hold None, so there the empty string leaves an option unset.
"""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

from . import arguments

_BYTE_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def word(value: Any) -> Any:
    """Strip text of spaces, and of quotes that outlived a shell."""
    return value.strip(" \t\n'\"") if isinstance(value, str) else value


def ratio(value: object) -> float | None:
    if value is None or word(value) == "":
        return None
    return arguments.number("ratio", _number(value, {"x": 1}), 1, 10_000)


def cap(what: str, value: object) -> int | None:
    if value is None or word(value) == "":
        return None
    return math.floor(arguments.number(what, _number(value, _BYTE_UNITS), 1, 2**62))


def _number(value: object, units: Mapping[str, float]) -> object:
    """Read text as a number with an optional unit. Anything else is left for the caller's check."""
    if isinstance(value, str):
        match = re.fullmatch(rf"(.*?)({'|'.join(units)})?", word(value).lower())
        with contextlib.suppress(ValueError):
            return float(match[1]) * units.get(match[2], 1) if match else value
    return value
