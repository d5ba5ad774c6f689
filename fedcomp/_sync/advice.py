"""Names the largest reason why a run saves less than it could, and what to do about it."""

from fedcomp._formatting import format_bytes

from .config import Config
from .journal import Journal, Spent
from .ledger import Ledger
from .opaque import own_name

# A cause is worth naming if it has this share of all bytes, and the whole messages save less than
# the second figure.
_LARGE_SHARE, _AMPLE_SAVING = 0.45, 100
_NAMES_SHOWN = 3

_CAUSES = {
    Spent.FRAMING: "Flower's own framing of each message, which no compression removes. Arrays "
    "this small gain little: send fewer messages, with more local work in each",
    Spent.WITHOUT_MOD: "for clients without the mod. List it first on every client: "
    "ClientApp(mods=[fedcomp.compression_mod, ...])",
    Spent.OLDER_CLIENTS: "for clients with an older fedcomp, or in replies to messages that had no "
    "arrays. Upgrade fedcomp on the clients",
    Spent.QUERIES: "arrays in queries, which are left as they are. Pass compress_queries=True",
    Spent.OTHER_RECORDS: "records in replies that answer nothing that was sent. If one is a "
    "trained model, give it the name that it was sent under, and leave out any that is not used",
}


def advice(config: Config, ledger: Ledger, *, is_early: bool = False) -> str | None:
    """While it ``is_early``, first downloads prove nothing, since they may yet be outweighed."""
    traffic, spent = ledger.traffic, ledger.journal.spent
    total = traffic.bytes_up + traffic.bytes_down + spent[Spent.FRAMING]
    plain = traffic.plain_up + traffic.plain_down + spent[Spent.FRAMING]
    if config.preset == "off" or not traffic.plain_down + traffic.plain_up:
        return None
    causes = [(spent[cause], text) for cause, text in _CAUSES.items()]
    causes += [] if is_early else [(spent[Spent.FIRST_DOWNLOADS], _first_downloads(ledger.journal))]
    causes += [] if config.downlink_compressor else _dear_tensors(config, ledger.journal)
    amount, text = max(causes, key=lambda cause: cause[0])
    if amount < _LARGE_SHARE * total or plain > _AMPLE_SAVING * total:
        return None
    share = f"{amount / total:.0%} of the bytes ({format_bytes(amount)})"
    return f"this run could save more. About {share} were {text}"


def _first_downloads(journal: Journal) -> str:
    if 2 * journal.spent[Spent.ON_A_RANDOM_START] > journal.spent[Spent.FIRST_DOWNLOADS]:
        return (
            "first downloads of a random start. Their share falls as a run goes on, and "
            'preset="max" makes them far smaller'
        )
    return (
        "first downloads. If clients have the starting model, tell their mod: "
        "fedcomp.compression_mod_with(checkpoint=...)"
    )


def _dear_tensors(config: Config, journal: Journal) -> list[tuple[int, str]]:
    """Return the bytes and the advice for exact tensors, and for those that are no weights."""
    exact: dict[str, int] = {}
    precise: dict[str, int] = {}
    for layers in journal.layers.values():
        for name, layer in layers.items():
            if layer.step is None and layer.values:
                found = exact if layer.is_exact else precise
                found[own_name(name)] = layer.bytes_up + layer.bytes_down
    remedy = "Narrow exact=" if config.exact else "Send them less often, or in a narrower dtype"
    return [
        (sum(exact.values()), f"tensors that travel exactly: {_dearest(exact)}. {remedy}"),
        (
            sum(precise.values()),
            f"tensors that are not plain weights, and so stay precise: {_dearest(precise)}. Keep "
            "optimiser state on the clients if you can, and send unlike values as separate arrays",
        ),
    ]


def _dearest(costs: dict[str, int]) -> str:
    names = sorted(costs, key=costs.__getitem__, reverse=True)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.100}" for name in names[:_NAMES_SHOWN]) + more
