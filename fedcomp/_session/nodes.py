"""What the server believes about each node. Every belief is checked, so any may be forgotten."""

from collections import OrderedDict
from dataclasses import dataclass, field

_MOST_NODES = 100_000


@dataclass(slots=True)
class Node:
    """Beliefs about one node.

    Attributes
    ----------
    has_mod
        By type of message, if that is known.
    held
        The version in each slot of each record.
    checkpoint
        The hashes of the first model's tensors that it has.
    received
        By model, the nonce of the last upload that counts as received.
    """

    has_mod: dict[str, bool | None] = field(default_factory=dict)
    held: dict[tuple[str, int], bytes | None] = field(default_factory=dict)
    checkpoint: frozenset[bytes] = frozenset()
    received: dict[str, int | None] = field(default_factory=dict)
    losses_in_a_row: int = 0


class Nodes(OrderedDict[int, Node]):
    """Restarted nodes come back with new ids, so those unseen for longest are dropped."""

    def seen(self, node_id: int) -> Node:
        node = self.setdefault(node_id, Node())
        self.move_to_end(node_id)
        if len(self) > _MOST_NODES:
            self.popitem(last=False)
        return node
