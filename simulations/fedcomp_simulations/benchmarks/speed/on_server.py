"""The server's memory while FedAvg takes in many replies."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedcomp
from fedcomp._flower.records import to_record
from fedcomp.testing import Federation
from fedcomp.testing._flower_internals import transmit

from . import checks
from .checks import row
from .on_cpu import peak_bytes

_REPLIES = 60
_TENSORS = 10
_ROUNDS = 2


class _Recording(Federation):
    """One real client, whose reply is recorded and then replayed for all, each a separate copy.

    Replaying keeps the client's own memory out of the measurement.
    """

    def __init__(self, app: ClientApp) -> None:
        super().__init__(app, _REPLIES)
        self.tape: list[RecordDict] = []
        self.replaying = False
        self._pushed: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        batch = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        if not self.replaying:
            (reply,) = super().pull_messages(super().push_messages(batch[:1]))
            self.tape.append(reply.content)
        content = self.tape.pop(0) if self.replaying else self.tape[-1]
        self._pushed = {}
        for message in batch:
            message.metadata.__dict__["_message_id"] = id_ = str(message.metadata.dst_node_id)
            self._pushed[id_] = Message(content, reply_to=message)
        return list(self._pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [transmit(self._pushed.pop(id_), id_)[0] for id_ in message_ids]


def report(count: int) -> Iterator[str]:
    rng = np.random.default_rng(0)
    model = {
        f"{i}.weight": rng.standard_normal((count // _TENSORS // 100, 100), np.float32)
        for i in range(_TENSORS)
    }
    size = sum(x.nbytes for x in model.values())
    app = ClientApp(mods=[fedcomp.compression_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        received = message.content.array_records["arrays"]
        trained = {
            name: x.numpy() + rng.standard_normal(x.shape, np.float32) / 100
            for name, x in received.items()
        }
        content = RecordDict(
            {"arrays": to_record(trained), "metrics": MetricRecord({"num-examples": 1})}
        )
        return Message(content, reply_to=message)

    grid, results, uploads = _Recording(app), [], list[int]()

    def run() -> None:
        strategy = fedcomp.CompressedStrategy(FedAvg(fraction_evaluate=0))
        results.append(strategy.start(grid, to_record(model), _ROUNDS).arrays.object_id)
        uploads.extend(tally.bytes_up for tally in strategy.traffic.rounds)

    logging.disable(logging.WARNING)
    try:
        run()
        grid.replaying = True
        peak = peak_bytes(run)
    finally:
        logging.disable(logging.NOTSET)
    checks.require(results[0] == results[1] != ArrayRecord().object_id, "the replayed run")
    packed = max(uploads)
    yield f"FedAvg over {_REPLIES} replies of a {size / 1e6:.0f} MB model in {_TENSORS} tensors"
    yield row("the largest round's packed replies, in models", "", f"{packed / size:.2f}")
    yield row("peak memory with those, in models", "", f"{peak / size:.2f}")
