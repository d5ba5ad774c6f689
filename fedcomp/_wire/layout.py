"""A model's names, dtypes and shapes, sent only where the receiver does not know them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from fedcomp._arrays.tensors import TensorSpec

from .fields import (
    PayloadError,
    expect,
    expect_int,
    expect_list,
    read_dtype,
    read_tensor_spec,
)
from .labels import check_label

Layout: TypeAlias = Mapping[str, TensorSpec]


def write_layout(layout: Layout, known: Layout) -> list[Any] | None:
    if known and list(layout.items()) == list(known.items()):
        return None
    position = {name: i for i, name in enumerate(known)}
    items: list[Any] = []
    for name, tensor_spec in layout.items():
        if name not in known or known[name].shape != tensor_spec.shape:
            items.append([name, *tensor_spec.write()])
        else:
            items.append(
                position[name]
                if known[name] == tensor_spec
                else [position[name], tensor_spec.write()[0]]
            )
    return items


def read_layout(items: object, known: Layout) -> Layout:
    if items is None:
        return known
    names, layout = list(known), {}
    for item in expect(items, list, "the layout"):
        if isinstance(item, list) and len(item) == 3:
            name, tensor_spec = expect(item[0], str, "a name"), read_tensor_spec(item[1], item[2])
        else:
            position, dtype = (
                expect_list(item, 2, "an item") if isinstance(item, list) else (item, None)
            )
            name = names[expect_int(position, 0, len(names) - 1, "a known tensor")]
            tensor_spec = (
                known[name] if dtype is None else TensorSpec(read_dtype(dtype), known[name].shape)
            )
        if name in layout:
            raise PayloadError(f"the name {name!r} appears twice")
        check_label(name, tensor_spec)
        layout[name] = tensor_spec
    return layout
