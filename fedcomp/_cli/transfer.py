"""Plot what a level set makes of each input from 0 to 1."""

import argparse
from pathlib import Path

from fedcomp._compressors.transfer import plot_transfer
from fedcomp._output import replacing

from .errors import UsageError, check_plot_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", help='a level set or a spec: dynamic, "apot(bits=6, k=3)", ...')
    parser.add_argument(
        "--plot",
        type=Path,
        default=Path("fedcomp-transfer.png"),
        metavar="FILE",
        help="default: %(default)s",
    )


def run(arguments: argparse.Namespace) -> None:
    check_plot_path(arguments.plot)
    try:
        with replacing(arguments.plot) as partial:
            plot_transfer(arguments.spec, partial)
    except ValueError as error:
        raise UsageError(error) from error
    print(f"Plot written to {arguments.plot}")
