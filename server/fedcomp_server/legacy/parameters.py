"""The legacy API's ``Parameters`` as records, and decoded tensors as ``Parameters``."""

import functools
from collections import UserList
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from flwr.app import Array, ArrayRecord
from flwr.common import Parameters

from fedcomp._flower.lazy import NUMPY
from fedcomp._uplink.reply import LazyTensor
from fedcomp._wire.labels import Opaque, is_opaque, own_values


def to_record(parameters: Parameters) -> ArrayRecord:
    arrays = [Array("", (), parameters.tensor_type, data) for data in parameters.tensors]
    return ArrayRecord({str(i): array for i, array in enumerate(arrays)})


def lazy_parameters(tensors: Mapping[str, LazyTensor]) -> Parameters:
    types = (Opaque.read(n, x.tensor_spec).stype for n, x in tensors.items() if is_opaque(n))
    items = (x.decode().tobytes() if is_opaque(name) else (name, x) for name, x in tensors.items())
    return Parameters(cast(list[bytes], _LazyBytes(items)), next(types, NUMPY))


class _LazyBytes(UserList[bytes]):
    """A list of serialised tensors. Reading one decodes it; only a change makes it keep them."""

    def __init__(self, items: Iterable[tuple[str, LazyTensor] | bytes]) -> None:
        self._items = list(items)

    @functools.cached_property
    def data(self) -> list[bytes]:  # type: ignore[override]
        self._items = data = list(self)  # type: ignore[assignment]
        return data

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[bytes]:
        return map(_serialised, self._items)

    def __getitem__(self, index: Any) -> Any:
        found = self._items[index]
        return list(map(_serialised, found)) if isinstance(index, slice) else _serialised(found)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __copy__(self) -> Any:
        return list(self)


def _serialised(item: tuple[str, LazyTensor] | bytes) -> bytes:
    return Array(own_values(item[0], item[1].decode())).data if isinstance(item, tuple) else item
