"""Spec strings: the registry of names, and objects that print as the spec that rebuilds them."""

import difflib
import functools
import inspect
import logging
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from .parser import WORD, Call, literal, parse

_Factory = TypeVar("_Factory", bound=Callable[..., Any])

REGISTRY: dict[str, tuple[str, Callable[..., Any]]] = {}
_ENTRY_POINTS = "fedcomp.compressors"
# Names that people type for a method. Any that a user registers comes first.
_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "raw",
    "float32": "raw",
}
_ALIASES |= {f"int{bits}": f"quantize(bits={bits})" for bits in (2, 4, 8)}


def fold(name: str) -> str:
    """Names ignore case, underscores and hyphens."""
    return name.lower().replace("_", "").replace("-", "")


def register(name: str) -> Callable[[_Factory], _Factory]:
    """Give a Compressor subclass, or a function that returns a compressor, a name in specs.

    Use it as a decorator, in a module that both the server and the clients import. Each argument
    of a class must be kept in an attribute of the same name, as a dataclass does.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(f'register takes a name, as in @register("my_method"), not {name!r}')

    def decorate(factory: _Factory) -> _Factory:
        if isinstance(factory, type) and not issubclass(factory, Described):
            raise TypeError(f"{factory.__name__} must be a subclass of fedcomp.Compressor")
        # The same definition may run twice: in a notebook, or when Flower loads an app again.
        _, known = REGISTRY.get(fold(name), (name, factory))
        if (known.__module__, known.__qualname__) != (factory.__module__, factory.__qualname__):
            raise ValueError(f"the name {name!r} is taken by {known.__module__}.{known.__name__}")
        REGISTRY[fold(name)] = name, factory
        if isinstance(factory, type):
            factory._spec_name = name  # type: ignore[attr-defined]  # noqa: SLF001
        return factory

    return decorate


class Described:
    """An immutable description, which prints as its spec and is equal to any with that spec."""

    _spec_name: ClassVar[str]

    def __str__(self) -> str:
        arguments: list[str] = []
        factory: Callable[..., Any] = type(self)
        for key, parameter in _parameters(factory).items():
            value = getattr(self, key)
            if parameter.kind is parameter.VAR_POSITIONAL:
                arguments += map(_show, value)
            elif parameter.default is parameter.empty or _differs(value, parameter.default):
                arguments.append(f"{key}={_show(value)}")
        return f"{self._name()}({', '.join(arguments)})" if arguments else self._name()

    def _name(self) -> str:
        return str(vars(type(self)).get("_spec_name", type(self).__name__))

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Described):
            return self is other
        return self._name() == other._name() and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def _settle(self, **values: object) -> None:
        """Store checked arguments on a frozen dataclass."""
        for key, value in values.items():
            object.__setattr__(self, key, value)


def build(spec: str) -> Any:
    """Construct what a spec describes. Nothing but registered factories is ever called."""
    return _construct(parse(spec))


def load_entry_points(wanted: str | None = None) -> None:
    """Register the compressors of installed packages: the one ``wanted`` if it is named, or all.

    An entry point is a module that registers some, or a class or function to go by its name.
    """
    from importlib import metadata

    found = metadata.entry_points(group=_ENTRY_POINTS)
    named = [point for point in found if fold(point.name) == fold(wanted or "")]
    for point in named or found:
        try:
            if callable(loaded := point.load()) and fold(point.name) not in REGISTRY:
                register(point.name)(loaded)
        except Exception as error:
            problem = f"the entry point {point.name!r} ({point.value}) failed: {error!r}"
            if named:
                raise ValueError(problem) from error
            logging.getLogger("flwr").warning("fedcomp: %s", problem)


def signature(name: str) -> str:
    """Return a registered name with each argument and its default, as a spec would give them."""
    shown = [
        f"{key}..." if parameter.default is parameter.empty else f"{key}={_show(parameter.default)}"
        for key, parameter in _parameters(REGISTRY[fold(name)][1]).items()
    ]
    return f"{name}({', '.join(shown)})"


def suggest(word: str, options: Iterable[str]) -> str:
    """Name the closest options, or all of them if none is close."""
    names = {fold(option): option for option in options}
    if close := difflib.get_close_matches(fold(word), names):
        return f"did you mean {' or '.join(names[name] for name in close)}?"
    return f"the choices are {', '.join(names.values()) or 'none'}"


def _construct(node: object) -> Any:
    if isinstance(node, tuple):
        return tuple(map(_construct, node))
    if not isinstance(node, Call):
        return node
    if fold(node.name) not in REGISTRY:
        load_entry_points(node.name)
    if fold(node.name) not in REGISTRY:
        if (alias := _ALIASES.get(fold(node.name))) and not (node.positional or node.keywords):
            return build(alias)
        names = sorted(name for name, _ in REGISTRY.values())
        hint = f"did you mean {alias}?" if alias else suggest(node.name, names)
        raise ValueError(
            f"unknown compressor {node.name!r}: {hint} "
            "(one of your own needs fedcomp.register in this process, or an entry point)"
        )
    name, factory = REGISTRY[fold(node.name)]
    keys = {fold(key): key for key in _parameters(factory)}
    keywords = {}
    for key, value in node.keywords:
        if fold(key) not in keys:
            raise ValueError(f"{name} has no argument {key!r}: {suggest(key, keys.values())}")
        if keys[fold(key)] in keywords:
            raise ValueError(f"{name} was given {key!r} twice")
        keywords[keys[fold(key)]] = _construct(value)
    try:
        return factory(*map(_construct, node.positional), **keywords)
    except TypeError as error:
        raise ValueError(f"{name}: {error}") from error


@functools.cache
def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def _differs(value: object, default: object) -> bool:
    """A nested compressor's default may be given as its spec."""
    return value != default and not (isinstance(value, Described) and str(value) == default)


def _show(value: object) -> str:
    if isinstance(value, Described):
        # Bare, a nested name would read back as a string.
        return text if (text := str(value)).endswith(")") else f"{text}()"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str):
        if re.fullmatch(WORD, value) and literal(value) == value:
            return value
        for quote in "'\"":
            if quote not in value:
                return f"{quote}{value}{quote}"
    raise ValueError(f"{value!r} cannot be written in a spec string")
