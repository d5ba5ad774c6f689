"""The two fields for the scales of a tensor's rows and columns."""

from typing import Any

import numpy as np

from fedcomp._arrays.lines import LARGEST_EXPONENT, LineScales, matrix_shape
from fedcomp._arrays.tensors import Shape

from .fields import PayloadError, expect_list
from .integers import add_into, write_dense


def write_scales(scales: LineScales) -> list[Any]:
    return [write_dense(exponents) for exponents in (scales.rows, scales.columns)]


def read_scales(fields: object, shape: Shape) -> LineScales:
    if 0 in shape:
        raise PayloadError("an empty tensor has no scales")
    pairs = zip(matrix_shape(shape), expect_list(fields, 2, "the scales"), strict=True)
    rows, columns = (add_into(np.zeros(count, np.int32), coded) for count, coded in pairs)
    if any(x.min() < -LARGEST_EXPONENT or x.max() > LARGEST_EXPONENT for x in (rows, columns)):
        raise PayloadError(f"a scale's exponent is beyond {LARGEST_EXPONENT}")
    return LineScales(shape, rows, columns)
