"""Networks that are trained under some constraint or with some trick, all averaged by FedAvg."""

import numpy as np

from zoo import App, softmax


def as_float32(arrays):
    return [x.astype(np.float32) for x in arrays]


class Classifier:
    """Two layers. A subclass may change what a layer's weights stand for, or a step's result."""

    rate, steps = 0.2, 5

    def setup(self):
        self.data = self.normal(self.clients, 300, 50) + self.normal(self.clients, 1, 50) / 2
        self.labels = np.eye(12)[(self.data @ self.normal(50, 12)).argmax(axis=2)]

    def start(self):
        return as_float32([self.normal(50, 100) / 7, self.normal(100, 12) / 10])

    def used(self, model):
        return model

    def gradients(self, model, client):
        (first, second), x = self.used(model), self.data[client]
        hidden = np.maximum(x @ first, 0)
        slope = (softmax(hidden @ second) - self.labels[client]) / len(x)
        return [x.T @ (slope @ second.T * (hidden > 0)), hidden.T @ slope]

    def step(self, model, client, server_round):
        slopes = self.gradients(model, client)
        return [x - self.rate * slope for x, slope in zip(model, slopes, strict=True)]

    def train(self, model, client, server_round):
        for _ in range(self.steps):
            model = self.step(model, client, server_round)
        return as_float32(model)

    def loss(self, model):
        (first, second), x = self.used(model[:2]), np.concatenate(self.data)
        chances = softmax(np.maximum(x @ first, 0) @ second)
        return -np.log(chances[np.concatenate(self.labels) > 0]).mean()


class TernaryWeights(Classifier, App):
    """The latent weights are trained straight through a quantiser that has thresholds."""

    saving = 16
    tolerance = 0.03

    def used(self, model):
        return [np.sign(x) * (abs(x) > 0.7 * abs(x).mean()) * abs(x).mean() for x in model]


class SoftThresholds(Classifier, App):
    """A proximal step makes zeros, and lets them come back."""

    saving = 5.1

    def step(self, *arguments):
        return [np.sign(x) * np.maximum(abs(x) - 5e-4, 0) for x in super().step(*arguments)]


class GrowingNetwork(Classifier, App):
    """Every fifth round, all clients add the same new hidden units."""

    saving = 2.0

    def train(self, model, client, server_round):
        if server_round % 5 == 0:
            new = np.random.default_rng(server_round).standard_normal((50, 20)) / 7
            model = [np.hstack([model[0], new]), np.vstack([model[1], np.zeros((20, 12))])]
        return super().train(model, client, server_round)


class OwnExtrapolation(Classifier, App):
    """Each client keeps the last global model, and goes on along the difference to the new one."""

    saving = 1.6

    def setup(self):
        super().setup()
        self.last = {}

    def train(self, model, client, server_round):
        last, self.last[client] = self.last.get(client, model), model
        ahead = [x + 0.8 * (x - old) for x, old in zip(model, last, strict=True)]
        return super().train(ahead, client, server_round)


class RestartedRate(Classifier, App):
    """The learning rate falls by four decades, and then starts again."""

    saving = 16
    rounds = 24

    def step(self, model, client, server_round):
        self.rate = 0.3 * 10.0 ** -((server_round - 1) % 8 / 2)
        return super().step(model, client, server_round)


class OrthogonalRecurrence(App):
    """A matrix is kept near orthogonal, and applied thirty times, which compounds any error."""

    saving = 2.1
    rounds, tolerance = 25, 0.002

    def setup(self):
        self.first = np.linalg.qr(self.normal(48, 48))[0]
        self.truth = np.linalg.qr(self.first + self.normal(48, 48) / 200)[0]
        self.truth *= np.sign((self.truth * self.first).sum(axis=0))
        self.data = self.normal(self.clients, 100, 48)

    def start(self):
        return as_float32([self.first])

    def train(self, model, client, _):
        x = self.data[client]
        moved = model[0] - 0.15 * x.T @ x @ (model[0] - self.truth) / len(x)
        left, _, right = np.linalg.svd(moved)
        return as_float32([left @ right])

    def loss(self, model):
        ours, true = (np.linalg.matrix_power(x.astype(float), 30) for x in (model[0], self.truth))
        return np.square(ours - true).mean()


class ComplexFilter(App):
    """A beamformer, whose weights are complex."""

    saving = 20
    rounds = 40

    def complex(self, *shape):
        return self.normal(*shape) + 1j * self.normal(*shape)

    def setup(self):
        self.truth, self.data = self.complex(200, 60), self.complex(self.clients, 4000, 200) / 2

    def start(self):
        return [self.complex(200, 60).astype(np.complex64)]

    def train(self, model, client, server_round):
        x = self.data[client, 100 * (server_round - 1) :][:100]
        slope = x.conj().T @ (x @ (model[0] - self.truth)) / len(x)
        return [(model[0] - 0.03 * slope).astype(np.complex64)]

    def loss(self, model):
        return np.square(abs(model[0] - self.truth)).mean()
