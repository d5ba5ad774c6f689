"""The zoo's apps."""

import numpy as np

from zoo import App, mean, softmax


class KMeans(App):
    """Features are in their own units, and some lie far from zero."""

    saving = 2.4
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

    saving = 2.6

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
    saving = 2.3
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

    saving = 4.0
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

    saving = 14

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

    saving = 2.3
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

    saving = 7.4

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


class CoxRegression(App):
    """Diagonal Newton steps on each hospital's partial likelihood. Hospitals differ in size."""

    saving = 4.1
    tolerance = 0.002

    def setup(self):
        self.unit, truth = 10 ** self.rng.uniform(-1, 3, 700), self.normal(700) / 26
        self.data = []
        for client in range(self.clients):
            z = self.normal(self.weight(client), 700)
            order = np.argsort(-self.rng.exponential(np.exp(-z @ truth)))
            self.data.append((z[order] * self.unit, self.rng.random(len(z)) < 0.7))

    def weight(self, client):
        return 300 * (1 + client)

    def start(self):
        return [np.zeros(700)]

    def train(self, model, client, _):
        x, died = self.data[client]
        risks = np.exp(x @ model[0])
        expected = risks * np.cumsum((died / np.cumsum(risks))[::-1])[::-1]
        return [model[0] + 0.3 * x.T @ (died - expected) / (expected @ x**2)]

    def loss(self, model):
        scores = [(x @ model[0], died) for x, died in self.data]
        return sum((np.log(np.cumsum(np.exp(s))) - s)[died].sum() for s, died in scores)


class Pca(App):
    """Subspace iteration. A reply is a product with the covariance, a million times the basis."""

    saving = 1.9
    tolerance = 0.001

    def setup(self):
        mixing = self.normal(200, 200) * 100 / np.arange(1, 201)[:, None] ** 0.7
        data = [self.normal(300, 200) @ mixing for _ in range(self.clients)]
        self.covariances = [x.T @ x / len(x) for x in data]

    def start(self):
        return [np.linalg.qr(self.normal(200, 10))[0]]

    def train(self, model, client, _):
        return [self.covariances[client] @ model[0]]

    def combine(self, model, replies):
        return [np.linalg.qr(mean(replies)[0])[0]]

    def loss(self, model):
        covariance, basis = sum(self.covariances), model[0]
        residual = np.eye(200) - basis @ basis.T
        return np.trace(residual @ covariance @ residual)


class MatrixFactorisation(App):
    """Users' factors stay on the client, which has ratings for only a third of the items."""

    saving = 18
    rounds = 25

    def setup(self):
        items = self.normal(400, 12)
        self.ratings = [self.normal(80, 12) @ items.T for _ in range(self.clients)]
        self.rated = [np.flatnonzero(self.rng.random(380) < 1 / 3) for _ in range(self.clients)]
        self.first = 0.1 * self.normal(400, 12).astype(np.float32)

    def start(self):
        return [self.first]

    def residual(self, items, client):
        known, ratings = items[self.rated[client]], self.ratings[client][:, self.rated[client]]
        users = np.linalg.solve(known.T @ known + 0.01 * np.eye(12), known.T @ ratings.T).T
        return users, ratings - users @ known.T

    def train(self, model, client, _):
        items = model[0].copy()
        users, residual = self.residual(items, client)
        items[self.rated[client]] += residual.T @ users / np.linalg.norm(users, 2) ** 2
        return [items]

    def loss(self, model):
        np.testing.assert_allclose(model[0][380:], self.first[380:], atol=0.01)
        return sum(np.square(self.residual(model[0], c)[1]).sum() for c in range(self.clients))


