"""An ordinary NumPyClient. fedcomp's two mods stand where ``secaggplus_mod`` would."""

from typing import Any

from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.client.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays

from fedcomp import compression_mod, secure_mod
from secagg_app import task


class Trainer(NumPyClient):
    def __init__(self, context: Context) -> None:
        self._digits, self._client = task.digits(context), int(context.node_config["partition-id"])
        self._clips = bool(context.run_config["clipping"])
        self._dropout_round = context.run_config["dropout-round"] if self._client == 0 else 0

    def fit(self, parameters: NDArrays, config: dict[str, Any]) -> tuple[NDArrays, int, Any]:
        if config["round"] == self._dropout_round:
            raise ConnectionError("this client drops out, as the run config asks")
        batches = self._digits.batches(self._client, config["round"])
        trained = self._digits.train(task.named(self._digits, parameters), batches)
        weight = 1 if self._clips else len(self._digits.shards[self._client])
        return list(trained.values()), weight, {}


def client_fn(context: Context) -> Client:
    return Trainer(context).to_client()


def clipping_mod(message: Message, context: Context, call_next: Any) -> Message:
    """An app that always clips would list one of Flower's two mods here."""
    mods = {"fixed": fixedclipping_mod, "adaptive": adaptiveclipping_mod}
    mod = mods.get(str(context.run_config["clipping"]))
    return mod(message, context, call_next) if mod else call_next(message, context)


app = ClientApp(client_fn, mods=[compression_mod, secure_mod, clipping_mod])
