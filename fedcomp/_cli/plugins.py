"""Loads the modules in which users register their own compressors."""

import argparse
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from fedcomp._spec import options

from .errors import UsageError


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers compressors of your own. May be repeated",
    )


def load(modules: Iterable[str]) -> None:
    """A module is looked for in the current folder too, as ``python -m`` does."""
    for typed in map(options.word, modules):
        path, is_file = Path(typed).expanduser(), typed.endswith(".py")
        if is_file and not path.is_file():
            raise UsageError(f"--import {typed}: there is no such file")
        if (folder := str((path.parent if is_file else Path()).resolve())) not in sys.path:
            sys.path.append(folder)
        try:
            module = importlib.import_module(path.stem if is_file else typed)
        except Exception as error:
            raise UsageError(f"--import {typed} failed: {error!r}") from error
        if is_file and Path(module.__file__ or "").resolve() != path.resolve():
            raise UsageError(f"--import {typed}: another module has its name, so rename the file")
