"""Flower federations in one process: real apps, mods and serialisation, and no Ray."""

from ._federation import Federation
from ._runs import AppError, Trial
from ._trials import try_app

__all__ = ["AppError", "Federation", "Trial", "try_app"]
