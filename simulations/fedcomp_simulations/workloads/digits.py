"""The default workload: a NumPy perceptron on the handwritten digits that scikit-learn ships."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from .workload import Model, Schedule, Workload, dirichlet_split

_HIDDEN = 512
_LEARNING_RATE = np.float32(0.1)
_TEST_EXAMPLES = 500


class Digits(Workload):
    """8x8 images, one hidden layer, 38,410 parameters."""

    def __init__(self, schedule: Schedule, seed: int) -> None:
        images, labels = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(labels))
        images, labels = (images[order] / 16).astype(np.float32), labels[order]
        self._test_images, self._images = np.split(images, [_TEST_EXAMPLES])
        self._test_labels, self._labels = np.split(labels, [_TEST_EXAMPLES])
        shards = dirichlet_split(self._labels, schedule.clients, np.random.default_rng(seed))
        super().__init__(shards, schedule, seed)

    def initial_model(self) -> Model:
        rng = np.random.default_rng(self.seed)
        model = {}
        for name, inputs, outputs in ("hidden", 64, _HIDDEN), ("output", _HIDDEN, 10):
            weight = rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs))
            model[f"{name}.weight"] = weight.astype(np.float32)
            model[f"{name}.bias"] = np.zeros(outputs, np.float32)
        return model

    def train(self, model: Model, batches: NDArray[np.int64]) -> Model:
        model = {name: array.copy() for name, array in model.items()}
        for batch in batches:
            images = self._images[batch]
            hidden, logits = _forward(model, images)
            error = np.exp(logits - logits.max(axis=1, keepdims=True))
            error /= error.sum(axis=1, keepdims=True)
            error[np.arange(len(batch)), self._labels[batch]] -= 1
            error *= _LEARNING_RATE / len(batch)
            hidden_error = error @ model["output.weight"].T * (hidden > 0)
            model["output.weight"] -= hidden.T @ error
            model["output.bias"] -= error.sum(axis=0)
            model["hidden.weight"] -= images.T @ hidden_error
            model["hidden.bias"] -= hidden_error.sum(axis=0)
        return model

    def quality(self, model: Model) -> float:
        _, logits = _forward(model, self._test_images)
        return float(np.mean(logits.argmax(axis=1) == self._test_labels))


def _forward(
    model: Model, images: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    hidden = np.maximum(images @ model["hidden.weight"] + model["hidden.bias"], 0)
    return hidden, hidden @ model["output.weight"] + model["output.bias"]
