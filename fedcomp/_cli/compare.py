"""Try the compressors on your own update, and see what each would save."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.sampling import sample, weighted_median
from fedcomp._arrays.tensors import Array
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.catalog import built_in, users_own
from fedcomp._compressors.parts.normal_rounding import bits_for
from fedcomp._compressors.sketch import Sketch
from fedcomp._payload.trial import Trial, measure
from fedcomp._spec import options
from fedcomp._tuning import PRESETS

from . import bandwidth, forecast, inputs
from .comparison import plot, print_comparison
from .errors import UsageError, check_plot_path, compressor, positive
from .files.contents import listed
from .files.pairing import aligned
from .files.updates import difference
from .text import print_json, progress, remark

_METHODS = (
    *PRESETS,
    *("entropy(bits=2)", "entropy(bits=4)", "feedback(topk(99%))"),
    *("quantize(bits=4)", "nf4", "quantize(bits=8)"),
)
# These take longer than all the others together, so a large model gets them only on request.
_SLOW_METHODS = "lowrank(bits=0.25)", "lowrank(bits=1)", "eden(bits=1)"
_LARGE = 2**24
# A vector that moves this many times as far as most values do is taken for a running statistic.
_FAST = 4

# One update shows no response to noise, so a preset's row assumes this one.
_USUAL_RESPONSE = 0.005


class _Candidate(NamedTuple):
    spec: str  # As it was typed, which is often shorter than the method's own.
    method: Compressor
    preset: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "first",
        type=Path,
        metavar="UPDATE|BEFORE",
        help=f"an update, or a model before a round of training: {inputs.FORMATS}",
    )
    add("second", type=Path, nargs="?", metavar="AFTER", help="that model after the round")
    add(
        "--methods",
        nargs="+",
        action="extend",
        metavar="SPEC",
        help="specs, balanced, max, or all; default: a selection",
    )
    add("--clients", type=positive, default=10, metavar="N", help="in a round; default: 10")
    bandwidth.add_argument(parser)
    inputs.add_key_argument(parser)
    add("--common", action="store_true", help="leave out any tensor that only one file has")
    add("--seed", type=int, default=0, help="for the rounding; default: 0")
    add("--plot", type=Path, metavar="FILE", help="draw error against bits, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print JSON, for scripts")
    forecast.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    paths = [path for path in (arguments.first, arguments.second) if path]
    rate = bandwidth.bits_per_second(arguments.bandwidth)
    _candidates(arguments.methods or (), 1)  # Before the slow reading.
    if arguments.plot:
        check_plot_path(arguments.plot, *paths)
    forecast.check(arguments)
    update, model = _update(paths, arguments)
    whole_run = forecast.forecast(model, update, arguments, rate) if arguments.rounds else None
    del model
    values = sum(x.size for x in update.values())
    specs = arguments.methods or (*_METHODS, *(_SLOW_METHODS if values <= _LARGE else ()))
    if not arguments.methods and values > _LARGE:
        remark("lowrank and eden are slow on a model this large. To try them, use --methods")
    methods, rows = _candidates(specs, arguments.clients), []
    if unscored := _statistics(update):
        remark(
            f"errors leave out vectors that move far, as running statistics do: {listed(unscored)}"
        )
    with progress(methods, unit="method", leave=False) as bar:
        for candidate in bar:
            bar.set_postfix_str(candidate.spec, refresh=sys.stderr.isatty())
            try:
                trial = measure(update, candidate.method, arguments.seed, unscored)
                rows.append(_row(candidate, trial, rate))
            except ValueError as error:
                bar.clear()
                if len(methods) == 1:
                    raise UsageError(error) from error
                remark(f"left out: {error}")
    if not rows:
        raise UsageError("none of these methods can compress these tensors")
    rows.sort(key=lambda row: row["bytes"])
    figures = {
        "tensors": len(update),
        "values": values,
        "float32_bytes": 4 * values,
        "float32_transfer_seconds": 32 * values / rate,
        "bits_per_second": rate,
        "clients": arguments.clients,
        "methods": rows,
        "forecast": whole_run,
    }
    if arguments.json:
        print_json(figures)
    else:
        print_comparison(figures)
        if whole_run:
            forecast.print_forecast(whole_run, arguments)
    if arguments.plot:
        plot(rows, arguments.plot)
        remark(f"plot written to {arguments.plot}")


def _candidates(specs: Sequence[str], clients: int) -> list[_Candidate]:
    found = []
    for spec in options.split(specs):
        if (word := options.word(spec).lower()) in PRESETS:
            earned = clients * PRESETS[word].uplink_undone / _USUAL_RESPONSE
            method = Sketch(round(bits_for(min(earned, PRESETS[word].reply_noise)), 2))
            found.append(_Candidate(str(method), method, word))
        elif word == "all":
            found += [
                _Candidate(m.name, m.compressor)
                for m in (*built_in(), *users_own())
                if m.compressor.accepts_negative
            ]
        elif word == "lossless":
            raise UsageError("lossless codes against the whole model, which compare does not try")
        else:
            found.append(_Candidate(spec.strip(), compressor(spec)))
    return list(dict.fromkeys(found))


def _update(
    paths: list[Path], arguments: argparse.Namespace
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the update, and for a forecast, the model."""
    model = {}
    files = inputs.read_all(paths, arguments.key, arguments.plot)
    update = files[0].arrays
    if len(files) == 2:
        update = files[0].arrays = aligned(files, paths, only_common=arguments.common)
        model = dict(update) if arguments.rounds else {}
        update = difference(update, files[1].arrays)
    floats = {name: x for name, x in update.items() if tensors.is_float(x.dtype)}
    exact = [name for name, x in floats.items() if not tensors.can_round(x)]
    if not any(tensors.peak(floats[name]) for name in floats.keys() - exact):
        if len(paths) == 2:
            raise UsageError(f"no finite float differs between {paths[0]} and {paths[1]}")
        raise UsageError(f"{paths[0]} has no finite, non-zero floats to compress")
    for path, contents in zip(paths, files, strict=True):
        inputs.say_notes(path, contents)
    if exact:
        remark(f"NaN or extreme values travel exactly: {exact[0]!r} and {len(exact) - 1} more")
    return update, model


def _statistics(update: Mapping[str, Array]) -> list[str]:
    """BatchNorm's few statistics move so far that the error would be theirs alone."""
    moved = {name: x for name, x in update.items() if tensors.can_round(x) and tensors.peak(x)}
    sizes = {name: np.sqrt(np.mean(sample(x) ** 2)) for name, x in moved.items()}
    usual = weighted_median(list(sizes.values()), [x.size for x in moved.values()])
    return [name for name, x in moved.items() if x.ndim == 1 and sizes[name] > _FAST * usual]


def _row(candidate: _Candidate, trial: Trial, rate: float) -> dict[str, Any]:
    return {
        "spec": candidate.spec,
        "preset": candidate.preset,
        "bytes": trial.nbytes,
        "bits_per_value": trial.bits,
        "ratio": trial.ratio,
        "error": trial.error,
        "unbiased": candidate.method.unbiased,
        "encode_seconds": trial.encode_seconds,
        "decode_seconds": trial.decode_seconds,
        "transfer_seconds": 8 * trial.nbytes / rate,
    }
