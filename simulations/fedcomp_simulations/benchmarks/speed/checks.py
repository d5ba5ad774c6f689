"""The kernel calls that are timed, and the checks that come first."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np

from fedcomp._arrays import tensors
from fedcomp._compressors.parts import levels
from fedcomp_kernels import reference
from fedcomp_kernels.folding import ROWS

NF4 = levels.table("nf4", levels.Request(4, signed=True)).values
_GROUP = 128
_AWKWARD_SIZES = 1, 127, 4097, 100_003


class MismatchError(Exception):
    """An output is wrong, so it is not worth timing."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise MismatchError(f"wrong output from {what}")


def row(label: str, *cells: str) -> str:
    return f"  {label:<46}" + "".join(f"{cell:>14}" for cell in cells)


@dataclass(frozen=True)
class Case:
    label: str
    kernel: str
    arguments: tuple[Any, ...]
    named: dict[str, Any] = field(default_factory=dict)

    def run(self, kernels: ModuleType) -> tuple[Any, ...]:
        call = getattr(kernels, self.kernel)
        if self.kernel == "fold":  # It takes many operands.
            return tuple(call(*([argument] for argument in self.arguments)))
        result = call(*self.arguments, **self.named)
        return result if isinstance(result, tuple) else (result,)

    def checked(self, kernels: ModuleType, oracle: ModuleType = reference) -> tuple[Any, ...]:
        on_host = tuple(tensors.to_host(a) if hasattr(a, "shape") else a for a in self.arguments)
        result, expected = self.run(kernels), Case("", self.kernel, on_host, self.named).run(oracle)
        same = map(tensors.identical, map(tensors.to_host, result), expected)
        require(all(same), f"{self.label}, which differs from {oracle.__name__}")
        return result


def cases(x: Any, kernels: ModuleType, widths: Iterable[int]) -> Iterator[Case]:
    for bits in widths:
        for rounding, seed in ("stochastic", 1), ("nearest", None):
            yield Case(
                f"{bits}-bit quantise and pack, {rounding}",
                "quantize_pack",
                (x, bits, _GROUP, seed),
            )
        packed = kernels.quantize_pack(x, bits, _GROUP, 1)
        yield Case(
            f"{bits}-bit unpack and dequantise",
            "unpack_dequantize",
            (*packed, bits, _GROUP, len(x)),
        )
    yield (nf4 := nf4_case(x))
    yield Case(
        "NF4 unpack and dequantise",
        "unpack_dequantize",
        (*nf4.run(kernels), 4, 64, len(x)),
        nf4.named,
    )
    yield Case("pack single bits", "pack_bits", (x,))
    yield Case("unpack single bits", "unpack_bits", (kernels.pack_bits(x), len(x)))


def folding_cases(x: Any, kernels: ModuleType) -> Iterator[Case]:
    for times in 1, 8:
        columns = -(-len(x) // ROWS // times)
        yield Case(f"fold, {times} to a sum", "fold", (x, columns, 1))
        (sums,) = kernels.fold([x], [columns], [1])
        yield Case(f"unfold, {times} to a sum", "unfold", (sums, len(x), 1))


def nf4_case(x: Any) -> Case:
    return Case("NF4 quantise and pack", "quantize_pack", (x, 4, 64, None), {"table": NF4})


def check_awkward_sizes(kernels: ModuleType, place: Callable[[Any], Any]) -> None:
    for size in _AWKWARD_SIZES:
        x = place(np.random.default_rng(size).standard_normal(size, np.float32))
        for case in cases(x, kernels, range(1, 9)):
            case.checked(kernels)


def relative_error(actual: tensors.Array, expected: tensors.Array) -> float:
    return float(np.sum((actual - expected) ** 2, dtype=float) / np.sum(expected**2, dtype=float))
