"""A stand-in for a client that fine-tunes a transformer, whose training takes next to no time."""

import contextlib
import importlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from flwr.app import ArrayRecord

import fedcomp
from fedcomp._arrays import tensors
from fedcomp._flower.records import to_record

from .shapes import Shapes

# The root mean square of the weights, and of the two parts of an update.
_WEIGHT, _SHARED_UPDATE, _OWN_UPDATE = 0.05, 6e-4, 1.6e-3


class SyntheticClient:
    """Its weights and updates have rows and columns of unequal size, as trained ones do.

    An update has a part that is the same for all clients and rounds, and a part that is new.
    """

    def __init__(self, shapes: Shapes, device: str) -> None:
        self._shapes, self._device, self._rng = shapes, device, np.random.default_rng(0)
        self.size, largest = (f(map(math.prod, shapes.values())) for f in (sum, max))
        # Every draw is a window on this, which is far quicker than drawing afresh.
        self._pool = self._placed(self._rng.standard_normal(2 * largest, np.float32))
        self._scales = {
            name: [self._placed(self._line_scales(length)) for length in shape]
            for name, shape in self._shapes.items()
        }
        self._first, self._drift = (
            {name: int(self._rng.integers(largest)) for name in self._shapes} for _ in range(2)
        )
        self._model: dict[str, Any] = {}
        self.waits: list[int] = []

    @contextlib.contextmanager
    def counting_waits(self) -> Iterator[None]:
        """Add to ``waits`` how often torch waits for a GPU within, but for this class's own."""
        if self._device == "cpu":
            yield
            return
        cuda = importlib.import_module("torch").cuda
        with warnings.catch_warnings(record=True, action="always") as caught:
            cuda.set_sync_debug_mode("warn")
            yield
            cuda.set_sync_debug_mode("default")
        self.waits.append(sum("called a synchronizing" in str(x.message) for x in caught or ()))

    def restart(self) -> ArrayRecord:
        """Return the first model."""
        self._model = {name: self._start_of(name) for name in self._shapes}
        return to_record({name: tensors.to_host(x) for name, x in self._model.items()})

    def load(self, record: ArrayRecord, *, compressed: bool) -> None:
        if self._device == "cpu":
            for name, x in self._model.items():
                np.copyto(x, record[name].numpy())
            return
        on_device = compressed and fedcomp.to_state_dict(record, self._device)
        for name, x in (on_device or record.to_torch_state_dict()).items():
            self._model[name].copy_(x)
        self._wait()

    def train(self) -> None:
        for name, x in self._model.items():
            x += self._draw(name, self._drift[name], _SHARED_UPDATE)
            x += self._draw(name, int(self._rng.integers(len(self._pool) // 2)), _OWN_UPDATE)
        self._wait()

    def reply(self, *, compressed: bool) -> ArrayRecord:
        if compressed:
            return fedcomp.from_state_dict(self._model)
        return to_record(self._model) if self._device == "cpu" else ArrayRecord(self._model)

    def has_learnt(self, result: ArrayRecord, rounds: int) -> bool:
        """Whether the largest tensor has moved as far along the shared update as it should."""
        name = max(self._shapes, key=lambda name: math.prod(self._shapes[name]))
        drift = tensors.to_host(self._draw(name, self._drift[name], _SHARED_UPDATE))
        move = result[name].numpy() - tensors.to_host(self._start_of(name))
        found = np.vdot(move, drift) / np.vdot(drift, drift) / rounds
        return bool(abs(found - 1) < 0.02 + 10 / math.sqrt(drift.size))

    def _start_of(self, name: str) -> Any:
        is_norm = len(self._shapes[name]) == 1
        return self._draw(name, self._first[name], _WEIGHT) + int(is_norm)

    def _draw(self, name: str, start: int, size: float) -> Any:
        shape, (*rows, columns) = self._shapes[name], self._scales[name]
        x = self._pool[start : start + math.prod(shape)].reshape(shape) * (size * columns)
        return x * rows[0][:, None] if rows else x

    def _line_scales(self, length: int) -> tensors.Array:
        return np.exp(self._rng.uniform(-0.6, 0.4, length)).astype(np.float32)

    def _placed(self, x: tensors.Array) -> Any:
        if self._device == "cpu":
            return x
        return importlib.import_module("torch").as_tensor(x, device=self._device)

    def _wait(self) -> None:
        if self._device != "cpu":
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module("torch").cuda.synchronize()
