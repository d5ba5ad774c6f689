"""The ``fedcomp`` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from fedcomp import __version__
from fedcomp._output import FileError

from . import plugins
from .errors import UsageError
from .text import remark

# Each is a module here, or nearly: "try" is a keyword. Its docstring is its summary.
_COMMANDS = "try compare encode decode inspect list simulate curves transfer bench warm"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fedcomp", description="Compression for Flower.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in _COMMANDS.split():
        command = importlib.import_module(f"{__name__}.{name.replace('try', 'trying')}")
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        plugins.add_argument(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        plugins.load(arguments.modules)
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, FileError, OSError, MemoryError) as error:
        remark(_cause(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)
