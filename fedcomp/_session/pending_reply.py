"""Keeps a trained model while the clients of a round agree on a norm, so that it trains once."""

from fedcomp._arrays.batches import fetch
from fedcomp._arrays.tensors import Model
from fedcomp._lattice.lattices import EXACT
from fedcomp._lattice.tensor import LatticeTensor, Version

from .client_state import ClientState, Memory, Shelf


def keep(state: ClientState, channel: str, nonce: int, arrays: Model) -> None:
    """This takes the place of any reply that a round cut short has left behind."""
    version = {name: LatticeTensor.nearest(x, EXACT) for name, x in fetch(arrays).items()}
    state.save(Shelf.PENDING_REPLIES, channel, Memory(version))
    state.storage.write(Shelf.PENDING_NONCES, channel, [str(nonce).encode()])


def recall(state: ClientState, channel: str, nonce: int) -> Version:
    """Return the reply that was kept for this exchange, which is empty if it is gone."""
    is_ours = state.storage.read(Shelf.PENDING_NONCES, channel) == str(nonce).encode()
    return state.load(Shelf.PENDING_REPLIES, channel).version if is_ours else {}


def release(state: ClientState, channel: str) -> None:
    for shelf in Shelf.PENDING_REPLIES, Shelf.PENDING_NONCES:
        state.storage.remove(shelf, channel)
