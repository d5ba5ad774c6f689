"""Where a plan and a client's weight travel in SecAgg+'s messages."""

from flwr.app import MetricRecord

PLAN_KEY = "fedcomp.plan"
WEIGHT_KEY = "fitres.num_examples"


def weight_in(record: MetricRecord | None) -> int:
    weight = record.get("num_examples") if record else None
    if not isinstance(weight, int) or weight < 0:
        raise ValueError(f"num_examples must be a whole number from 0 up, not {weight!r}")
    return weight
