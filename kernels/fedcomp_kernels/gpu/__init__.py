"""The kernels in Triton, on torch tensors. See ``reference`` and ``cpu`` for what they compute.

Inputs are float32, float16, bfloat16 or a Difference. Division is ``div_rn`` and fused
multiply-add is off, because either shortcut would change codes. The functions that take many
operands launch once for each dtype among them, and wait for the device once for each too.
"""

from .batch import gather, magnitude_stats_all
from .dense import pack_bits, quantize_all, quantize_pack, unpack_bits, unpack_dequantize
from .folding import fold, unfold
from .rice import rice_encode
from .sparse import largest, round_segments, round_sparse
from .transfer import fetch, place

__all__ = [
    "fetch",
    "fold",
    "gather",
    "largest",
    "magnitude_stats_all",
    "pack_bits",
    "place",
    "quantize_all",
    "quantize_pack",
    "rice_encode",
    "round_segments",
    "round_sparse",
    "unfold",
    "unpack_bits",
    "unpack_dequantize",
]
