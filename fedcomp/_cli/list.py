"""List the compression methods."""

import argparse

from .._catalog import built_in
from .text import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(arguments: argparse.Namespace) -> None:
    methods = built_in()
    if arguments.json:
        print_json(
            [
                {
                    "name": method.name,
                    "spec": str(method.compressor),
                    "unbiased": method.compressor.unbiased,
                    "signed": method.is_signed,
                    "summary": method.summary,
                    "source": method.source,
                }
                for method in methods
            ]
        )
        return
    rows = [(m.name, "yes" if m.compressor.unbiased else "no", m.summary) for m in methods]
    print_table("<<<", [("Name", "Unbiased", "What it does"), *rows])
    print('\nA spec is a name with any arguments, such as "quantize(bits=2)".')
