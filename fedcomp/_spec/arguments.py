"""Checks for a compressor's arguments, with errors that say what is allowed."""

import numbers
from collections.abc import Iterable, Mapping

from .registry import fold, suggest


def number(name: str, value: object, low: float, high: float) -> float:
    """Whole numbers come back as int, so that 2 and 2.0 give one spec."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not (not value < low and value <= high)
    ):
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
    real = float(value)
    return int(real) if real.is_integer() and abs(real) < 2**53 else real


def integer(name: str, value: object, low: int, high: int) -> int:
    whole = number(name, value, low, high)
    if not isinstance(whole, int):
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return whole


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return value


def choice(
    name: str, value: object, options: Iterable[str], aliases: Mapping[str, str] | None = None
) -> str:
    known = {fold(option): option for option in options}
    known |= {fold(alias): option for alias, option in (aliases or {}).items()}
    if not isinstance(value, str) or fold(value) not in known:
        raise ValueError(f"unknown {name} {value!r}: {suggest(str(value), known.values())}")
    return known[fold(value)]
