"""The speed of a client's link, as people type it."""

import argparse
import contextlib
import re

from .errors import UsageError

_RATE = r"\s*([\d.]+(?:e[-+]?\d+)?)\s*(?:([kmg]i?|)(bits?|bytes?|b|)(?:ps|/s|/sec)?)\s*"
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bandwidth",
        default="10",
        metavar="RATE",
        help='a client\'s link in Mbit/s, or with a unit, as in "2 MB/s"; default: 10',
    )


def bits_per_second(text: str) -> float:
    """A bare number is in Mbit/s. As usual, B is a byte and b a bit."""
    if match := re.fullmatch(_RATE, text, re.IGNORECASE):
        number, prefix, unit = match.groups()
        scale = _PREFIXES[prefix.lower()] if prefix or unit else 1e6
        scale *= 8 if unit == "B" or unit.lower().startswith("byte") else 1
        with contextlib.suppress(ValueError):
            if 1 <= (rate := float(number) * scale) <= 1e15:
                return rate
    raise UsageError(f'--bandwidth takes a rate such as 10, 500kbit/s or "2 MB/s", not {text!r}')
