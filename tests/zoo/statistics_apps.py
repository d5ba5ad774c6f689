"""Apps whose clients send statistics, from which the server or the clients solve for a model."""

import numpy as np

from zoo import App, mean, softmax


class NormalEquations(App):
    """Least squares on features that nearly repeat each other."""

    saving = 1.9
    rounds, is_relative = 2, True

    def setup(self):
        mixing, truth = self.normal(60, 60) * np.logspace(0, -3, 60)[:, None], self.normal(60, 8)
        self.data = [self.normal(200, 60) @ mixing for _ in range(self.clients)]
        self.targets = [x @ truth + self.normal(200, 8) / 100 for x in self.data]

    def start(self):
        return [np.eye(60), np.zeros((60, 8))]

    def train(self, _, client, __):
        x = self.data[client]
        return [x.T @ x, x.T @ self.targets[client]]

    def loss(self, model):
        residual = np.concatenate(self.data) @ np.linalg.solve(*model) - np.vstack(self.targets)
        return np.square(residual).mean()


class Newton(App):
    """The reply is a gradient in the weights' position, and a Hessian."""

    saving = 1.1
    rounds, tolerance = 6, 1e-4

    def setup(self):
        mixing, truth = self.normal(80, 80) * np.logspace(0, -3, 80)[:, None], self.normal(80) / 6
        sources = [self.normal(300, 80) for _ in range(self.clients)]
        self.data = [z @ mixing for z in sources]
        self.labels = [z @ truth + self.normal(300) > 0 for z in sources]

    def start(self):
        return [np.zeros(80)]

    def train(self, model, client, _):
        x = self.data[client]
        p = (1 + np.tanh(x @ model[0] / 2)) / 2
        return [x.T @ (p - self.labels[client]), x.T * (p * (1 - p)) @ x]

    def combine(self, model, replies):
        gradient, hessian = mean(replies)
        return [model[0] - np.linalg.solve(hessian, gradient)]

    def loss(self, model):
        scores, labels = np.concatenate(self.data) @ model[0], np.concatenate(self.labels)
        return np.logaddexp(0, np.where(labels, -scores, scores)).mean()


class Moments(App):
    """A variance is then the small difference of two large numbers."""

    saving = 1.5
    rounds, is_relative = 1, True

    def setup(self):
        centre = 50 * self.normal(900)
        self.data = [centre + self.normal(100, 900) for _ in range(self.clients)]

    def start(self):
        return [self.normal(900), 5 + self.normal(900)]

    def train(self, _, client, __):
        return [self.data[client].mean(axis=0), np.square(self.data[client]).mean(axis=0)]

    def loss(self, model):
        return np.square(model[1] - model[0] ** 2 - 1).mean()


class FullCovariances(App):
    """A Gaussian mixture whose covariances must stay positive definite."""

    saving = 2.1
    rounds, tolerance = 5, 0.003

    def setup(self):
        self.means = 6 * self.normal(4, 20)
        mixings = self.normal(4, 20, 20) * np.logspace(0, -2, 20)[:, None] / 3
        self.data = [
            (self.means[:, None] + self.normal(4, 100, 20) @ mixings).reshape(-1, 20)
            for _ in range(self.clients)
        ]

    def start(self):
        return [self.means + self.normal(4, 20), np.stack([np.eye(20)] * 4)]

    def log_densities(self, model, x):
        roots = np.linalg.cholesky(model[1])
        whitened = np.linalg.solve(roots, (x - model[0][:, None]).transpose(0, 2, 1))
        return -np.square(whitened).sum(axis=1).T / 2 - np.linalg.slogdet(roots)[1]

    def train(self, model, client, _):
        x = self.data[client]
        weights = softmax(self.log_densities(model, x)).T + 1e-12
        return [
            [np.average(x, axis=0, weights=w) for w in weights],
            [np.cov(x.T, aweights=w) for w in weights],
        ]

    def loss(self, model):
        return -self.log_densities(model, np.concatenate(self.data)).max(axis=1).mean()


class MarkovChain(App):
    """NumPy refuses to sample from a row that does not add up to 1."""

    saving = 1.2
    rounds = 8

    def setup(self):
        truth = self.rng.dirichlet([0.3] * 40, 40)
        self.counts = [self.rng.multinomial(300, truth) for _ in range(self.clients)]

    def start(self):
        return [self.rng.dirichlet([5] * 40, 40)]

    def train(self, model, client, _):
        return [0.8 * model[0] + 0.2 * self.counts[client] / 300]

    def loss(self, model):
        for row in model[0]:
            self.rng.choice(40, p=row)
        return -(sum(self.counts) * np.log(model[0])).sum()
