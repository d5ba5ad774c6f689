"""Adds payloads as integers, and decodes once."""

import itertools
import numbers
from collections.abc import Iterable

from fedcomp._arrays.tensors import Array
from fedcomp._compressors.summable.summation import TensorSum
from fedcomp._wire.fields import reading

from .payload import read_tensors

# Integers are at most 2^16, so sums stay below 2^63.
_MOST_WEIGHT = 2**46


def decode_sum(payloads: Iterable[bytes], weights: Iterable[int] | None = None) -> dict[str, Array]:
    """Return the weighted sum of payloads from :func:`encode`, by adding their integers.

    They must come from one max-norm compressor, with one ``norm``. They are read one at a time,
    and no sum can overflow. Results are float64, or complex128 for complex tensors.

    Parameters
    ----------
    weights
        A whole number for each payload, such as its count of examples. By default all are 1.
    """
    if isinstance(payloads, bytes | bytearray | memoryview):
        raise TypeError("decode_sum takes several payloads; use decode for one")
    sums: dict[str, TensorSum] = {}
    count = total = 0
    for data, weight in itertools.zip_longest(payloads, () if weights is None else weights):
        if data is None or (weight is None and weights is not None):
            raise ValueError("there must be one weight for each payload")
        weight = _whole(1 if weight is None else weight)
        if (total := total + weight) > _MOST_WEIGHT:
            raise ValueError(f"the weights add up to more than {_MOST_WEIGHT}")
        with reading(f"payload {count}"):
            found = read_tensors(data)
        sums = (
            sums if count else {name: TensorSum(item.tensor_spec) for name, item in found.items()}
        )
        if odd := found.keys() ^ sums.keys():
            raise ValueError(f"only one of payloads 0 and {count} has the tensor {min(odd)!r}")
        for name, item in found.items():
            if reason := sums[name].obstacle(item):
                raise ValueError(f"tensor {name!r} of payload {count} cannot be summed: {reason}")
            with reading(f"tensor {name!r} of payload {count}"):
                sums[name].add(item, weight)
        count += 1
    if not count:
        raise ValueError("there are no payloads to sum")
    return {name: sums.pop(name).decode() for name in list(sums)}


def _whole(weight: object) -> int:
    if isinstance(weight, numbers.Real) and not weight < 0 and float(weight).is_integer():
        return int(float(weight))
    raise ValueError(
        f"a weight must be a whole number from 0 up, not {weight!r}: multiply an update by any "
        "other weight before it is encoded"
    )
