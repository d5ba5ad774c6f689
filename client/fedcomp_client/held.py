"""Keeps a trained model while the clients of a round settle on a grid, so that it trains once."""

from collections.abc import Mapping

from flwr.app import Context, RecordDict

from fedcomp._batches import fetch
from fedcomp._sync.download import Download
from fedcomp._sync.lattice import EXACT, Held
from fedcomp._tensors import Tensor

from . import records, state

_MARK = "\0held "


def keep(context: Context, key: str, nonce: int, arrays: Mapping[str, Tensor]) -> None:
    version = {name: Held.nearest(x, EXACT) for name, x in fetch(arrays).items()}
    state.save(context, _slot(key, nonce), state.Memory(version))


def release(context: Context, key: str) -> None:
    """Forget whatever is held, including what a round that was cut short left behind."""
    state.forget(context, records.channel(key) + _MARK)


def recall(context: Context, downloads: Mapping[str, Download]) -> RecordDict | None:
    """Return the arrays of the reply that these downloads resume, unless they are gone."""
    found = {key: state.load(context, _slot(key, d.terms.nonce)) for key, d in downloads.items()}
    if not all(memory.version for memory in found.values()):
        return None
    return records.answer({key: records.from_version(m.version) for key, m in found.items()})


def _slot(key: str, nonce: int) -> str:
    return f"{records.channel(key)}{_MARK}{nonce}"
