"""One sign for each of many normal sums, and the gain that makes those unbiased."""

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array, Tensor
from fedcomp._wire.fields import read_array


def write_signs(sums: Tensor, energy: float) -> tuple[float, bytes]:
    """Return the gain and the packed signs. ``energy`` is that of the values that were folded."""
    kernels, _ = tensors.kernels_for(sums)
    mass = tensors.magnitude_stats(sums).mass
    packed = kernels.pack_bits(tensors.namespace(sums).sign(sums))
    return energy / mass if mass else 0, tensors.to_host(packed).tobytes()


def read_signs(data: object, count: int) -> Array:
    """Return ``count`` float32 values of 1 or -1."""
    packed = read_array(data, np.uint8, -(-count // 8), "the signs")
    bits = np.unpackbits(packed, count=count, bitorder="little")
    return np.asarray(bits * np.float32(2) - np.float32(1))
