"""The zoo's apps."""

import numpy as np

from zoo import App, mean, softmax


class KMeans(App):
    """Features are in their own units, and some lie far from zero."""

    rounds, tolerance, is_relative = 10, 0.002, True

    def setup(self):
        self.unit, self.offset = 10 ** self.rng.uniform(-2, 2, 60), 2000 * (np.arange(60) % 9 == 0)
        self.centres = 3 * self.normal(16, 60)
        picks = [self.rng.integers(16, size=400) for _ in range(self.clients)]
        self.data = [
            (self.centres[i] + self.normal(400, 60)) * self.unit + self.offset for i in picks
        ]

    def start(self):
        return [((self.centres + self.normal(16, 60)) * self.unit + self.offset)]

    def distances(self, centres, x):
        return (((x[:, None] - centres) / self.unit) ** 2).sum(axis=2)

    def train(self, model, client, _):
        x = self.data[client]
        nearest = self.distances(model[0], x).argmin(axis=1)
        return [[x[nearest == k].mean(axis=0) if k in nearest else model[0][k] for k in range(16)]]

    def loss(self, model):
        return self.distances(model[0], np.concatenate(self.data)).min(axis=1).mean()


class Nmf(App):
    """Multiplicative updates, under which a zero or a negative entry never recovers."""

    def setup(self):
        topics = self.rng.gamma(0.2, 1, (8, 300))
        self.data = [self.rng.gamma(1, 1, (60, 8)) @ topics for _ in range(self.clients)]

    def start(self):
        return [self.rng.uniform(0.1, 1, (8, 300)).astype(np.float32)]

    def codes(self, h, x):
        w = np.ones((len(x), 8))
        for _ in range(30):
            w *= x @ h.T / (w @ (h @ h.T) + 1e-12)
        return w

    def train(self, model, client, _):
        h, x = model[0].astype(float), self.data[client]
        w = self.codes(h, x)
        for _ in range(3):
            h *= w.T @ x / (w.T @ w @ h + 1e-12)
        return [h.astype(np.float32)]

    def loss(self, model):
        assert model[0].min() > 0
        return sum(np.square(x - self.codes(model[0], x) @ model[0]).sum() for x in self.data)


class GaussianMixture(App):
    rounds, tolerance = 8, 0.003

    def setup(self):
        self.means, spreads = 4 * self.normal(8, 80), np.exp(1.5 * self.normal(8, 80) - 1)
        picks = [self.rng.integers(8, size=500) for _ in range(self.clients)]
        self.data = [self.means[i] + spreads[i] * self.normal(500, 80) for i in picks]

    def start(self):
        return [np.full(8, 1 / 8), self.means + self.normal(8, 80), np.full((8, 80), 4.0)]

    def log_densities(self, model, x):
        shares, means, variances = model
        squares = (x[:, None] - means) ** 2 / variances + np.log(variances)
        return np.log(shares) - squares.sum(axis=2) / 2

    def train(self, model, client, _):
        x = self.data[client]
        weights = softmax(self.log_densities(model, x)) + 1e-9
        totals = weights.sum(axis=0)[:, None]
        means = weights.T @ x / totals
        variances = np.einsum("nk,nkd->kd", weights, (x[:, None] - means) ** 2) / totals
        return [totals[:, 0] / len(x), means, variances + 1e-8]

    def loss(self, model):
        return -self.log_densities(model, np.concatenate(self.data)).max(axis=1).mean()


