"""Finds the strategy that is using a wrapper, since Flower tells neither a Grid nor a strategy."""

import inspect
from collections.abc import Iterator

from flwr.server import LegacyContext
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as flower


def calling_strategies() -> Iterator[object]:
    """Yield the strategies on whose behalf this thread is running, from the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in ("start", "configure_fit"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, flower.Strategy | legacy.Strategy):
                yield caller
        elif frame.f_code.co_name == "__call__":  # A legacy workflow.
            context = frame.f_locals.get("context")
            if isinstance(context, LegacyContext):
                yield context.strategy
