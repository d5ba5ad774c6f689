"""Writes a reply's record that is no update: an echo of what was sent, or values of its own."""

from collections.abc import Collection

from fedcomp._arrays import batches
from fedcomp._arrays.tensors import Model, TensorSpec
from fedcomp._sync.lattice import Version, digest_of, layout_of
from fedcomp._sync.layout import write_layout
from fedcomp._wire.envelope import Kind, seal
from fedcomp._wire.shorthand import shorten
from fedcomp._wire.versions import VERSION

from .fields import UNCHANGED, write_rounded
from .unrounded import write_unrounded


def write_record(record: Model, base: Version, rounded: Collection[str]) -> bytes:
    """A tensor that is the ``base``'s stands for the server's. Any other is taken as it is."""
    fields = (
        (write_rounded(x) if name in rounded else None)
        or write_unrounded(x, base.get(name), rebases=False)
        for name, x in batches.fetch(record).items()
    )
    layout = write_layout({name: TensorSpec.of(x) for name, x in record.items()}, layout_of(base))
    return seal(Kind.UPLOAD, [digest_of(base), layout, [], shorten(fields, UNCHANGED)], VERSION, {})
