"""A downlink under the user's own compressor, which sends the gap to the last version.

What one round misses, the next makes up, so nothing drifts.
"""

from collections.abc import Mapping

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, TensorSpec
from fedcomp._compressors.base import Compressor
from fedcomp._compressors.context import EncodeContext
from fedcomp._control.plan import RoundPlan, Treatment
from fedcomp._lattice.tensor import LatticeTensor, Version

from .changes import CompressedDelta
from .rounding import Rounded

# A compressor has fallen behind if the gap is more than this share of the tensor's magnitude.
_FARTHEST = 1 / 8


def close_gaps(
    model: Mapping[str, Array], plan: RoundPlan, held: Version, compressor: Compressor, seed: int
) -> dict[str, Rounded]:
    """Leave out the tensors that are new, exact or one-signed, or have moved too far to follow."""
    gaps, found = {}, {}
    for name, x in model.items():
        tensor, content = plan.tensors[name], plan.tensors[name].content
        is_suited = tensor.download is not Treatment.EXACT and content and content.low < 0
        is_held = name in held and held[name].tensor_spec == TensorSpec.of(x)
        if is_suited and is_held and tensors.can_round(values := held[name].values()):
            gaps[name] = tensors.widen(x) - tensors.widen(values)
    for name, compressed in compressor.compress_model(gaps, EncodeContext(seed % 2**64)).items():
        # The least-squares gain never widens the gap, however noisy the compressor.
        sent = compressed.decode().astype(np.float64)
        energy = np.vdot(sent, sent)
        gain = np.vdot(sent, gaps[name]) / energy if energy else 0
        delta = CompressedDelta(np.float32(gain), compressed)
        if _is_near(new := delta.apply(held[name], held[name].tensor_spec), model[name]):
            found[name] = Rounded(new, [delta])
    return found


def _is_near(held: LatticeTensor, x: Array) -> bool:
    """Whether clients that get ``held`` would still be training the server's tensor."""
    gap = tensors.widen(x) - tensors.widen(held.values())
    return tensors.magnitude_stats(gap).mass <= _FARTHEST * tensors.magnitude_stats(x).mass
