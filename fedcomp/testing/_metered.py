"""A federation that adds the mod to an app, and keeps each round's bytes, time and failures."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcomp._flower import records
from fedcomp._session.messages import Task

from ._apps import App
from ._federation import Federation
from ._seeding import seeded


@dataclass
class NodeRound:
    """One node's part in a round. ``seconds`` has the app's time and the ``mod_seconds``."""

    bytes_up: int = 0
    bytes_down: int = 0
    seconds: float = 0
    mod_seconds: float = 0


@dataclass
class Round:
    """``calls`` and ``errors`` are by type of message. ``metrics`` has weights and values."""

    started: float = field(default_factory=time.perf_counter)
    nodes: dict[int, NodeRound] = field(default_factory=lambda: defaultdict(NodeRound))
    calls: Counter[str] = field(default_factory=Counter)
    errors: dict[str, list[Exception]] = field(default_factory=lambda: defaultdict(list))
    metrics: dict[tuple[Task, str], list[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )


class MeteredFederation(Federation):
    """Each call of the app has its own seed, so neither threads nor resends change a run.

    ``failure`` is the first error of a round in which every client failed at its work.
    """

    def __init__(
        self, app: App, client_app: ClientApp, mod: Any, seed: int, on_round: Callable[[], object]
    ) -> None:
        super().__init__(
            cast(ClientApp, self._with_mod),
            app.nodes,
            run_config=app.run_config,
            raise_errors=False,
        )
        self._client_app, self._seed, self._on_round = client_app, seed, on_round
        self._mod = mod
        self._calls: Counter[tuple[int, str]] = Counter()
        self.rounds = [Round()]
        self.failure: Exception | None = None
        self._label: object = None  # What the latest message said that its round was.
        self._has_worked = self._has_trained = False

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids, messages = [], list(messages)
        with self._lock:
            if messages and self._starts_a_round(messages[0]):
                self.end_round()
                self.rounds.append(Round())
            if self.failure:
                raise self.failure
            for message in messages:
                node = self.rounds[-1].nodes[message.metadata.dst_node_id]
                before = self.bytes_up, self.bytes_down, time.perf_counter()
                ids += super().push_messages([message])
                node.bytes_up += self.bytes_up - before[0]
                node.bytes_down += self.bytes_down - before[1]
                node.seconds += time.perf_counter() - before[2]
        return ids

    def end_round(self) -> None:
        last = self.rounds[-1]
        for kind, errors in last.errors.items():
            if len(errors) == last.calls[kind] and not kind.startswith("evaluate"):
                self.failure = self.failure or errors[0]
        self._has_worked = False
        self._on_round()

    def _starts_a_round(self, message: Message) -> bool:
        """Flower's strategies number their messages. In other loops, each batch of work counts."""
        configs, task = message.content.config_records.values(), records.task_of(message)
        if task is not Task.TRAIN and (task is not Task.QUERY or self._has_trained):
            return False
        numbers = (config["server-round"] for config in configs if "server-round" in config)
        label = message.metadata.group_id or next(numbers, None)
        is_new = label != self._label if label is not None else self._label is None
        self._label = self._label if label is None else label
        return is_new and self._has_worked

    def _with_mod(self, message: Message, context: Context) -> Message:
        """Without compression the mod does nothing, and an app's own copy finds nothing to do."""
        started = time.perf_counter()
        try:
            return cast(Message, self._mod(message, context, self._call))
        finally:
            self.rounds[-1].nodes[context.node_id].mod_seconds += time.perf_counter() - started

    def _call(self, message: Message, context: Context) -> Message:
        now, kind, task = self.rounds[-1], message.metadata.message_type, records.task_of(message)
        now.calls[kind] += 1
        self._calls[key := (context.node_id, kind)] += 1
        self._has_trained |= task is Task.TRAIN
        self._has_worked |= task in (Task.TRAIN, Task.QUERY)
        started = time.perf_counter()
        try:
            with seeded(self._seed, *key, self._calls[key]):
                reply: Message = self._client_app(message, context)
        except Exception as error:
            now.errors[kind].append(error)
            raise
        finally:
            now.nodes[context.node_id].mod_seconds -= time.perf_counter() - started
        if reply.has_error():
            now.errors[kind].append(RuntimeError(reply.error.reason))
        else:
            _note_metrics(now, task, reply)
        return reply


def _note_metrics(now: Round, task: Task, reply: Message) -> None:
    found: dict[str, Any] = {
        name: value
        for record in reply.content.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }
    weight = found.pop("num-examples", None) or found.pop("num_examples", None) or 1
    for name, value in found.items():
        now.metrics[task, name].append((weight, value))
