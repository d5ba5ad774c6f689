"""How ``fedcomp try`` takes charge of the wrappers and mods that an app makes for itself."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Supervisor:
    """This one leaves everything as the app has it."""

    def options(self, wrapper: str, **own: Any) -> dict[str, Any]:
        """Return the options for a wrapper of this class, which the app has given its ``own``."""
        return own

    def note_run(self, run: Any) -> None:
        """A wrapper has made the object in which it keeps its run."""

    def note_mod(self, mod: Any) -> None:
        """The app has made a mod with a checkpoint."""


_supervisors = [Supervisor()]


def supervisor() -> Supervisor:
    return _supervisors[-1]


@contextlib.contextmanager
def supervised_by(chosen: Supervisor) -> Iterator[None]:
    """It holds for every thread."""
    _supervisors.append(chosen)
    try:
        yield
    finally:
        _supervisors.pop()
