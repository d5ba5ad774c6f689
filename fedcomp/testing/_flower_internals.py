"""Everything that the test federation needs from Flower's private modules."""

from typing import Any, TypeAlias, cast

from flwr.app import Context, Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.common.serde import context_from_proto, context_to_proto
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

# The serialised parts of a message, by their hashes.
Objects: TypeAlias = dict[str, bytes]


def begin_run(run_id: int) -> Any:
    """Let this process build messages, as a ServerApp's can."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run_id, SUPERLINK_NODE_ID
    return Run.create_empty(run_id)


def transmit(message: Message, message_id: str) -> tuple[Message, int]:
    """Serialise a message as a deployment does. Returns the copy received and the bytes it took."""
    root, objects = deflate(message, message_id, {})
    return inflate(root, objects, message_id), sum(map(len, objects.values()))


def deflate(message: Message, message_id: str, known: Objects) -> tuple[str, Objects]:
    """Return a message's hash and its parts. Those that are ``known`` are not written again."""
    message.metadata.__dict__["_message_id"] = message_id
    with no_object_id_recompute():
        parts = get_all_nested_objects(message).items()
        return message.object_id, {key: known.get(key) or part.deflate() for key, part in parts}


def inflate(root: str, objects: Objects, message_id: str) -> Message:
    received = cast(Message, inflate_object_from_contents(root, dict(objects)))
    received.metadata.__dict__["_message_id"] = message_id
    return received


def copy_context(context: Context) -> Context:
    """Serialise a context as a SuperNode does between messages."""
    return context_from_proto(context_to_proto(context))
