"""Keeps a trained model while the clients of a round agree on a norm, so that it trains once."""

from fedcomp._arrays.batches import fetch
from fedcomp._arrays.tensors import Model
from fedcomp._lattice.lattices import EXACT
from fedcomp._lattice.tensor import LatticeTensor, Version

from .client_state import ClientState, Memory, Section


def keep(state: ClientState, channel: str, nonce: int, arrays: Model) -> None:
    """This takes the place of any reply that a round cut short has left behind."""
    version = {name: LatticeTensor.nearest(x, EXACT) for name, x in fetch(arrays).items()}
    state.save(Section.PENDING_REPLIES, channel, Memory(version))
    state.storage.write(Section.PENDING_NONCES, channel, [str(nonce).encode()])


def recall(state: ClientState, channel: str, nonce: int) -> Version:
    """Return the reply that was kept for this exchange, which is empty if it is gone."""
    is_ours = state.storage.read(Section.PENDING_NONCES, channel) == str(nonce).encode()
    return state.load(Section.PENDING_REPLIES, channel).version if is_ours else {}


def release(state: ClientState, channel: str) -> None:
    for section in Section.PENDING_REPLIES, Section.PENDING_NONCES:
        state.storage.remove(section, channel)
