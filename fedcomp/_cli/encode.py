"""Compress a file of tensors into a payload."""

import argparse
from pathlib import Path

from fedcomp._formatting import format_bytes, printable
from fedcomp._output import check_target, replacing
from fedcomp._payload.trial import attempt
from fedcomp._spec import options

from . import inputs
from .errors import UsageError, compressor
from .text import rounded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help=inputs.FORMATS)
    add("output", type=Path, help="the payload to write, such as model.fc")
    add(
        "--method",
        default="auto",
        metavar="SPEC",
        help="default: auto, which rounds each tensor as finely as its content needs; or lossless",
    )
    inputs.add_key_argument(parser)
    add("--seed", type=int, help="the same seed gives the same bytes")


def run(arguments: argparse.Namespace) -> None:
    is_lossless = options.word(arguments.method).lower() == "lossless"
    method = compressor("raw" if is_lossless else arguments.method)
    check_target(arguments.output, arguments.input)
    (contents,) = inputs.read_all([arguments.input], arguments.key, arguments.output)
    try:
        data, trial = attempt(contents.arrays, method, arguments.seed)
    except ValueError as error:
        raise UsageError(error) from error
    with replacing(arguments.output) as partial:
        partial.write_bytes(data)
    inputs.say_notes(arguments.input, contents)
    print(
        f"{printable(str(arguments.output))}: {format_bytes(trial.nbytes)} with {method}. "
        f"{rounded(trial.bits)} bits a value, {rounded(trial.ratio)}x against float32, "
        f"error {trial.error:.2g}"
    )
    if trial.worst and trial.worst[1]:
        name, error_of_worst = trial.worst
        print(f"The worst tensor is {printable(repr(name))}, with error {error_of_worst:.2g}")
