"""The client's side of compressed SecAgg+: one step before Flower's mod masks, and one after."""

from collections.abc import Callable

from flwr.app import Context, Message, MessageType, MetricRecord
from flwr.client.mod import secaggplus_mod
from flwr.common import bytes_to_ndarray
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key

from fedcomp._flower import records
from fedcomp._flower.secagg import (
    BOTH_MODS,
    KEYS_KEY,
    PLAN_KEY,
    PROTOCOL_KEY,
    WEIGHT_KEY,
    deflated,
    inflated,
    weight_in,
)
from fedcomp._secagg.plan import read_plan, write_masked
from fedcomp._secagg.vectors import contribute
from fedcomp._session.client_state import Section
from fedcomp._session.seeds import rounding_seed
from fedcomp._wire.envelope import PROTOCOL_VERSION

from .storage import state_of

_REPLY_KEY, _CHANNEL = "fitres.parameters", "parameters"


class _Unfit(Exception):
    """The app's reply cannot join the sum."""


def secure_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """Run Flower's ``secaggplus_mod`` on a compressed update, for :class:`CompressedSecAgg`.

    It takes that mod's place: ``ClientApp(client_fn, mods=[compression_mod, secure_mod])``. For a
    server that does not compress, it is that mod and nothing more.
    """
    configs = message.content.config_records
    if (config := configs.get(RECORD_KEY_CONFIGS)) is None:
        return secaggplus_mod(message, context, call_next)
    # Flower's mod has taken the stage out if it comes first.
    if Key.STAGE not in config or _leads_to_flowers_mod(call_next):
        return records.refusal(message, BOTH_MODS)
    is_asked, is_deflated = config.pop(PROTOCOL_KEY, None), KEYS_KEY in config
    if is_asked not in (None, PROTOCOL_VERSION):
        versions = f"version {is_asked!r:.20}, and this client has version {PROTOCOL_VERSION}"
        return records.refusal(message, f"the server has protocol {versions}")
    try:
        configs[RECORD_KEY_CONFIGS] = inflated(config)
    except ValueError as error:
        return records.refusal(message, f"this client cannot read the keys: {error}")
    if PLAN_KEY in configs:
        return _contribute(message, context, call_next)
    reply = secaggplus_mod(message, context, call_next)
    answer = reply.content.config_records[RECORD_KEY_CONFIGS] if is_asked or is_deflated else None
    if answer is not None and is_asked:
        answer[PROTOCOL_KEY] = PROTOCOL_VERSION
    elif answer is not None:
        reply.content[RECORD_KEY_CONFIGS] = deflated(answer)
    return reply


def _leads_to_flowers_mod(call: object, depth: int = 100) -> bool:
    """Flower chains mods as closures, each of which holds one mod and the rest of the chain."""
    held = [cell.cell_contents for cell in getattr(call, "__closure__", None) or ()]
    is_link = getattr(call, "__module__", "").startswith("flwr.") and depth > 0
    return call is secaggplus_mod or (
        is_link and any(_leads_to_flowers_mod(x, depth - 1) for x in held)
    )


def _contribute(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    data = message.content.config_records.pop(PLAN_KEY).get(PLAN_KEY)
    if records.payloads(message.content):
        raise TypeError("secure_mod got a packed model: list compression_mod before it")
    sent = records.to_arrays(message.content.array_records[records.LEGACY_KEYS[MessageType.TRAIN]])
    try:
        plan, received = read_plan(data, {name: x.shape for name, x in (sent or {}).items()})
    except ValueError as error:
        return records.refusal(message, f"this client cannot use its settings: {error}")
    state = state_of(context)
    memory = state.load(Section.SECAGG, _CHANNEL).branch(received, plan.round)
    client = message.metadata.dst_node_id, context.node_config.get(records.PARTITION_KEY)
    weights: list[MetricRecord] = []

    def train(message: Message, context: Context) -> Message:
        reply = call_next(message, context)
        if reply.has_error():
            raise _Unfit(reply.error.reason)
        content = reply.content
        weights.append(content.metric_records[WEIGHT_KEY])
        trained = records.to_arrays(content.array_records[_REPLY_KEY]) or {}
        seed = rounding_seed(plan.seed, plan.round, _CHANNEL, *client, trained)
        try:
            weight = weight_in(weights[0])
            vectors = contribute(
                plan, trained, sent or {}, weight, seed, memory.residuals[plan.round]
            )
        except ValueError as error:
            raise _Unfit(error) from error
        # The server has set Flower's step and largest weight to 1, so these pass it unchanged.
        content[_REPLY_KEY] = records.to_record({str(i): x * 1.0 for i, x in enumerate(vectors)})
        content[WEIGHT_KEY] = MetricRecord({"num_examples": 1})
        return reply

    try:
        reply = secaggplus_mod(message, context, train)
    except _Unfit as error:
        return records.refusal(message, f"this client left the sum: {error}")
    config = reply.content.config_records[RECORD_KEY_CONFIGS]
    masked = config[Key.MASKED_PARAMETERS]
    assert isinstance(masked, list)
    vectors = [bytes_to_ndarray(item) for item in masked if isinstance(item, bytes)]
    config[Key.MASKED_PARAMETERS] = write_masked(vectors, plan)
    reply.content[WEIGHT_KEY] = weights[0]
    state.save(Section.SECAGG, _CHANNEL, memory)
    return reply
