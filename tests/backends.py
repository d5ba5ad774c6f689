"""Operands of every kind, and a way to give them to either back end."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import torch

from fedcomp_kernels.operands import Centres, Difference, Sparse

LONGEST = 1_000_303 if torch.cuda.is_available() else 8492


def operands():
    """Their sizes end inside and on the edge of a block."""
    rng, found = np.random.default_rng(0), []
    half, brain = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
    kinds = [
        (np.float32, None, None),
        (half, None, None),
        (brain, None, None),
        (np.float32, np.int8, None),
        (brain, np.int16, brain),
        (half, np.int32, half),
        (np.float32, np.float32, half),
        (np.float32, np.float32, None),
        (None, np.int16, None),
    ]
    for i, size in enumerate([1, 2048, 4099, LONGEST]):
        for dtype, kind, via in kinds:
            x = None if dtype is None else rng.standard_normal(size).astype(dtype)
            base = kind and (rng.standard_normal(size) * 25).astype(kind)
            if kind and kind != np.float32:
                scales = [np.exp2(rng.integers(-3, 2, n), dtype="f") for n in (size // 77 + 1, 77)]
                ends = -1.5, 1.75, -1.625, 1.875
                base = Centres(
                    base, 0.0439453125, i % 2 == 0, ends, tuple(scales) if i > 1 else None
                )
            if kind:
                sign = -1 if kind == np.float32 and i % 2 else 1
                x = base if x is None else Difference(x, base, sign, via, (size,))
            found.append(x)
    return found


def there(value, device):
    """Indices, which are int64, stay on the host."""
    if isinstance(value, Sparse):
        return Sparse(*(there(x, device) for x in value))
    if isinstance(value, list | tuple):
        return type(value)(there(x, device) for x in value)
    if isinstance(value, Difference):
        return replace(value, values=there(value.values, device), base=there(value.base, device))
    if isinstance(value, Centres):
        integers, scales = there((value.integers, value.scales), device)
        return replace(value, integers=integers, scales=scales)
    if not isinstance(value, np.ndarray) or value.dtype == np.int64:
        return value
    if value.dtype.name == "bfloat16":
        return there(value.view(np.int16), device).view(torch.bfloat16)
    return torch.tensor(value, device=device)


def back(value):
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(back, value))
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else value


def assert_same(actual, expected):
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for left, right in zip(actual, expected, strict=True):
        assert left.dtype == right.dtype
        np.testing.assert_array_equal(left.view(np.uint8), right.view(np.uint8))
