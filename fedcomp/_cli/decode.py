"""Turn a payload back into a file of tensors."""

import argparse
from pathlib import Path

from fedcomp._formatting import format_bytes, printable
from fedcomp._output import check_target
from fedcomp._payload.payload import Payload
from fedcomp._wire.fields import PayloadError

from . import inputs
from .errors import UsageError
from .files.write import SUFFIXES, write
from .text import remark


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a payload")
    parser.add_argument(
        "output", type=Path, help=f"its ending chooses the format: {', '.join(SUFFIXES)}"
    )


def run(arguments: argparse.Namespace) -> None:
    check_target(path := arguments.output, arguments.input)
    payload, _ = inputs.payload_in(arguments.input, Payload)
    try:
        notes = write(path, payload)
    except PayloadError as error:
        raise UsageError(f"{arguments.input}: {error}") from error
    for note in notes:
        remark(note)
    print(f"{printable(str(path))}: {format_bytes(path.stat().st_size)}")
