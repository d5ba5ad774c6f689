"""What the server believes about each node. Every belief is checked, so any may be forgotten."""

from collections import OrderedDict
from dataclasses import dataclass, field

from fedcomp._wire.versions import FIRST_VERSION

_MOST_NODES = 100_000


@dataclass(slots=True)
class Node:
    """Beliefs about one node.

    Attributes
    ----------
    has_mod
        By type of message, if that is known.
    reads
        The newest format that it reads, as its last payload said.
    takes_exact
        False once a node of the first format has refused an exact upload, as under its own cap.
    held
        The version in each slot of each record.
    checkpoint
        The hashes of the first model's tensors that it has.
    received
        By lineage, the nonce of the last upload that counts as received.
    """

    has_mod: dict[str, bool | None] = field(default_factory=dict)
    reads: int = FIRST_VERSION
    takes_exact: bool = True
    held: dict[tuple[str, int], bytes | None] = field(default_factory=dict)
    checkpoint: frozenset[bytes] = frozenset()
    received: dict[str, int | None] = field(default_factory=dict)
    losses_in_a_row: int = 0

    @property
    def is_new(self) -> bool:
        return all(found is None for found in self.has_mod.values())


class Nodes(OrderedDict[int, Node]):
    """Restarted nodes come back with new ids, so those unseen for longest are dropped."""

    def seen(self, node_id: int) -> Node:
        node = self.setdefault(node_id, Node())
        self.move_to_end(node_id)
        if len(self) > _MOST_NODES:
            self.popitem(last=False)
        return node
