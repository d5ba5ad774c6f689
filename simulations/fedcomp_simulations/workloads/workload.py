"""What a simulated federation trains, and how its data is split."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Model = dict[str, NDArray[np.float32]]


class DataError(Exception):
    """The data or the model is missing or damaged. The message says what to do."""


@dataclass(frozen=True)
class Schedule:
    """How many clients there are, how many train in a round, and for how many rounds."""

    clients: int
    per_round: int
    rounds: int
    server_adam: bool = False  # FedAdam in place of FedAvg.
    has_checkpoint: bool = False  # Whether clients have the starting model.
    judged_rounds: int = 10  # Quality is the mean over this many of the last rounds.


class Workload(ABC):
    """A model and its data. All randomness follows from the seed, so runs can be paired."""

    local_steps = 20
    batch_size = 32
    measures_loss = False  # Or else accuracy.

    def __init__(self, shards: list[NDArray[np.int64]], schedule: Schedule, seed: int) -> None:
        self.schedule = schedule
        self.seed = seed
        self.shards = shards

    def batches(self, client: int, server_round: int) -> NDArray[np.int64]:
        """Return one row of example indices for each local step."""
        rng = np.random.default_rng([self.seed, client, server_round])
        return rng.choice(self.shards[client], (self.local_steps, self.batch_size))

    def train_client(self, model: Model, client: int, server_round: int) -> Model:
        return self.train(model, self.batches(client, server_round))

    @abstractmethod
    def initial_model(self) -> Model:
        """Return the model before training."""

    @abstractmethod
    def train(self, model: Model, batches: NDArray[np.int64]) -> Model:
        """Return the model after one step on each batch."""

    @abstractmethod
    def quality(self, model: Model) -> float:
        """Return the model's accuracy or loss on the test set."""


def dirichlet_split(
    labels: NDArray[np.int64], clients: int, rng: np.random.Generator, alpha: float = 0.5
) -> list[NDArray[np.int64]]:
    """Deal out each class in Dirichlet(alpha) shares. Every client gets at least one example."""
    if clients > len(labels):
        raise ValueError(f"{len(labels)} examples cannot be split among {clients} clients")
    owner = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        owner[members] = rng.choice(clients, len(members), p=rng.dirichlet([alpha] * clients))
    owner[rng.choice(len(labels), clients, replace=False)] = np.arange(clients)
    return [np.flatnonzero(owner == client) for client in range(clients)]
