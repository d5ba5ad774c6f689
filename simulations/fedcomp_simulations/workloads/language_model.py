"""What the GPT and LLM workloads share: windows of tokens, the optimiser and its schedule."""

import math
from abc import abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from .torch_workload import TorchWorkload
from .workload import Model, Schedule

BETAS = 0.9, 0.99
_TEST_TOKENS = 2**16


class LanguageModel(TorchWorkload):
    """Trains with Adam, at a rate that falls to a tenth along a cosine.

    Each client has one stretch of the text. Only the tensors that train are sent.
    """

    measures_loss = True

    def __init__(
        self, windows: tuple[torch.Tensor, torch.Tensor], rate: float, schedule: Schedule, seed: int
    ) -> None:
        self._windows, self._test_windows = windows
        shards = np.array_split(np.arange(len(self._windows)), schedule.clients)
        super().__init__(shards, schedule, seed)
        self._first_rate, self._rate = rate, torch.tensor(rate, device=self._windows.device)

    @abstractmethod
    def _surprise(self, windows: torch.Tensor) -> torch.Tensor:
        """Return the mean loss in predicting each token from those before it."""

    def train_client(self, model: Model, client: int, server_round: int) -> Model:
        self._rate.fill_(self._first_rate * cosine((server_round - 1) / self.schedule.rounds))
        return super().train_client(model, client, server_round)

    def _sent_tensors(self) -> dict[str, torch.Tensor]:
        return {n: x.detach() for n, x in self._network.named_parameters() if x.requires_grad}

    def _optimizer(self) -> torch.optim.Optimizer:
        trained = [x for x in self._network.parameters() if x.requires_grad]
        optimizer = torch.optim.Adam(
            trained, betas=BETAS, fused=True, capturable=self._rate.is_cuda
        )
        # A recorded graph reads a tensor afresh. The constructor would read it on the host.
        optimizer.param_groups[0]["lr"] = self._rate
        return optimizer

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        return self._surprise(self._windows[batch])

    def _test(self) -> float:
        return float(np.mean([float(self._surprise(w)) for w in self._test_windows.chunk(8)]))


def cosine(progress: float) -> float:
    return 0.1 + 0.45 * (1 + math.cos(math.pi * progress))


def windows_of(
    tokens: NDArray[np.integer], context: int, device: str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return windows for training, and for testing some of the fiftieth that is held out."""
    windows = tokens[: -(len(tokens) % (context + 1)) or None].reshape(-1, context + 1)
    is_held_out = np.arange(len(windows)) // 8 % 50 == 0
    held_out = int(is_held_out.sum())
    chosen = np.linspace(0, held_out - 1, min(_TEST_TOKENS // context, held_out)).astype(int)
    parts = windows[~is_held_out], windows[is_held_out][chosen]
    return torch.tensor(parts[0], device=device), torch.tensor(parts[1], device=device)
