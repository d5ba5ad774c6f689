"""Where a plan, a client's weight and deflated keys travel in SecAgg+'s messages."""

from flwr.app import ConfigRecord, MetricRecord

from fedcomp._secagg.keys import pack_keys, unpack_keys

PLAN_KEY = "fedcomp.plan"
WEIGHT_KEY = "fitres.num_examples"
# In Flower's own config: the sender's protocol version at setup, and later its lists of bytes.
PROTOCOL_KEY, KEYS_KEY = "fedcomp.protocol", "fedcomp.keys"
BOTH_MODS = (
    "secure_mod takes the place of secaggplus_mod, and calls it. Remove secaggplus_mod from the "
    "ClientApp's mods"
)


def deflated(config: ConfigRecord) -> ConfigRecord:
    rest, data = pack_keys(dict(config))
    return config if len(rest) == len(config) else ConfigRecord(rest | {KEYS_KEY: data})


def inflated(config: ConfigRecord) -> ConfigRecord:
    """Undo :func:`deflated`. Raises PayloadError."""
    if KEYS_KEY not in config:
        return config
    rest = {key: value for key, value in config.items() if key != KEYS_KEY}
    return ConfigRecord({**rest, **unpack_keys(config[KEYS_KEY])})


def weight_in(record: MetricRecord | None) -> int:
    weight = record.get("num_examples") if record else None
    if not isinstance(weight, int) or weight < 0:
        raise ValueError(f"num_examples must be a whole number from 0 up, not {weight!r}")
    return weight
