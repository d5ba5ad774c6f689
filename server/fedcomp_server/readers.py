"""Sees what reads the replies' arrays. They are decoded on demand, so each read comes past here."""

import sys
from collections.abc import Mapping
from types import FrameType

from fedcomp._arrays import tensors
from fedcomp._arrays.tensors import Array
from fedcomp._control.traits import Aggregation
from fedcomp._uplink.reply import LazyTensor

from .traits import ROBUST

# Flower's functions that read the arrays only for a weighted mean.
_MEANS = (
    "aggregate_arrayrecords",
    "aggregate_inplace",
    "FedAvg.aggregate_fit",
    "FedAvgM.aggregate_fit",
    "FaultTolerantFedAvg.aggregate_fit",
)
# The first uses only their length. The second copies them for the legacy API, out of our sight.
_BLIND = "ArrayRecord.count_bytes", "arrayrecord_to_parameters"
_GO_BETWEENS = "fedcomp", "fedcomp_server", "collections", "functools"


class Readers:
    """Keeps the least tolerant reader so far. Whatever it cannot recognise counts as another."""

    def __init__(self) -> None:
        self._seen: Aggregation | None = None
        # By the model that replies answer: the call that takes their mean.
        self._calls: dict[object, FrameType] = {}

    def seen(self) -> Aggregation | None:
        """Call this when the strategy sends again, and so is done with the replies."""
        self._calls.clear()
        return self._seen

    def watched(self, found: Mapping[str, LazyTensor], model: object) -> dict[str, LazyTensor]:
        """Return an update to a model, in which reading a float tensor is noted."""

        def watch(tensor: LazyTensor) -> LazyTensor:
            def decode() -> Array:
                self._note(sys._getframe(1), model)  # noqa: SLF001
                return tensor.decode()

            return tensor._replace(decode=decode)

        return {
            n: watch(x) if tensors.is_float(x.tensor_spec.dtype) else x for n, x in found.items()
        }

    def _note(self, frame: FrameType | None, model: object) -> None:
        while frame and _package(frame) in _GO_BETWEENS:
            frame = frame.f_back
        reader = Aggregation.OTHER
        while frame and _package(frame) == "flwr":
            name = frame.f_code.co_qualname
            if name in _BLIND:
                return
            if name.partition(".")[0] in ROBUST:
                reader = Aggregation.ROBUST
                break
            if name in _MEANS:
                # Means of several subsets, as in leaving one out, tell the replies apart.
                is_the_one = self._calls.setdefault(model, frame) is frame
                reader = Aggregation.MEAN if is_the_one else Aggregation.OTHER
                break
            frame = frame.f_back
        self._seen = max(reader, self._seen or Aggregation.MEAN)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
