"""Apps that pack unlike things into one array."""

import numpy as np

from zoo import App, softmax


class Gaussians:
    """Running means and variances of like size, of which a few variances are small."""

    rounds, is_relative = 25, True

    def setup(self):
        self.means, self.variances = self.normal(2, 30, 100)
        self.variances = self.variances**2 + 1e-4

    def start(self):
        return [self.pack(self.means + self.normal(30, 100) / 2, 1.5 * self.variances)]

    def train(self, model, client, server_round):
        noise = np.random.default_rng([client, server_round]).standard_normal((20, 30, 100))
        x = self.means + np.sqrt(self.variances) * noise
        return [0.8 * model[0] + 0.2 * self.pack(x.mean(axis=0), x.var(axis=0, ddof=1))]

    def loss(self, model):
        means, variances = self.unpack(model[0])
        assert variances.min() > 0
        ratios = self.variances / variances
        return (ratios - np.log(ratios) + (means - self.means) ** 2 / variances).mean()


class EndToEnd(Gaussians, App):
    saving = 3.0

    def pack(self, *parts):
        return np.ravel(parts).astype(np.float32)

    def unpack(self, x):
        return x.reshape(2, 30, 100)


class SideBySide(Gaussians, App):
    saving = 2.9

    def pack(self, *parts):
        return np.stack(parts, axis=-1).astype(np.float32)

    def unpack(self, x):
        return x[..., 0], x[..., 1]


class FlatAdam(App):
    """The weights and Adam's second moment are one vector, whose second half starts at zero."""

    saving = 3.0

    def setup(self):
        truth = self.normal(300, 10)
        self.data = [self.normal(400, 300) for _ in range(self.clients)]
        self.labels = [np.eye(10)[(x @ truth).argmax(axis=1)] for x in self.data]

    def start(self):
        return [np.append(0.2 * self.normal(3000), np.zeros(3000)).astype(np.float32)]

    def train(self, model, client, _):
        (w, v), x = model[0].reshape(2, 300, 10), self.data[client]
        assert v.min() > 0 or not v.any()
        gradient = x.T @ (softmax(x @ w) - self.labels[client]) / len(x)
        v = 0.9 * v + 0.1 * gradient**2
        return [np.ravel([w - 0.01 * gradient / np.sqrt(v), v]).astype(np.float32)]

    def loss(self, model):
        x, labels = np.concatenate(self.data), np.concatenate(self.labels)
        return -np.log(softmax(x @ model[0][:3000].reshape(300, 10))[labels > 0]).mean()
