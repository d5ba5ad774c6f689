"""The text workload: a small transformer on the source of Python's standard library."""

import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import nn

from .torch_workload import TorchWorkload
from .transformer import Transformer
from .workload import Schedule

_SYMBOLS, _CONTEXT, _WIDTH, _HEADS, _LAYERS = 128, 64, 128, 4, 2
_INITIAL_SPREAD = 0.02
_TEST_WINDOWS = 512


class Text(TorchWorkload):
    """Predicts the next ASCII character, with 434,176 parameters and Adam.

    Clients are dealt whole top-level modules. The last tenth of every module is held out.
    """

    batch_size = 8
    measures_loss = True

    def __init__(self, schedule: Schedule, seed: int, device: str = "cpu") -> None:
        paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        modules = [np.frombuffer(path.read_bytes(), np.uint8) for path in paths]
        halves = [np.split(text[text < _SYMBOLS], [len(text) * 9 // 10]) for text in modules]
        order = np.random.default_rng(seed).permutation(len(halves))
        parts = [
            np.concatenate([halves[i][0] for i in order[client :: schedule.clients]])
            for client in range(schedule.clients)
        ]
        ends = np.cumsum([len(part) for part in parts])
        shards = [
            np.arange(end - len(p), end - _CONTEXT) for p, end in zip(parts, ends, strict=True)
        ]
        super().__init__(shards, schedule, seed)
        self._text = torch.tensor(np.concatenate(parts), device=device)
        self._window = torch.arange(_CONTEXT + 1, device=device)
        held_out = torch.tensor(np.concatenate([rest for _, rest in halves]), device=device)
        starts = torch.arange(_TEST_WINDOWS, device=device) * (len(held_out) // _TEST_WINDOWS)
        self._test_windows = held_out[starts[:, None] + self._window]
        self._build(_new_network, device)

    def _optimizer(self) -> torch.optim.Optimizer:
        parameters = self._network.parameters()
        return torch.optim.Adam(parameters, lr=0.001, fused=True, capturable=self._text.is_cuda)

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self._surprise(self._text[batch[:, None] + self._window])

    def _test(self) -> float:
        return float(np.mean([float(self._surprise(w)) for w in self._test_windows.chunk(16)]))

    def _surprise(self, windows: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self._network(windows)
        return loss


def _new_network() -> nn.Module:
    network = Transformer(_SYMBOLS, _CONTEXT, _WIDTH, _HEADS, _LAYERS)
    for weight in network.parameters():
        nn.init.normal_(weight, std=_INITIAL_SPREAD)
    return network
