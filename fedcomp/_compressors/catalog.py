"""What there is to say about each built-in method."""

import contextlib
import inspect
import re
from typing import NamedTuple

from fedcomp._spec.registry import REGISTRY, load_entry_points, signature

from .base import Compressor, from_spec
from .predicates import Predicate
from .rules import When


class Method(NamedTuple):
    name: str
    compressor: Compressor  # With its default arguments.
    signature: str
    description: str

    @property
    def summary(self) -> str:
        return self.description.partition("\n")[0]

    @property
    def source(self) -> str:
        found = re.search(r"^Source: (.+)", self.description, re.MULTILINE)
        return found[1] if found else ""


def built_in() -> list[Method]:
    """Return a method for each name that fedcomp itself gives a compressor, in order of name."""
    return _described(built_in=True)


def users_own() -> list[Method]:
    """Return the imported and installed compressors that work with their default arguments."""
    load_entry_points()
    return _described(built_in=False)


def _described(*, built_in: bool) -> list[Method]:
    methods = []
    for name, factory in sorted(REGISTRY.values(), key=lambda entry: entry[0]):
        is_condition = isinstance(factory, type) and issubclass(factory, Predicate | When)
        if factory.__module__.startswith("fedcomp.") == built_in and not is_condition:
            text = (inspect.getdoc(factory) or "").replace("``", "")
            with contextlib.suppress(ValueError):
                methods.append(Method(name, from_spec(name), signature(name), text))
    return methods
