"""Mistakes that the user can mend, which get one line and no traceback."""

import argparse
import importlib.util
from pathlib import Path

from fedcomp._compressors.base import Compressor, from_spec
from fedcomp._output import check_target
from fedcomp._spec import options
from fedcomp._tuning import PRESETS


class UsageError(Exception):
    """The message names the cause."""


def require(extra: str, purpose: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UsageError(
            f"{purpose} needs the '{extra}' extra (missing: {', '.join(missing)}). "
            f'In a clone of fedcomp, run: pip install ".[{extra}]"'
        )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, not {text!r}")
    return int(text)


def compressor(spec: str) -> Compressor:
    if (name := options.word(spec).lower()) in PRESETS:
        raise UsageError(
            f"{name!r} is a preset, which needs a run to choose its steps. Here give a method, "
            'such as auto, lossless or "quantize(bits=4)"'
        )
    try:
        return from_spec(spec)
    except ValueError as error:
        raise UsageError(error) from error


def check_plot_path(path: Path, *inputs: Path) -> None:
    check_ending(path, "plot", ".png", ".svg", ".pdf")
    check_target(path, *inputs)


def check_ending(path: Path, what: str, *endings: str) -> None:
    if path.suffix.lower() not in endings:
        listed = f"{', '.join(endings[:-1])} or {endings[-1]}"
        raise UsageError(f"the {what}'s name must end in {listed}, unlike {path}")
