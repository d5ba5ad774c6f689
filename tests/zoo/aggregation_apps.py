"""Apps whose server combines the replies in a way of its own."""

import numpy as np

from zoo import App, softmax


class Perceptron:
    """``step`` turns the clients' updates of one layer into the server's."""

    def setup(self):
        truth = self.normal(60, 10)
        self.data = self.normal(self.clients, 400, 60)
        self.labels = np.eye(10)[(self.data @ truth).argmax(axis=2)]

    def start(self):
        return [(self.normal(*shape) / 8).astype(np.float32) for shape in ((60, 120), (120, 10))]

    def train(self, model, client, _):
        (first, second), x = model, self.data[client]
        for _ in range(5):
            hidden = np.maximum(x @ first, 0)
            slope = 0.2 * (softmax(hidden @ second) - self.labels[client]) / len(x)
            first = first - x.T @ (slope @ second.T * (hidden > 0))
            second = second - hidden.T @ slope
        return [first.astype(np.float32), second.astype(np.float32)]

    def combine(self, model, replies):
        layers = zip(model, zip(*replies, strict=True), strict=True)
        return [(x + self.step(np.array(found) - x)).astype(np.float32) for x, found in layers]

    def loss(self, model):
        x, labels = np.concatenate(self.data), np.concatenate(self.labels)
        return -np.log(softmax(np.maximum(x @ model[0], 0) @ model[1])[labels > 0]).mean()


class MajorityVote(Perceptron, App):
    saving = 3.2

    def step(self, updates):
        return 0.005 * np.sign(np.sign(updates).sum(axis=0))


class Normalised(Perceptron, App):
    saving = 3.0

    def step(self, updates):
        return 0.4 * np.mean([u / np.linalg.norm(u) for u in updates], axis=0)


class OwnClipping(Perceptron, App):
    """No true update is clipped for long, but one that rounding has lengthened would be."""

    saving = 3.0

    def step(self, updates):
        return np.mean([u * min(1, 0.3 / np.linalg.norm(u)) for u in updates], axis=0)


class OwnMomentum(Perceptron, App):
    """This is a mean, with weights of its own, so it may declare that."""

    saving = 30
    aggregation = "mean"

    def setup(self):
        super().setup()
        self.velocity = {}

    def step(self, updates):
        before = self.velocity.get(updates.shape, 0)
        self.velocity[updates.shape] = 0.7 * before + np.average(updates, 0, [1, 2, 3, 4])
        return self.velocity[updates.shape] / 2


class OwnMedian(App):
    """A median of coarsely rounded updates is nearly always zero."""

    saving = 3.1
    clients, rounds, tolerance = 7, 40, 0.03

    def setup(self):
        self.goals = self.normal(200, 200) + self.normal(self.clients, 200, 200) / 2

    def start(self):
        return [self.normal(200, 200).astype(np.float32)]

    def train(self, model, client, _):
        return [(model[0] + 0.02 * np.tanh(self.goals[client] - model[0])).astype(np.float32)]

    def combine(self, _, replies):
        return [np.median([reply[0] for reply in replies], axis=0)]

    def loss(self, model):
        return np.square(model[0] - self.goals).mean()
