"""What a ledger has to tell the user: why a run saves less than it could, or may come to harm."""

from collections.abc import Sequence

from fedcomp._control.plan import Reason, Treatment
from fedcomp._formatting import format_bytes
from fedcomp._tuning import MAX
from fedcomp._wire.labels import own_name

from .ledger import Ledger, Spent
from .rounds import TensorRow

# A cause is worth naming if it has this share of all bytes, and the whole messages save less than
# the second figure.
_LARGE_SHARE, _AMPLE_SAVING = 0.45, 100
# The bits that a lossy weight takes in each direction, over a long run under the default preset.
_USUAL_BITS = 0.55
# Noise is harmful at this multiple of the undone share that ``max`` allows, or if a reply has the
# second multiple of its update's energy.
_HARMFUL, _DROWNED = 5, 1000
HARMFUL_SHARE = _HARMFUL * MAX.uplink_undone

_WIDE_TYPES = "float32", "float64", "int32", "int64"

_CAUSES = {
    Spent.FRAMING: "Flower's own framing of each message, which no compression removes. Arrays "
    "this small gain little: send fewer messages, with more local work in each",
    Spent.WITHOUT_MOD: "for clients without the mod, or with another release of it. List it first "
    "on every client: ClientApp(mods=[fedcomp.compression_mod, ...])",
    Spent.UNINVITED: "in replies to messages that had no arrays, which are not compressed",
    Spent.QUERIES: "arrays in queries, which are left as they are. Pass compress_queries=True",
    Spent.OTHER_RECORDS: "records in replies that have the shapes of a model that was sent, but "
    "are not its update. If one is the trained model, give it the name that it was sent under",
    Spent.FIRST_DOWNLOADS: "first downloads, whose share falls as a run goes on",
}
_CHECKPOINT = (
    ". If clients have the starting model, tell their mod: "
    "fedcomp.compression_mod_with(checkpoint=...)"
)


def fitting_declaration(ledger: Ledger) -> str | None:
    """Return the ``aggregation=`` that fits the replies so far, if it would save much."""
    traffic, found = ledger.traffic, ledger.undeclared
    if not found.replied or found.nbytes < _LARGE_SHARE * (traffic.bytes_up + traffic.bytes_down):
        return None
    return "changes" if 2 * found.replaced > found.replied else "mean"


def undeclared(ledger: Ledger) -> str | None:
    if not (word := fitting_declaration(ledger)):
        return None
    traffic, found, are_changes = ledger.traffic, ledger.undeclared, word == "changes"
    total = traffic.bytes_up + traffic.bytes_down
    declared = total - found.nbytes + _USUAL_BITS * found.values / 8
    return (
        "the app reads the replies' arrays itself, so weights travel without noise, and the run "
        f"saves {traffic.saving:.1f}x. If {'they are changes or gradients, and ' * are_changes}it "
        f'uses them only through their weighted mean, add aggregation="{word}" to the wrapper. A '
        f"long run would then save about {traffic.saving * total / declared:.0f}x"
    )


def largest_cause(
    ledger: Ledger, *, is_early: bool, has_lattices: bool, has_exact: bool
) -> str | None:
    """While it ``is_early``, first downloads prove nothing, since they may yet be outweighed."""
    traffic, spent = ledger.traffic, ledger.spent
    total = traffic.bytes_up + traffic.bytes_down + spent[Spent.FRAMING]
    plain = traffic.plain_up + traffic.plain_down + spent[Spent.FRAMING]
    if not traffic.plain_down + traffic.plain_up:
        return None
    skipped = [Spent.FIRST_DOWNLOADS] * is_early
    texts = dict(_CAUSES)
    if ledger.checkpoints[False] and not ledger.checkpoints[True]:
        texts[Spent.FIRST_DOWNLOADS] += _CHECKPOINT
    causes = [(spent[cause], text) for cause, text in texts.items() if cause not in skipped]
    causes += _dear_tensors(ledger, has_exact) if has_lattices else []
    amount, text = max(causes, key=lambda cause: cause[0])
    if amount < _LARGE_SHARE * total or plain > _AMPLE_SAVING * total:
        return None
    share = f"{amount / total:.0%} of the bytes ({format_bytes(amount)})"
    return f"this run could save more. About {share} were {text}"


def harm(ledger: Ledger, forcing_options: str) -> str | None:
    """Name the tensors whose noise was harmful in both of the last two rounds."""
    before, last = (ledger.rounds.rows.get(ledger.round_index - i, {}) for i in (1, 0))
    for record in before.keys() & last.keys():
        found = before[record], last[record]
        names = [
            n for n in last[record] if all(n in rows and _is_harmful(rows[n]) for rows in found)
        ]
        if names:
            cause = forcing_options or "a node's cap"
            return (
                f"{cause} forces so much noise into {_listed(names, 5)} of record {record!r} that "
                "training is likely to suffer. Leave that to the default preset, or name those "
                "tensors in exact="
            )
    return None


def _is_harmful(row: TensorRow) -> bool:
    return (
        (row.undone_up or 0) > HARMFUL_SHARE
        or row.undone_down > _HARMFUL * MAX.downlink_undone
        or (row.noise or 0) > _DROWNED
        or (row.upload is Reason.SOLVED and row.reply is Treatment.LOSSY)
    )


def _dear_tensors(ledger: Ledger, has_exact: bool) -> list[tuple[int, str]]:
    """Return the bytes and the advice for exact tensors and fine ones, where there is any to give.

    Bytes, such as XGBoost's trees, have no narrower type. Where nothing is a weight, as in vertical
    FL, the fine tensors are the app's whole purpose.
    """
    costs: dict[Treatment, dict[str, int]] = {treatment: {} for treatment in Treatment}
    for layers in ledger.layers.values():
        for name, layer in layers.items():
            if has_exact or layer.dtype in _WIDE_TYPES or layer.treatment:
                costs[layer.treatment][own_name(name)] = layer.bytes_up + layer.bytes_down
    exact, fine = (
        (sum(found.values()), _listed(sorted(found, key=found.__getitem__, reverse=True), 3))
        for found in (costs[Treatment.EXACT], costs[Treatment.FINE])
    )
    remedy = "Narrow exact=" if has_exact else "Send them less often, or in a narrower dtype"
    return [
        (exact[0], f"tensors that travel exactly: {exact[1]}. {remedy}"),
        (
            fine[0] * bool(costs[Treatment.LOSSY]),
            f"tensors that are not plain weights, and so stay precise: {fine[1]}. Keep optimiser "
            "state on the clients if you can, and send unlike values as separate arrays",
        ),
    ]


def _listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"{own_name(name)!r:.100}" for name in names[:most]) + more