class LogisticRegression(App):
    """Preconditioned steps on features whose units span five decades."""

    rounds = 15

    def setup(self):
        self.unit, truth = 10 ** self.rng.uniform(0, 5, 200), self.normal(200, 5) / 5
        self.data = [self.normal(600, 200) for _ in range(self.clients)]
        self.labels = [
            np.eye(5)[(z @ truth + self.normal(600, 5)).argmax(axis=1)] for z in self.data
        ]

    def start(self):
        return [np.zeros((5, 200)), np.zeros(5)]

    def train(self, model, client, _):
        (w, b), z = model, self.data[client]
        for _ in range(3):
            residual = (softmax(z * self.unit @ w.T + b) - self.labels[client]) / len(z)
            w, b = w - residual.T @ z / self.unit, b - residual.sum(axis=0)
        return [w, b]

    def loss(self, model):
        z, labels = np.concatenate(self.data), np.concatenate(self.labels)
        return -np.log(softmax(z * self.unit @ model[0].T + model[1])[labels > 0]).mean()


class Pruning(App):
    """From round 6, clients keep the weights that are not zero and are among the largest."""

    def setup(self):
        self.truth = self.normal(60, 60) * (self.rng.random((60, 60)) < 0.15)
        self.data = [self.normal(200, 60) for _ in range(self.clients)]

    def start(self):
        return [0.1 * self.normal(60, 60).astype(np.float32)]

    def train(self, model, client, server_round):
        w, x = model[0], self.data[client]
        threshold = np.quantile(abs(w), np.clip(0.1 * (server_round - 5), 0, 0.8))
        kept = abs(w) > threshold if server_round > 5 else True
        for _ in range(3):
            w = (w - 0.05 * x.T @ (x @ (w - self.truth)) / len(x)) * kept
        return [w.astype(np.float32)]

    def loss(self, model):
        if not model[0].all():
            assert 0.79 < np.mean(model[0] == 0) < 0.86
        return np.square(model[0] - self.truth).sum()


class Scaffold(App):
    """Plain FedAvg would stop a hundred times as far from the optimum as this may."""

    rounds, tolerance = 30, 5e-5

    def setup(self):
        self.curvatures, self.goals = self.rng.uniform(0.2, 2, (4, 50, 50)), self.normal(4, 50, 50)
        self.variates = np.zeros((4, 50, 50))

    def start(self):
        return [0.1 * self.normal(50, 50), np.zeros((50, 50))]

    def train(self, model, client, _):
        (start, variate), w = model, model[0]
        for _ in range(10):
            gradient = self.curvatures[client] * (w - self.goals[client])
            w = w - 0.05 * (gradient + variate - self.variates[client])
        change = (start - w) / 0.5 - variate
        self.variates[client] += change
        return [w, change]

    def combine(self, model, replies):
        w, change = mean(replies)
        return [w, model[1] + change]

    def loss(self, model):
        best = (self.curvatures * self.goals).sum(axis=0) / self.curvatures.sum(axis=0)
        return np.square(model[0] - best).mean()


class AdamState(App):
    """The moments follow the weights in one list, and are averaged with them."""

    def setup(self):
        self.unit, truth = 10 ** self.rng.uniform(-2, 0, 150), self.normal(150, 10)
        self.data = [self.normal(400, 150) * self.unit for _ in range(self.clients)]
        self.labels = [np.eye(10)[(x @ truth).argmax(axis=1)] for x in self.data]

    def start(self):
        zeros = np.zeros((150, 10), np.float32)
        return [0.05 * self.normal(150, 10).astype(np.float32), zeros, zeros, np.array(0)]

    def train(self, model, client, server_round):
        w, m, v, steps = model
        for rows in np.random.default_rng([client, server_round]).integers(400, size=(3, 32)):
            x, steps = self.data[client][rows], steps + 1
            gradient = x.T @ (softmax(x @ w) - self.labels[client][rows]) / 32
            m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            w = w - 0.02 * m / (1 - 0.9**steps) / (np.sqrt(v / (1 - 0.999**steps)) + 1e-8)
        return [*(x.astype(np.float32) for x in (w, m, v)), np.array(int(steps))]

    def loss(self, model):
        x, labels = np.concatenate(self.data), np.concatenate(self.labels)
        return -np.log(softmax(x @ model[0])[labels > 0]).mean()
