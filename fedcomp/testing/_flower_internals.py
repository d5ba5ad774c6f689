"""Everything that the test federation needs from Flower's private modules."""

import contextlib
import importlib
from typing import Any, TypeAlias, cast

import flwr
from flwr.app import Context, Message

# The serialised parts of a message, by their hashes.
Objects: TypeAlias = dict[str, bytes]


def _find(name: str, *modules: str) -> Any:
    """Return a name from the first module that has it. Flower's releases move them about."""
    cause = None
    for module in modules:
        try:
            return getattr(importlib.import_module(f"flwr.{module}"), name)
        except (ImportError, AttributeError) as error:
            cause = cause or error
    raise ImportError(
        f"fedcomp.testing and `fedcomp try` need Flower's private {name}, which flwr "
        f"{flwr.__version__} has moved ({cause}). Upgrade fedcomp, or test with an earlier flwr. "
        "Compression itself does not need it"
    ) from cause


_OBJECTS = "supercore.inflatable.inflatable_object", "common.inflatable"
_UTILITIES = "supercore.inflatable.inflatable_utils", "common.inflatable_utils"
get_all_nested_objects = _find("get_all_nested_objects", *_OBJECTS)
no_object_id_recompute = _find("no_object_id_recompute", *_OBJECTS)
inflate_object_from_contents = _find("inflate_object_from_contents", *_UTILITIES)
context_from_proto = _find("context_from_proto", "common.serde")
context_to_proto = _find("context_to_proto", "common.serde")
Run = _find("Run", "supercore.run", "common.typing")
_SERVER_ID = _find("SUPERLINK_NODE_ID", "common.constant")


def begin_run(run_id: int) -> Any:
    """Let this process build messages, as a ServerApp's can."""
    with contextlib.suppress(ImportError):  # Earlier releases have no such thing, and need none.
        identity = _find("TaskIdentity", "supercore.task_identity")
        identity.task_id, identity.run_id, identity.node_id = 1, run_id, _SERVER_ID
    return Run.create_empty(run_id)


def node_is_offline(message: Message) -> Message:
    """Return the error with which the SuperLink itself answers for a node that is gone."""
    answer = _find(
        "create_message_error_unavailable_res_message", "server.superlink.linkstate.utils"
    )
    return cast(Message, answer(message.metadata, "node_unavail"))


def parse_run_config(lines: list[str]) -> dict[str, Any]:
    """Read ``--run-config`` as ``flwr run`` does."""
    return dict(_find("parse_config_args", "common.config")(lines))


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
    return cast(Context, context_from_proto(context_to_proto(context)))


def mods_of(client_app: Any) -> list[Any]:
    return list(client_app._mods)  # noqa: SLF001
