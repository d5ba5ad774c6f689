"""Finds the strategy that is using a wrapper, since Flower tells neither a Grid nor a strategy."""

import sys
from collections.abc import Iterator
from types import FrameType

from flwr.server import LegacyContext, Server
from flwr.serverapp.strategy import Result

from .traits import STRATEGIES

# The methods through which Flower runs a strategy, and the function that starts a legacy server.
_RUNNERS = "start", "configure_fit", "fit", "__call__", "start_grid"


def calling_strategies() -> list[object]:
    """Return the strategies on whose behalf this thread is running, from the inside out."""
    return list(_strategies(sys._getframe()))  # noqa: SLF001


def strategy_using(grid: object) -> object | None:
    """Return the outermost strategy that sends through a Grid.

    The legacy server sends from worker threads, so if this one shows none, look at the others.
    """
    if found := calling_strategies():
        return found[-1]
    for top in sys._current_frames().values():  # noqa: SLF001
        uses_grid = any(frame.f_locals.get("grid") is grid for frame in _runners(top))
        if uses_grid and (found := list(_strategies(top))):
            return found[-1]
    return None


def result_so_far() -> Result | None:
    """Return the Result in which the strategy that this thread is running collects its metrics."""
    frames = _runners(sys._getframe())  # noqa: SLF001
    found = (x for frame in frames for x in frame.f_locals.values() if isinstance(x, Result))
    return next(found, None)


def _runners(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if frame.f_code.co_name in _RUNNERS:
            yield frame
        frame = frame.f_back


def _strategies(top: FrameType) -> Iterator[object]:
    for frame in _runners(top):
        owner, context = frame.f_locals.get("self"), frame.f_locals.get("context")
        if isinstance(owner, STRATEGIES):
            yield owner
        elif isinstance(owner, Server):
            yield owner.strategy
        elif isinstance(context, LegacyContext):  # A legacy workflow.
            yield context.strategy
