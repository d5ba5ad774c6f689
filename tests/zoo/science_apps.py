"""Apps whose arrays look like weights, but are fields, potentials, angles or draws."""

import numpy as np

from zoo import App


class Poisson(App):
    """Each client relaxes its own band of a grid. The loss is the residual, a second difference."""

    saving = 19
    tolerance = 0.002

    def setup(self):
        self.source = self.normal(64, 64)

    def start(self):
        return [np.zeros((64, 64))]

    def residual(self, field):
        padded = np.pad(field, 1)
        around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return self.source + around - 4.05 * field

    def train(self, model, client, _):
        field, band = model[0].copy(), slice(16 * client, 16 * client + 16)
        for _ in range(20):
            field[band] += self.residual(field)[band] / 5
        return [field]

    def loss(self, model):
        return np.square(self.residual(model[0])).mean()


class Ptychography(App):
    """The array holds angles, which wrap round, and each client sees a part of them."""

    saving = 13
    rounds = 25

    def setup(self):
        self.truth = self.rng.uniform(-2.5, 2.5, (70, 70))
        self.seen = self.rng.random((self.clients, 70, 70)) < 0.7

    def start(self):
        return [(self.truth + self.rng.uniform(-0.6, 0.6, (70, 70))).astype(np.float32)]

    def train(self, model, client, _):
        turned = model[0] + 0.2 * np.sin(self.truth - model[0])
        wrapped = np.where(self.seen[client], np.angle(np.exp(1j * turned)), model[0])
        return [wrapped.astype(np.float32)]

    def loss(self, model):
        return np.mean(1 - np.cos(model[0] - self.truth))


class Langevin(App):
    """The model is a draw from a posterior, so its spread must come out right too."""

    saving = 14
    rounds, tolerance = 60, 0.03

    def setup(self):
        self.centre = self.normal(100, 100)

    def start(self):
        return [self.centre.astype(np.float32)]

    def train(self, model, client, server_round):
        kick = np.random.default_rng([client, server_round]).standard_normal((100, 100))
        drawn = model[0] - 0.03 * (model[0] - self.centre) + 0.1 * np.sqrt(0.06 * 4) * kick
        return [drawn.astype(np.float32)]

    def loss(self, model):
        return abs(np.std(model[0] - self.centre) / 0.1 - 1)


class Antisymmetric(App):
    """Pairwise preferences. What one item gains over another, the other must lose."""

    saving = 1.4
    tolerance = 0.002

    def setup(self):
        self.truth = self.normal(60, 60)
        self.truth -= self.truth.T

    def start(self):
        first = self.normal(60, 60).astype(np.float32)
        return [first - first.T]

    def train(self, model, client, server_round):
        rng = np.random.default_rng([client, server_round])
        slope = np.tanh(self.truth - model[0]) + rng.standard_normal((60, 60))
        return [(model[0] + 0.05 * (slope - slope.T)).astype(np.float32)]

    def loss(self, model):
        return np.square(model[0] - self.truth).mean()


class BalancedFlows(App):
    """Each row must add up to zero, and every step keeps it so. An imbalance is dear."""

    saving = 1.2

    def setup(self):
        self.goals = self.balanced(self.normal(60, 80) + self.normal(self.clients, 60, 80))

    def balanced(self, x):
        return x - x.mean(axis=-1, keepdims=True)

    def start(self):
        return [self.balanced(self.normal(60, 80))]

    def train(self, model, client, _):
        return [model[0] + 0.05 * self.balanced(self.goals[client] - model[0])]

    def loss(self, model):
        return np.square(model[0] - self.goals).mean() + np.square(model[0].sum(axis=1)).mean()


class EvolutionStrategies(App):
    """Clients try perturbations of the model, so an update is mostly chance."""

    saving = 11
    rounds, tolerance = 30, 0.03

    def setup(self):
        self.best = self.normal(40, 50)

    def start(self):
        return [(self.best + self.normal(40, 50) / 10).astype(np.float32)]

    def train(self, model, client, server_round):
        tries = np.random.default_rng([client, server_round]).standard_normal((30, 40, 50))
        gains = [self.loss([model[0] - x / 100]) - self.loss([model[0] + x / 100]) for x in tries]
        return [(model[0] + 60 * np.tensordot(gains, tries, 1)).astype(np.float32)]

    def loss(self, model):
        return np.square(model[0] - self.best).mean()
