"""A Grid whose nodes run in this process."""

import itertools
import threading
import traceback
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedcomp._flower import records
from fedcomp_client import mod, spill
from fedcomp_client.storage import files_of

from ._flower_internals import begin_run, copy_context, node_is_offline, transmit

_FIRST_NODE_ID = 101  # Flower gives low ids a meaning of their own.


class Federation(Grid):
    """A Grid to pass to ``strategy.start`` or to a ServerApp's main function.

    A node handles a message as soon as it is pushed. Every message, reply and context goes
    through Flower's serialisation, so nodes share nothing with the server or with each other.
    The files in which nodes keep a large state are removed with the federation.

    Parameters
    ----------
    client_app
        The app that every node runs.
    num_nodes
        Each node's config has its ``partition-id`` and ``num-partitions``, as in a simulation.
    run_config
        The run config that nodes see.
    raise_errors
        Whether an exception in the app is raised, or, as in Flower, becomes an error reply.

    Attributes
    ----------
    contexts
        Each node's Context, by node id. Change it to imitate a fault; delete it to lose the node.
    bytes_up, bytes_down
        The serialised size of all replies and of all messages, Flower's framing included.
    """

    def __init__(
        self,
        client_app: ClientApp,
        num_nodes: int,
        *,
        run_config: Mapping[str, bool | float | int | str] | None = None,
        raise_errors: bool = True,
    ) -> None:
        if num_nodes < 1:
            raise ValueError(f"a federation needs at least one node, not {num_nodes}")
        self._app, self._raise_errors = client_app, raise_errors
        self._run = begin_run(run_id=1)
        self._replies: dict[str, Message] = {}
        self._ids = map(str, itertools.count(1))
        self._lock = threading.RLock()  # The legacy server sends from a thread for each client.
        self.bytes_up = self.bytes_down = 0
        self._files: set[spill.Token] = set()
        weakref.finalize(self, _remove_files, self._files)
        self.contexts = {
            _FIRST_NODE_ID + i: Context(
                run_id=self._run.run_id,
                node_id=_FIRST_NODE_ID + i,
                node_config={"partition-id": i, "num-partitions": num_nodes},
                state=RecordDict(),
                run_config=dict(run_config or {}),
            )
            for i in range(num_nodes)
        }

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            with self._lock:
                ids.append(next(self._ids))
                received, size = transmit(message, ids[-1])
                self.bytes_down += size
                self._replies[ids[-1]], size = transmit(self._handle(received), next(self._ids))
                self.bytes_up += size
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._replies.pop(id_) for id_ in message_ids if id_ in self._replies]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _handle(self, message: Message) -> Message:
        node = message.metadata.dst_node_id
        if node not in self.contexts:
            return node_is_offline(message)
        context = copy_context(self.contexts[node])
        before = files_of(context)
        try:
            reply = self._app(message, context)
        except Exception as error:
            if self._raise_errors and _bypassed_the_mod(message, error):
                raise TypeError(
                    f"node {node} failed on a compressed {message.metadata.message_type!r} message "
                    "that no mod had unpacked. List fedcomp's first, for the whole app: "
                    "ClientApp(mods=[fedcomp.compression_mod, ...]). In a real run, the server "
                    "would warn, and serve this node uncompressed"
                ) from error
            if self._raise_errors:
                raise
            reason = "".join(traceback.format_exception_only(error)).strip()
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
        finally:
            self._files -= before
            self._files |= files_of(context)
        self.contexts[node] = copy_context(context)
        return reply

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)


def _bypassed_the_mod(message: Message, error: Exception) -> bool:
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    is_still_packed = bool(records.payloads(message.content)) and mod.__name__ not in modules
    return is_still_packed or (isinstance(error, TypeError) and records.STYPE in str(error))


def _remove_files(tokens: set[spill.Token]) -> None:
    for token in tokens:
        spill.remove(token)
