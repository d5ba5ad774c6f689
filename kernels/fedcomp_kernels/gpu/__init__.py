"""The kernels in Triton, on torch tensors. ``reference`` and ``sketching`` say what they compute.

Operands are float32, float16, bfloat16, Centres or a Difference. Division is ``div_rn`` and fused
multiply-add is off, because either shortcut would change codes. The functions that take many
operands launch once for each set of types among them, and their waits do not grow with either.
"""

from .batch import gather, magnitude_stats_all
from .common import wave_size
from .dense import pack_bits, quantize_all, quantize_pack, unpack_bits, unpack_dequantize
from .folding import fold, fold_and_round, unfold
from .lines import reply_sums, scale_lines
from .rice import rice_encode
from .rice_reader import add_rice
from .selection import largest
from .self_test import probe
from .sparse import find_zeros, round_segments, round_sparse, take_outliers
from .transfer import fetch, place

__all__ = [
    "add_rice",
    "fetch",
    "find_zeros",
    "fold",
    "fold_and_round",
    "gather",
    "largest",
    "magnitude_stats_all",
    "pack_bits",
    "place",
    "probe",
    "quantize_all",
    "quantize_pack",
    "reply_sums",
    "rice_encode",
    "round_segments",
    "round_sparse",
    "scale_lines",
    "take_outliers",
    "unfold",
    "unpack_bits",
    "unpack_dequantize",
    "wave_size",
]
