"""What clients' replies have shown about the tensors of a model that is being published."""

from collections import defaultdict
from dataclasses import dataclass, field

from fedcomp._arrays.tensors import DType
from fedcomp._sync.layout import Layout
from fedcomp._sync.tensor_roles import Role

# Once others reply with floats, a node's integers count for this many versions after its reply.
_VERSIONS_REMEMBERED = 8


@dataclass
class Replied:
    """By tensor: its role in the latest replies, its type there, and if it is an integer to any.

    Strategies widen types as they average, so the model itself does not show these.
    ``statistics`` has the tensors that the latest replies showed to be such.
    """

    roles: dict[str, Role] = field(default_factory=dict)
    dtypes: dict[str, DType] = field(default_factory=dict)
    statistics: set[str] = field(default_factory=set)
    _servers_integers: set[str] = field(default_factory=set)
    # By tensor and node: the version that it last answered with integers. The oldest comes first.
    _integer_nodes: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))

    @property
    def integers(self) -> set[str]:
        return self._servers_integers | {name for name, n in self._integer_nodes.items() if n}

    def note(self, layout: Layout, node: int, version: int) -> None:
        for name, (dtype, _) in layout.items():
            self.dtypes[name], nodes = dtype, self._integer_nodes[name]
            nodes.pop(node, None)
            while nodes and nodes[oldest := next(iter(nodes))] < version - _VERSIONS_REMEMBERED:
                del nodes[oldest]
            if dtype.kind in "biu":
                nodes[node] = version

    def note_model(self, layout: Layout) -> None:
        self._servers_integers.update(n for n, (dtype, _) in layout.items() if dtype.kind in "biu")