class FedNova(App):
    """Clients take unequal numbers of steps, and reply with their mean gradient and that number."""

    saving = 12
    rounds, tolerance, aggregation = 30, 0.002, "changes"

    def setup(self):
        truth = self.normal(120, 12)
        self.data = [self.normal(300, 120) + self.normal(120) / 4 for _ in range(self.clients)]
        self.labels = [np.eye(12)[(x @ truth).argmax(axis=1)] for x in self.data]

    def start(self):
        return [0.05 * self.normal(120, 12).astype(np.float32), np.zeros(1, np.float32)]

    def train(self, model, client, _):
        w, x, steps = model[0], self.data[client], 1 + 3 * client
        for _ in range(steps):
            w = w - 0.2 * x.T @ (softmax(x @ w) - self.labels[client]) / len(x)
        return [((model[0] - w) / steps).astype(np.float32), np.float32([steps])]

    def combine(self, model, replies):
        gradient, steps = mean(replies)
        return [model[0] - steps * gradient, model[1]]

    def loss(self, model):
        x, labels = np.concatenate(self.data), np.concatenate(self.labels)
        return -np.log(softmax(x @ model[0])[labels > 0]).mean()


class TopicModel(App):
    """Expected counts of words in topics, which span many decades, and which the server adds."""

    saving = 2.4
    rounds, tolerance = 15, 0.005

    def setup(self):
        topics = self.rng.dirichlet(3 / np.arange(1, 501) ** 0.8, 6)
        shares = [self.rng.dirichlet([0.2] * 6, 60) for _ in range(self.clients)]
        self.data = [self.rng.poisson(300 * each @ topics) for each in shares]

    def start(self):
        return [self.rng.gamma(100, 0.01, (6, 500))]

    def fit(self, counts, words):
        topics, shares = counts / counts.sum(axis=1, keepdims=True), np.full((len(words), 6), 1 / 6)
        for _ in range(15):
            shares *= words / (shares @ topics) @ topics.T / words.sum(axis=1, keepdims=True)
        return shares, topics

    def train(self, model, client, _):
        shares, topics = self.fit(model[0], words := self.data[client])
        return [topics * (shares.T @ (words / (shares @ topics)))]

    def combine(self, model, replies):
        return [0.01 + self.clients * mean(replies)[0]]

    def loss(self, model):
        words = np.concatenate(self.data)
        return -(words * np.log(np.matmul(*self.fit(model[0], words)))).sum()


class QLearning(App):
    """The values are negative and near each other, and only their differences choose actions."""

    saving = 1.7
    rounds, tolerance = 25, 0.01

    def setup(self):
        self.costs, self.next = 5 + self.rng.random((300, 6)), self.rng.integers(300, size=(300, 6))

    def start(self):
        return [np.zeros((300, 6), np.float32)]

    def weight(self, client):
        return 2**client

    def train(self, model, client, server_round):
        q, rng = model[0], np.random.default_rng([client, server_round])
        for _ in range(8):
            target = 0.95 * q.max(axis=1)[self.next] - self.costs
            q = np.where(rng.random(q.shape) < 0.5, target, q).astype(np.float32)
        return [q]

    def loss(self, model):
        chosen, cost = (np.arange(300), model[0].argmax(axis=1)), np.zeros(300)
        for _ in range(200):
            cost = self.costs[chosen] + 0.95 * cost[self.next[chosen]]
        return cost.mean()


class AdmmLasso(App):
    """Duals stay on the clients. The server thresholds, so its model is sparse and no reply is."""

    saving = 3.7
    rounds, tolerance = 40, 0.0005

    def setup(self):
        truth = self.normal(150, 10) * (self.rng.random((150, 10)) < 0.1)
        self.data = [self.normal(100, 150) / 10 for _ in range(self.clients)]
        self.targets = [x @ truth + self.normal(100, 10) / 50 for x in self.data]
        self.inverses = [np.linalg.inv(x.T @ x + np.eye(150)) for x in self.data]
        self.last = np.zeros((self.clients, 150, 10))

    def start(self):
        return [np.zeros((150, 10))]

    def train(self, model, client, _):
        dual = self.last[client] - model[0]
        fitted = self.data[client].T @ self.targets[client]
        self.last[client] = self.inverses[client] @ (fitted + model[0] - dual) + dual
        return [self.last[client]]

    def combine(self, model, replies):
        (z,) = mean(replies)
        return [np.sign(z) * np.maximum(abs(z) - 0.1 / self.clients, 0)]

    def loss(self, model):
        assert np.mean(model[0] == 0) > 0.8
        pairs = zip(self.data, self.targets, strict=True)
        return (
            sum(np.square(x @ model[0] - y).sum() / 2 for x, y in pairs) + 0.1 * abs(model[0]).sum()
        )
