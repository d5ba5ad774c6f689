"""Turn a payload back into a file of tensors."""

import argparse
from pathlib import Path

from .._files.write import SUFFIXES, check_target, write
from .._wire.fields import PayloadError
from .._words import format_bytes, printable
from . import inputs
from .errors import UsageError
from .text import remark


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a payload")
    parser.add_argument(
        "output", type=Path, help=f"its ending chooses the format: {', '.join(SUFFIXES)}"
    )


def run(arguments: argparse.Namespace) -> None:
    check_target(path := arguments.output, arguments.input)
    payload, _ = inputs.payload_in(arguments.input)
    try:
        notes = write(path, payload)
    except PayloadError as error:
        raise UsageError(f"{arguments.input}: {error}") from error
    for note in notes:
        remark(note)
    print(f"{printable(str(path))}: {format_bytes(path.stat().st_size)}")
