"""The seed of a client's rounding, which must differ between clients for their noise to cancel."""

from fedcomp._arrays import batches
from fedcomp._arrays.tensors import Model
from fedcomp._wire.envelope import fingerprint


def rounding_seed(
    given: int | None, nonce: int, key: str, node: int, partition: object, reply: Model
) -> int:
    """``given`` is the server's seed for this message, in a run that must be repeatable.

    Node ids differ from run to run, so a client is then told apart by its partition, or failing
    that by what it has computed.
    """
    if given is None:
        return int.from_bytes(fingerprint(nonce, node, key))
    if partition is None:
        partition = [sample.tobytes() for sample in batches.samples(reply).values()]
    return int.from_bytes(fingerprint(given, key, partition))
