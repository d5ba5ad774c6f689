"""List the compression methods."""

import argparse

from fedcomp._compressors.catalog import built_in, users_own
from fedcomp._spec.registry import fold, suggest

from .errors import UsageError
from .text import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="show this method's arguments and description")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(arguments: argparse.Namespace) -> None:
    methods = [*built_in(), *users_own()]
    if arguments.name:
        hint = suggest(arguments.name, [method.name for method in methods])
        methods = [method for method in methods if fold(method.name) == fold(arguments.name)]
        if not methods:
            raise UsageError(f"unknown method {arguments.name!r}: {hint}")
    if arguments.json:
        print_json(
            [
                {
                    "name": method.name,
                    "signature": method.signature,
                    "unbiased": method.compressor.unbiased,
                    "signed": method.compressor.accepts_negative,
                    "summary": method.summary,
                    "source": method.source,
                }
                for method in methods
            ]
        )
        return
    if arguments.name:
        print(f"{methods[0].signature}\n\n{methods[0].description}")
        return
    rows = [(m.name, "yes" if m.compressor.unbiased else "no", m.summary) for m in methods]
    print_table("<<<", [("Name", "Unbiased", "What it does"), *rows])
    print('\nA spec is a name with any arguments, such as "quantize(bits=2)".')
    print("`fedcomp list NAME` shows a method's arguments.")
