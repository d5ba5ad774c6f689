"""Forecasts the bytes and the transfer time of a whole run, from one client's round."""

import argparse
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from fedcomp._arrays.tensors import Array
from fedcomp._control.traits import Aggregation, Clipping, StrategyTraits
from fedcomp._formatting import format_bytes
from fedcomp._secagg.plan import limb_bits
from fedcomp._session.config import Config
from fedcomp._tuning import PRESETS, SECAGG

from .errors import UsageError, positive
from .rehearsal import Exchanged, Sample, is_short, must_be_exact, rehearse, sample_of
from .text import duration, print_table, rounded

_PRIVACY = {
    "none": StrategyTraits(Aggregation.MEAN),
    "local": StrategyTraits(Aggregation.MEAN),
    "client-clipping": StrategyTraits(Aggregation.MEAN, Clipping.CLIENTS, "clipping"),
    "server-clipping": StrategyTraits(Aggregation.ROBUST, Clipping.SERVER, "clipping"),
    "secagg": StrategyTraits(Aggregation.MEAN),
}
# A rehearsal has at most this many clients in a round, and this many exchanges.
_MOST_CLIENTS, _MOST_EXCHANGES = 10, 200
# Under SecAgg+: how many of a weight's values each preset folds into a sum; the bytes of any other
# value; and those of keys and shares, for each other client.
_SUMMED = {"balanced": 3.6, "max": 10}
_SUMMED_FINELY, _KEYS = 10, 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to forecast a whole run").add_argument
    add("--rounds", type=positive, metavar="N", help="the length of the run")
    add(
        "--total-clients",
        type=positive,
        metavar="N",
        help="those to sample from; default: --clients",
    )
    add("--has-checkpoint", action="store_true", help="clients have the starting model")
    add("--privacy", choices=_PRIVACY, type=str.lower, default="none", help="default: none")


def check(arguments: argparse.Namespace) -> None:
    is_described = (
        arguments.total_clients or arguments.has_checkpoint or arguments.privacy != "none"
    )
    if is_described and not arguments.rounds:
        raise UsageError("a forecast needs --rounds too")
    if arguments.rounds and not arguments.second:
        raise UsageError("a forecast needs the model both before and after a round")
    if (arguments.total_clients or arguments.clients) < arguments.clients:
        raise UsageError(
            f"--total-clients is fewer than the {arguments.clients} --clients of a round"
        )


def forecast(
    model: Mapping[str, Array],
    update: Mapping[str, Array],
    arguments: argparse.Namespace,
    rate: float,
) -> list[dict[str, Any]]:
    """Return the bytes and seconds of the plain run, and of each preset."""
    samples, messages = sample_of(model, update), arguments.rounds * arguments.clients
    plain = sum(x.nbytes for x in model.values())
    if arguments.privacy == "secagg":
        plain = 8 * sum(x.size for x in model.values())
    exact = sum(x.nbytes for n, x in model.items() if must_be_exact(x) and update[n].any())
    rows = [("off", float(plain), float(plain))]
    for preset in PRESETS:
        up, down = _mean_bytes(samples, preset, arguments)
        rows.append((preset, up + exact, down + exact))
    return [
        {
            "preset": preset,
            "bytes_up": round(messages * up),
            "bytes_down": round(messages * down),
            "saving": 2 * plain / (up + down),
            "transfer_seconds": 8 * arguments.rounds * (up + down) / rate,
        }
        for preset, up, down in rows
    ]


def _mean_bytes(
    samples: Sequence[Sample], preset: str, arguments: argparse.Namespace
) -> tuple[float, float]:
    """Return the bytes of an exchange each way, on average over the run."""
    rounds, cohort, privacy = arguments.rounds, arguments.clients, arguments.privacy
    turns = (arguments.total_clients or cohort) / cohort
    few = min(cohort, _MOST_CLIENTS)
    rehearsed = min(rounds, _MOST_EXCHANGES // few)
    config = Config.build(_PRIVACY[privacy], preset=preset, seed=0)
    norm = 1e30 if privacy == "client-clipping" else None
    found = rehearse(samples, config, rehearsed, few, round(few * turns), norm=norm)

    def mean(exchanges: Sequence[Exchanged], way: str) -> float:
        """The rounds that were not rehearsed go as the last third of the others did."""
        if not exchanges:
            return 0
        late = [x for x in exchanges if 3 * (x.round + 1) > 2 * rehearsed] or exchanges
        early, steady = (statistics.mean(getattr(x, way) for x in xs) for xs in (exchanges, late))
        return float((rehearsed * early + (rounds - rehearsed) * steady) / rounds)

    first = statistics.mean(x.down for x in found if x.is_first)
    later = mean([x for x in found if not x.is_first], "down") if rehearsed > 1 else first
    later = later or first
    newcomers = turns * (1 - (1 - 1 / turns) ** rounds) / rounds
    if arguments.has_checkpoint:  # Those of the first round need nothing.
        first = min(first, later) * (1 - 1 / rounds / newcomers)
    up, down = mean(found, "up"), newcomers * first + (1 - newcomers) * later
    if privacy == "secagg":
        return _masked_bytes(samples, preset, cohort, rounds), down + _KEYS * cohort
    return up, down


def _masked_bytes(samples: Sequence[Sample], preset: str, cohort: int, rounds: int) -> float:
    width = math.log2(2 * SECAGG.reach * math.sqrt(cohort / 6 / SECAGG.rounding_share))
    first, later = limb_bits(cohort) + cohort.bit_length(), math.ceil(width) / _SUMMED[preset]
    coarse = (first + (rounds - 1) * later) / rounds / 8
    each = (
        (_SUMMED_FINELY if is_short(x.values) else coarse) * x.values.size * x.weight
        for x in samples
    )
    return float(sum(each) + _KEYS * cohort)


def print_forecast(rows: Sequence[Mapping[str, Any]], arguments: argparse.Namespace) -> None:
    print(
        f"\nForecast for {arguments.rounds} rounds of {arguments.clients} of "
        f"{arguments.total_clients or arguments.clients} clients, privacy: {arguments.privacy}\n"
    )
    cells = [
        (
            "plain Flower" if row["preset"] == "off" else f'preset="{row["preset"]}"',
            *(format_bytes(row[key]) for key in ("bytes_up", "bytes_down")),
            f"{rounded(row['saving'])}x",
            duration(row["transfer_seconds"]),
        )
        for row in rows
    ]
    print_table("<>>>>", [("", "Up", "Down", "Saving", "Transfer"), *cells])
    print(
        "\nBytes are for all clients, with first downloads. Clients transfer at the same time.\n"
        "A real run may differ by a third. `fedcomp try` measures one, and its quality."
    )
