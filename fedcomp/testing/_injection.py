"""Puts compression into a ServerApp that was written without it, as the user would by hand.

An app builds its strategy out of our sight. So for the length of a run, the three methods through
which Flower runs a strategy wrap it first. Any other loop is given a CompressedGrid.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

from flwr.app import Message
from flwr.client import mod as flowers_mods
from flwr.server import Server
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedcomp._flower.supervision import Supervisor, supervised_by
from fedcomp._session.server import ServerSession
from fedcomp_client import mod as mods
from fedcomp_client.secure import secure_mod
from fedcomp_server.grid import CompressedGrid
from fedcomp_server.metrics import ON_SERVER, Metrics
from fedcomp_server.run import Run
from fedcomp_server.secagg.workflow import CompressedSecAgg
from fedcomp_server.strategy import CompressedStrategy
from fedcomp_server.traits import ORIGINAL, held_strategies

from ._federation import Federation

# An app that uses fedcomp knows what it needs of these.
_KEPT_OPTIONS = "exact", "compress_queries", "aggregation", "on_round"
_LEAST_NODES = "available_nodes", "train_nodes", "available_clients", "fit_clients"


class TooFewNodesError(ValueError):
    """Flower would wait for more of them for ever."""


class Injection(Supervisor):
    """``options`` are None for a plain run, in which any wrapper of the app's own is switched off.

    Attributes
    ----------
    wrapper
        The name of the class that did the compressing.
    mod
        The app's own, if it has made one with a checkpoint.
    """

    def __init__(self, options: Mapping[str, Any] | None) -> None:
        self._options = options
        self.metrics, self.sessions = Metrics(), list[ServerSession]()
        self.wrapper, self.mod = CompressedGrid.__name__, mods.compression_mod
        self._wrappers: dict[int, CompressedStrategy] = {}  # By the id of the strategy.
        self.was_compressed = self._is_wrapped = self._is_ours = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Import the app within this, since it may build its wrappers and mods as it loads."""
        hooks = [
            (Strategy, "start", self._start),
            (Server, "fit", self._fit),
            (DefaultWorkflow, "__call__", self._workflow),
        ]
        with contextlib.ExitStack() as stack, supervised_by(self):

            def patch(owner: object, name: str, value: object) -> None:
                stack.enter_context(mock.patch.object(owner, name, value))

            def watch(kind: Any, /, **_: object) -> None:
                if "start" in vars(kind) and not issubclass(kind, CompressedStrategy):
                    patch(kind, "start", _around(kind.start, self._own_start))

            for owner, name, hook in hooks:
                patch(owner, name, _around(getattr(owner, name), hook))
            for kind in _subclasses(Strategy):
                watch(kind)
            patch(Strategy, "__init_subclass__", classmethod(watch))
            patch(flowers_mods, "secaggplus_mod", secure_mod)
            yield

    def grid(self, federation: Federation) -> Grid:
        """Return the Grid for the app."""
        self._federation = federation
        return _Switch(federation, self)

    @functools.cached_property
    def _own_grid(self) -> Grid:
        return self._wrapped(CompressedGrid, self._federation)  # type: ignore[no-any-return]

    def target(self) -> Grid:
        is_bare = self._is_wrapped or self._options is None
        return self._federation if is_bare else self._own_grid

    def _wrapped(self, kind: type, inner: object) -> Any:
        self._is_ours, self.wrapper = True, kind.__name__
        try:
            return kind(inner)
        finally:
            self._is_ours = False

    @contextlib.contextmanager
    def _running(self, strategy: object, *, may_wrap: bool = True) -> Iterator[bool]:
        """Yield whether this is the place to wrap."""
        needs = (
            getattr(x, f"min_{name}", 0) for x in held_strategies(strategy) for name in _LEAST_NODES
        )
        if (least := max(needs, default=0)) > (count := len(self._federation.contexts)):
            raise TooFewNodesError(f"its strategy waits for {least} nodes, and there are {count}")
        before = self._is_wrapped
        wraps = may_wrap and not before and self._options is not None
        self._is_wrapped = before or wraps
        try:
            yield wraps
        finally:
            self._is_wrapped = before or self.was_compressed

    def _start(self, start: Any, strategy: Strategy, *args: Any, **kwargs: Any) -> Any:
        is_inherited = type(strategy).start is Strategy.start
        with self._running(strategy, may_wrap=is_inherited) as wraps:
            if wraps:
                if id(strategy) not in self._wrappers:
                    self._wrappers[id(strategy)] = self._wrapped(CompressedStrategy, strategy)
                return self._wrappers[id(strategy)].start(*args, **kwargs)
            return self._own_start(start, strategy, *args, **kwargs)

    def _own_start(self, start: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a ``start`` as it is, and take the metrics that it evaluates or returns."""
        call = inspect.signature(start).bind(*args, **kwargs)
        if callable(evaluate := call.arguments.get("evaluate_fn")):

            def noting(*given: Any, **named: Any) -> Any:
                found = evaluate(*given, **named)
                if isinstance(number := given[0] if given else named.get("server_round"), int):
                    self.metrics.note(ON_SERVER, number, found)
                return found

            call.arguments["evaluate_fn"] = noting
        self.metrics.go_on()
        self.metrics.note_result(result := start(*call.args, **call.kwargs))
        return result

    def _fit(self, fit: Any, server: Server, *args: Any, **kwargs: Any) -> Any:
        with self._running(bare := server.strategy) as wraps:
            server.strategy = self._wrapped(CompressedStrategy, bare) if wraps else bare
            history, seconds = fit(server, *args, **kwargs)
        self.metrics.note_history(history)
        return history, seconds

    def _workflow(self, call: Any, workflow: DefaultWorkflow, grid: Grid, context: Any) -> None:
        with self._running(context.strategy) as wraps:
            if wraps and isinstance(workflow.fit_workflow, SecAggPlusWorkflow):
                self._wrapped(CompressedSecAgg, workflow)(grid, context)
                return
            if wraps:
                context.strategy = self._wrapped(CompressedStrategy, context.strategy)
            call(workflow, grid, context)
        self.metrics.note_history(context.history)

    def options(self, wrapper: str, **own: Any) -> dict[str, Any]:
        """Every wrapper gets the run's options in place of its own, and so no ``state_dir``."""
        if not self._is_ours:
            self.was_compressed, self._is_wrapped, self.wrapper = True, True, wrapper
        kept = {name: own[name] for name in _KEPT_OPTIONS if name in own}
        return {**kept, **(self._options or {"preset": "off"})}

    def note_mod(self, mod: Any) -> None:
        self.mod = mod

    def note_run(self, run: Run) -> None:
        self.sessions.append(run.session)


def _subclasses(kind: Any) -> set[type]:
    return {found for each in kind.__subclasses__() for found in (each, *_subclasses(each))}


def _around(function: Any, hook: Any) -> Any:
    @functools.wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(function, *args, **kwargs)

    vars(hooked)[ORIGINAL] = function
    return hooked


class _Switch(Grid):
    """Compresses by itself, unless a wrapper above it does."""

    def __init__(self, federation: Federation, injection: Injection) -> None:
        self._federation, self._injection = federation, injection

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self._injection.target().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self._injection.target().pull_messages(message_ids)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self._injection.target().send_and_receive(messages, timeout=timeout)

    def get_node_ids(self) -> Iterable[int]:
        return self._federation.get_node_ids()

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._federation.create_message(*args, **kwargs)

    def set_run(self, run: Any) -> None:
        self._federation.set_run(run)

    @property
    def run(self) -> Any:
        return self._federation.run
