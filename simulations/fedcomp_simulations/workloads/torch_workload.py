"""What the PyTorch workloads share: loading a model, local steps and testing, on any device."""

from abc import abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from .workload import Model, Workload


class TorchWorkload(Workload):
    """Every client starts each round with a fresh optimiser."""

    def _build(self, network: Callable[[], nn.Module], device: str) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            self._network = network().to(device)
        self._initial = self._arrays()
        self._batches = torch.zeros(
            self.local_steps, self.batch_size, dtype=torch.int64, device=device
        )
        self._run_steps = self._recorded() if self._batches.is_cuda else self._steps

    @abstractmethod
    def _optimizer(self) -> torch.optim.Optimizer: ...

    @abstractmethod
    def _loss(self, batch: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def _test(self) -> float: ...

    def initial_model(self) -> Model:
        return self._initial

    def train(self, model: Model, batches: NDArray[np.int64]) -> Model:
        self._load(model).train()
        self._batches.copy_(torch.from_numpy(batches))
        self._run_steps()
        return self._arrays()

    def quality(self, model: Model) -> float:
        self._load(model).eval()
        with torch.no_grad():
            return self._test()

    def _steps(self) -> None:
        optimizer = self._optimizer()
        for batch in self._batches:
            torch.autograd.backward(self._loss(batch))
            optimizer.step()
            optimizer.zero_grad()

    def _recorded(self) -> Callable[[], None]:
        """Models this small would leave a GPU waiting for Python, so replay a CUDA graph."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._steps()
        with torch.cuda.graph(graph, stream=stream):
            self._steps()
        return graph.replay

    def _load(self, model: Model) -> nn.Module:
        for name, tensor in self._sent_tensors().items():
            tensor.copy_(torch.from_numpy(np.require(model[name], requirements="W")))
        return self._network

    def _arrays(self) -> Model:
        return {name: x.cpu().numpy().copy() for name, x in self._sent_tensors().items()}

    def _sent_tensors(self) -> dict[str, torch.Tensor]:
        return self._network.state_dict()
