"""Shortens the list of tensors in a federation message, whose headers mostly repeat.

A field is a list, or a tie, which is a position. A negative number stands for that many blank
fields. Bare bytes repeat the last list, with those bytes as its last item.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from .envelope import packed_length
from .fields import PayloadError, expect


def shorten(fields: Iterable[Any], blank: list[int]) -> list[Any]:
    items: list[Any] = []
    last: list[Any] | None = None
    for field in fields:
        if not isinstance(field, list):
            items.append(field)
        elif _is_simple(field) and field == blank:
            in_a_run = items and isinstance(items[-1], int) and items[-1] < 0
            items.append(items.pop() - 1 if in_a_run else -1)
        else:
            head = field[:-1] if _is_simple(field[:-1]) else None
            repeats = head is not None and head == last and type(field[-1]) is bytes
            items.append(field[-1] if repeats else field)
            last = head
    return items


def lengthen(items: object, count: int, blank: list[int]) -> list[Any]:
    """Undo :func:`shorten` for a layout of ``count`` tensors."""
    fields: list[Any] = []
    last: list[Any] = []
    for item in expect(items, list, "the tensors"):
        if type(item) is int and item < 0:
            fields += [blank] * min(-item, count + 1)
        else:
            last = item[:-1] if isinstance(item, list) else last
            fields.append([*last, item] if isinstance(item, bytes) else item)
        if len(fields) > count:
            break
    if len(fields) != count:
        raise PayloadError(f"the list of tensors does not have the layout's {count} items")
    return fields


def costs(items: list[Any], names: Iterable[str]) -> dict[str, int]:
    """Return the bytes that each tensor takes among shortened items. Blank ones are left out."""
    found, remaining = {}, iter(names)
    for item in items:
        if type(item) is int and item < 0:
            next(itertools.islice(remaining, -item - 1, None))
        else:
            found[next(remaining)] = packed_length(item)
    return found


def _is_simple(items: list[Any]) -> bool:
    return all(item is None or type(item) is int for item in items)
