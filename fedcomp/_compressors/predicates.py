"""Conditions on a tensor's name and shape, for per-tensor rules."""

import fnmatch
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from fedcomp._arrays.tensors import Shape
from fedcomp._spec import arguments
from fedcomp._spec.registry import Described, build, register


class Predicate(Described, ABC):
    @abstractmethod
    def holds(self, name: str, shape: Shape) -> bool: ...


def predicate(spec: object) -> Predicate:
    condition = build(spec) if isinstance(spec, str) else spec
    if not isinstance(condition, Predicate):
        raise ValueError(f"expected a condition such as size(4096) or glob('*.bias'), not {spec}")
    return condition


@register("always")
class Always(Predicate):
    def holds(self, name: str, shape: Shape) -> bool:
        return True


@register("never")
class Never(Predicate):
    def holds(self, name: str, shape: Shape) -> bool:
        return False


@register("size")
@dataclass(frozen=True, eq=False, repr=False)
class Size(Predicate):
    """More than this many values. None always holds."""

    above: int | None = 4096

    def __post_init__(self) -> None:
        if self.above is not None:
            self._settle(above=arguments.integer("above", self.above, 0, 2**53 - 1))

    def holds(self, name: str, shape: Shape) -> bool:
        return self.above is None or math.prod(shape) > self.above


@register("rank")
@dataclass(frozen=True, eq=False, repr=False)
class Rank(Predicate):
    at_least: int = 2

    def __post_init__(self) -> None:
        self._settle(at_least=arguments.integer("at_least", self.at_least, 0, 64))

    def holds(self, name: str, shape: Shape) -> bool:
        return len(shape) >= self.at_least


@dataclass(frozen=True, eq=False, repr=False, init=False)
class _OnNames(Predicate):
    """Takes any number of strings. Empty ones are ignored: an empty suffix would match all."""

    texts: tuple[str, ...]

    def __init__(self, *texts: str) -> None:
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{self._spec_name} takes quoted strings, not {texts}")
        self._settle(texts=tuple(filter(None, texts)))


@register("suffix")
class Suffix(_OnNames):
    def holds(self, name: str, shape: Shape) -> bool:
        return name.endswith(self.texts)


@register("no_suffix")
class NoSuffix(_OnNames):
    def holds(self, name: str, shape: Shape) -> bool:
        return not name.endswith(self.texts)


@register("glob")
class Glob(_OnNames):
    def holds(self, name: str, shape: Shape) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.texts)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class _Combination(Predicate):
    conditions: tuple[Predicate, ...]

    def __init__(self, *conditions: Any) -> None:
        self._settle(conditions=tuple(map(predicate, conditions)))


@register("all_of")
class AllOf(_Combination):
    def holds(self, name: str, shape: Shape) -> bool:
        return all(condition.holds(name, shape) for condition in self.conditions)


@register("any_of")
class AnyOf(_Combination):
    def holds(self, name: str, shape: Shape) -> bool:
        return any(condition.holds(name, shape) for condition in self.conditions)
