"""Fraunhofer HHI's NNCodec as a compressor, for benchmarks that run in one process.

It pins NumPy 1, so install it with ``pip install --no-deps nncodec``.
"""

import importlib
import itertools
import sys
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any, cast
from unittest import mock

import numpy as np

import fedcomp
from fedcomp._arrays.tensors import Array, Shape, Tensor
from fedcomp._compressors.base import Parts, read_only
from fedcomp._compressors.context import EncodeContext


def import_nncodec() -> ModuleType:
    # Its training helpers import pandas, OpenCV and torchvision, which coding arrays never uses.
    helpers = SimpleNamespace(
        tensorflow_model=mock.Mock(), pytorch_model=mock.Mock(), use_case_init=None
    )
    sys.modules.setdefault("nncodec.framework", cast(Any, helpers))
    return importlib.import_module("nncodec.nnc")


class _Link:
    """Both ends of one sender's messages. Each keeps the last, as context for the next."""

    def __init__(self) -> None:
        self._sender, self._receiver = (
            {"parameters": {}, "put_node_depth": {}, "device_id": 0, "parameter_id": {}}
            for _ in range(2)
        )

    def send(self, arrays: Sequence[Array], qp: int) -> tuple[bytes, list[Array]]:
        """Return one stream for all the arrays, and what the receiver decodes from it."""
        nnc = import_nncodec()
        model = {f"{i}.weight": np.array(x, np.float32, ndmin=2) for i, x in enumerate(arrays)}
        stream = nnc.compress(
            model,
            qp=qp,
            nonweight_qp=qp,
            row_skipping=True,
            compress_differences=True,
            tca=bool(self._sender["parameters"]),
            approx_param_base=self._sender,
            update_base_param=True,
            bitstream_path=None,
            return_bitstream=True,
        )
        decoded = nnc.decompress(stream, approx_param_base=self._receiver, update_base_param=True)
        # A tensor that rounds to all zeros is left out of the stream.
        return bytes(stream), [decoded.get(name, np.zeros_like(x)) for name, x in model.items()]


# A fedcomp receiver decodes tensor by tensor, with no memory of earlier messages. So each stream
# is decoded as it is written, and the tensors wait here, zipped, under a number that is sent too.
_decoded: list[bytes] = []
_links: dict[tuple[int, tuple[Shape, ...]], _Link] = defaultdict(_Link)
_senders = itertools.count(1)


def forget() -> None:
    """Drop what earlier runs in this process have sent."""
    _decoded.clear()
    _links.clear()


@fedcomp.register("nncodec")
@dataclass(frozen=True)
class NNCodec(fedcomp.Compressor):
    """Uses the trellis, row skipping and temporal contexts, with a step of 2^(qp/4).

    ``sparsity`` is the share of each matrix, its smallest values, that is set to zero first.
    """

    qp: int = -32
    sparsity: float = 0

    def compress_array(self, x: Array, seed: int) -> Parts:
        return self._write([x], _Link())[0]

    def compress_tensors(
        self, model: Mapping[str, Tensor], peaks: Mapping[str, float], context: EncodeContext
    ) -> dict[str, Parts]:
        if not model:
            return {}
        arrays = [read_only(x) for x in model.values()]
        link = _links[_sender(next(iter(model)), context), tuple(x.shape for x in arrays)]
        return dict(zip(model, self._write(arrays, link), strict=True))

    def decompress_array(self, parts: Parts, shape: Shape) -> Array:
        return np.frombuffer(zlib.decompress(_decoded[parts[0]]), np.float32).reshape(shape)

    def _write(self, arrays: Sequence[Array], link: _Link) -> list[Parts]:
        """The largest tensor carries the stream."""
        stream, decoded = link.send([self._sparse(x) for x in arrays], self.qp)
        parts: list[Parts] = [[len(_decoded) + i] for i in range(len(arrays))]
        parts[np.argmax([x.size for x in arrays])].append(stream)
        _decoded.extend(zlib.compress(x.tobytes(), 1) for x in decoded)
        return parts

    def _sparse(self, x: Array) -> Array:
        if not self.sparsity or x.ndim < 2:
            return x
        return np.where(np.abs(x) >= np.quantile(np.abs(x), self.sparsity), x, 0)


def _sender(name: str, context: EncodeContext) -> int:
    """Number the clients, in their state. The server has no state, and is number 0."""
    if context.state is None:
        return 0
    if (slot := context.slot(name, "sender")) not in context.state:
        context.state[slot] = np.array([next(_senders)], np.float32)
    return int(context.state[slot][0])
