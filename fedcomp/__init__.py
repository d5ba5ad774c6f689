"""Compression middleware for Flower.

The public API is the names in ``__all__`` here and in ``fedcomp.testing``. Those that need Flower
are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._compressors.base import Compressed, Compressor, from_spec
from ._compressors.sparse import RandomSparse, SparseCompressor, TopkSparse
from ._compressors.transfer import plot_transfer
from ._lattice import auto as _auto  # noqa: F401 (importing it registers its name)
from ._payload.payload import Payload, decode, encode
from ._payload.sums import decode_sum
from ._spec.registry import register
from ._wire.fields import PayloadError

if TYPE_CHECKING:
    from fedcomp_client.mod import compression_mod, compression_mod_with
    from fedcomp_client.secure import secure_mod
    from fedcomp_client.state_dicts import from_state_dict, to_state_dict
    from fedcomp_server.grid import CompressedGrid
    from fedcomp_server.report import write_report
    from fedcomp_server.secagg.workflow import CompressedSecAgg
    from fedcomp_server.strategy import CompressedStrategy

__version__ = "0.2.0"

__all__ = [
    "Compressed",
    "CompressedGrid",
    "CompressedSecAgg",
    "CompressedStrategy",
    "Compressor",
    "Payload",
    "PayloadError",
    "RandomSparse",
    "SparseCompressor",
    "TopkSparse",
    "__version__",
    "compression_mod",
    "compression_mod_with",
    "decode",
    "decode_sum",
    "encode",
    "from_spec",
    "from_state_dict",
    "plot_transfer",
    "register",
    "secure_mod",
    "to_state_dict",
    "write_report",
]

_LAZY = {
    "CompressedGrid": "fedcomp_server.grid",
    "CompressedSecAgg": "fedcomp_server.secagg.workflow",
    "CompressedStrategy": "fedcomp_server.strategy",
    "compression_mod": "fedcomp_client.mod",
    "compression_mod_with": "fedcomp_client.mod",
    "from_state_dict": "fedcomp_client.state_dicts",
    "secure_mod": "fedcomp_client.secure",
    "to_state_dict": "fedcomp_client.state_dicts",
    "write_report": "fedcomp_server.report",
}


def __getattr__(name: str) -> Any:
    if name not in (*_LAZY, "testing"):
        raise AttributeError(f"module 'fedcomp' has no attribute {name!r}")
    try:
        module = importlib.import_module(_LAZY.get(name, "fedcomp.testing"))
    except AttributeError as error:  # Python would take this to mean that the name is missing.
        raise ImportError(f"fedcomp.{name} could not be imported: {error!r}") from error
    return module if name == "testing" else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "testing"]
