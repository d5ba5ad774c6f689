"""Reads a Flower app's folder, and imports its two components afresh for each run."""

import contextlib
import hashlib
import importlib
import operator
import os
import sys
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcomp._spec.registry import suggest

_USUAL_NODES = 10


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
            project = tomllib.loads(path.read_text("utf-8-sig"))
            flower = project["tool"]["flwr"]
            components = operator.itemgetter("serverapp", "clientapp")(flower["app"]["components"])
        except KeyError as error:
            raise ValueError(f"{path} lacks [tool.flwr.app.components], or its {error}") from error
        except ValueError as error:
            raise ValueError(f"{path} is not valid TOML: {error}") from error
        config = dict(_flat(flower["app"].get("config", {})))
        for key, value in _flat(overrides):
            if key not in config:
                raise ValueError(f"the app's run config has no {key!r}: {suggest(key, config)}")
            config[key] = value
        federations = dict(_flat(flower.get("federations", {})))
        own = federations.get(f"{federations.get('default')}.options.num-supernodes")
        name = project.get("project", {}).get("name", folder.resolve().name)
        return cls(folder.resolve(), name, components, config, nodes or own or _USUAL_NODES)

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
            server, client = (reference.partition(":") for reference in self.components)
            yield tuple(
                operator.attrgetter(attribute)(importlib.import_module(module))
                for module, _, attribute in (server, client)
            )
        finally:
            sys.path.remove(str(self.folder))
            for name in own_modules():
                del sys.modules[name]
            sys.modules.update(hidden)

    def _is_source(self, file: Path) -> bool:
        if not file.is_absolute() or not file.is_relative_to(self.folder):
            return False
        return not any(map(_is_foreign, file.parents[: -len(self.folder.parts)]))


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
