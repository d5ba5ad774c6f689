"""A small CNN and a perceptron on Fashion-MNIST."""

from collections import OrderedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from .fashion_data import FashionMnist
from .torch_workload import TorchWorkload
from .workload import Schedule, dirichlet_split

_TEST_BATCH = 250
_PIXEL_MEAN, _PIXEL_SPREAD = 72.9, 90.0  # Of the training images.


class Fashion(TorchWorkload):
    """Two pooled 3x3 convolutions and two dense layers, 206,922 parameters, with SGD."""

    _test_examples = 10_000

    def __init__(
        self, data: FashionMnist, schedule: Schedule, seed: int, device: str = "cpu"
    ) -> None:
        shards = dirichlet_split(data.train_labels, schedule.clients, np.random.default_rng(seed))
        super().__init__(shards, schedule, seed)

        def placed(array: NDArray[np.integer], count: int | None = None) -> torch.Tensor:
            return torch.tensor(array[:count], device=device)

        self._images, self._labels = placed(data.train_images), placed(data.train_labels)
        self._test_images = placed(data.test_images, self._test_examples)
        self._test_labels = placed(data.test_labels, self._test_examples)
        self._build(self._new_network, device)

    def _new_network(self) -> nn.Module:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=nn.Conv2d(1, 16, 3, padding=1),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(16, 32, 3, padding=1),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            dense1=nn.Linear(32 * 7 * 7, 128),
            relu3=nn.ReLU(),
            dense2=nn.Linear(128, 10),
        )
        # Pooling on a CPU is several times faster with the channels last.
        network = nn.Sequential(layers)
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return network

    def _optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self._network.parameters(), lr=0.05)

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self._logits(self._images[batch]), self._labels[batch])

    def _test(self) -> float:
        batches = torch.split(self._test_images, _TEST_BATCH)
        guesses = torch.cat([self._logits(images).argmax(dim=1) for images in batches])
        return float((guesses == self._test_labels).double().mean())

    def _logits(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._network((images[:, None] - _PIXEL_MEAN) / _PIXEL_SPREAD)
        return logits


class Perceptron(Fashion):
    """One hidden layer of 1,280 units: a million parameters that are quick to train."""

    def _new_network(self) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 1280), nn.ReLU(), nn.Linear(1280, 10))
