"""What there is to say about each built-in method."""

import inspect
import re
from typing import NamedTuple

from ._compressors.base import Compressor, from_spec
from ._compressors.predicates import Predicate
from ._compressors.rules import When
from ._spec import REGISTRY


class Method(NamedTuple):
    name: str
    compressor: Compressor  # With its default arguments.
    summary: str
    source: str

    @property
    def is_signed(self) -> bool:
        return self.compressor._unsigned_part() is None


def built_in() -> list[Method]:
    """Return a method for each name that fedcomp itself gives a compressor, in order of name."""
    methods = []
    for name, factory in sorted(REGISTRY.values(), key=lambda entry: entry[0]):
        is_condition = isinstance(factory, type) and issubclass(factory, Predicate | When)
        if factory.__module__.startswith("fedcomp.") and not is_condition:
            text = inspect.getdoc(factory) or ""
            source = re.search(r"^Source: (.+)", text, re.MULTILINE)
            summary = text.partition("\n")[0].replace("``", "")
            methods.append(Method(name, from_spec(name), summary, source[1] if source else ""))
    return methods
