"""Reads a Flower app's folder, and imports its two components afresh for each run."""

import contextlib
import hashlib
import importlib
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedcomp._spec.registry import suggest

_USUAL_NODES = 10
_CONFIG = "tool.flwr.app.config."


class ProjectError(ValueError):
    """The app's ``pyproject.toml`` names something that is not there."""


@dataclass(frozen=True)
class App:
    """``components`` has the ServerApp's reference and the ClientApp's."""

    folder: Path
    name: str
    components: tuple[str, str]
    run_config: dict[str, Any]
    nodes: int

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any], nodes: int | None) -> "App":
        folder = folder.parent if folder.name == "pyproject.toml" else folder
        if not (path := folder / "pyproject.toml").is_file():
            raise ValueError(f"{folder} has no pyproject.toml, so it is not a Flower app's folder")
        try:
            settings = dict(_flat(tomllib.loads(path.read_text("utf-8-sig"))))
        except ValueError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from error

        def setting(
            key: str, fits: Callable[[Any], object], wanted: str, default: Any = None
        ) -> Any:
            if (value := settings.get(key, default)) is None or not fits(value):
                found = "is missing" if value is None else f"is {value!r}"
                raise ValueError(f"in {path}, {key} {found}, and must be {wanted}")
            return value

        server, client = (
            setting(f"tool.flwr.app.components.{kind}", _is_reference, '"module:attribute"')
            for kind in ("serverapp", "clientapp")
        )
        config = {
            key.removeprefix(_CONFIG): setting(key, _is_scalar, "a number, text, true or false")
            for key in settings
            if key.startswith(_CONFIG)
        }
        for key, value in _flat(overrides):
            if key not in config:
                raise ValueError(f"the app's run config has no {key!r}: {suggest(key, config)}")
            config[key] = value
        default = settings.get("tool.flwr.federations.default")
        key = f"tool.flwr.federations.{default}.options.num-supernodes"
        nodes = nodes or setting(key, _is_count, "a whole number from 1 up", _USUAL_NODES)
        name = str(settings.get("project.name", folder.resolve().name))
        return cls(folder.resolve(), name, (server, client), config, nodes)

    def digest(self) -> str:
        """Hash its source, so that a result is kept only while that is unchanged."""
        found = hashlib.sha256()
        for root, folders, names in os.walk(self.folder):
            folders[:] = sorted(x for x in folders if not _is_foreign(Path(root, x)))
            for name in sorted(x for x in names if x.endswith((".py", ".toml", ".yaml", ".yml"))):
                found.update(name.encode() + Path(root, name).read_bytes())
        return found.hexdigest()

    @contextlib.contextmanager
    def imported(self) -> Iterator[tuple[Any, Any]]:
        """Yield the ServerApp and the ClientApp. Nothing in their modules outlives the block."""
        packages = {reference.partition(":")[0].partition(".")[0] for reference in self.components}

        def own_modules() -> list[str]:
            files = {n: vars(m).get("__file__") for n, m in list(sys.modules.items()) if m}
            return [
                name
                for name, file in files.items()
                if name.partition(".")[0] in packages
                or (file and name != "__main__" and self._is_source(Path(file)))
            ]

        hidden = {name: sys.modules.pop(name) for name in own_modules()}
        sys.path.insert(0, str(self.folder))
        importlib.invalidate_caches()
        try:
            yield _load(self.components[0], ServerApp), _load(self.components[1], ClientApp)
        finally:
            sys.path.remove(str(self.folder))
            for name in own_modules():
                del sys.modules[name]
            sys.modules.update(hidden)

    def _is_source(self, file: Path) -> bool:
        if not file.is_absolute() or not file.is_relative_to(self.folder):
            return False
        return not any(map(_is_foreign, file.parents[: -len(self.folder.parts)]))


def _is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[^\s:]+:[^\s:]+", value))


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | str)


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0


def _load(reference: str, kind: type) -> Any:
    module, _, attribute = reference.partition(":")
    problem = f"pyproject.toml names {reference!r} as its {kind.__name__.lower()}"
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # It is the app's own import that fails.
            raise
        raise ProjectError(f"{problem}, but there is no such module") from error
    for name in attribute.split("."):
        found = getattr(found, name, None)
    if not isinstance(found, kind):
        raise ProjectError(f"{problem}, but that module has no {kind.__name__} of that name")
    return found


def _is_foreign(folder: Path) -> bool:
    """Whether it is hidden, an environment or a clone of another project, and so not the app's."""
    marks = "pyvenv.cfg", "conda-meta", "pyproject.toml"
    return folder.name.startswith(".") or any((folder / mark).exists() for mark in marks)


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
