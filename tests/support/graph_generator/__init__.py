"""Random graphs, made through the public API, whose values stay near one and inside each domain."""

import math

import numpy as np

import gradkiln as gk

from .operands import LARGEST, size_of
from .operations import Operations

GROUPS = {
    "unary": 5,
    "binary": 6,
    "select": 1,
    "dropout": 1,
    "reshape": 2,
    "transpose": 2,
    "slice": 2,
    "join": 2,
    "repeat": 1,
    "index": 2,
    "reduce": 3,
    "order": 1,
    "scatter": 0.7,
    "running": 1,
    "softmax": 1,
    "matmul": 5,
    "norm": 2,
    "attention": 1,
    "convolution": 2,
    "pool": 1,
    "derivative": 0.3,
}


class RandomGraph(Operations):
    """`graph`, the `feeds` of each step and the `keywords` of its Session. `groups` lists what it drew."""

    def __init__(self, *seed):
        super().__init__(*seed)
        self.groups, self.read = [], set()
        self.values.append(self.input(self.shape()))
        self.values.append(self.values[0] * self.parameter(self.narrowed(self.values[0].shape)))
        shares = np.array(list(GROUPS.values())) / sum(GROUPS.values())
        count = self.between(5, 25)
        while len(self.groups) < count:
            group, x = str(self.random.choice(list(GROUPS), p=shares)), self.recent()
            y = getattr(self, f"_{group}")(self.graph, x)
            if y is not None and y is not x and size_of(y) <= LARGEST:
                self.groups.append(group)
                self.values.append(y)
                self.read.add(id(x))
        ends = [x for x in self.values[1:] if id(x) not in self.read]
        terms = [self.loss(self.graph, x) for x in ends[-3:]]
        shown = [self.pick(*self.values) for _ in range(self.between(0, 2))] + ends[:-3]
        if self.chance(0.15):
            x = self.pick(*self.values)
            shown.append(self.graph.argmax(x, self.axis(x)) if self.chance(0.5) else x > 0.1)
        self.graph.set_outputs([sum(terms[1:], terms[0]), *shown])
        self.keywords = {"optimizer": self.optimizer(), "seed": self.between(0, 1000)}
        if self.chance(0.15):
            self.keywords["ema_decay"] = 0.5

    def optimizer(self):
        # A large epsilon, or a gradient of zero would make a whole step out of its rounding error.
        decay, make = self.pick(0, 0.1), gk.Optimizer
        return self.pick(
            make.sgd(0.1),
            make.sgd(0.1, 0.9, self.chance(0.5), decay),
            make.adam(0.02, epsilon=0.02, weight_decay=decay),
            make.adamw(0.02, epsilon=0.02, weight_decay=0.1),
            make.rmsprop(0.02, 0.9, 0.02, decay, self.pick(0, 0.5), self.chance(0.5)),
            make.adagrad(0.02, 0.1, decay, 0.02),
        )

    def loss(self, g, x):
        kind, scale = self.between(0, 7), math.sqrt(size_of(x))
        if kind < 2 and x.shape:
            classes = x.shape[-1]
            options = {"label_smoothing": self.pick(0, 0.1)}
            if self.chance(0.3):
                options["weight"] = self.random.uniform(0.5, 2, classes)
            if self.chance(0.3):
                labels = g.softmax(self.input(x.shape))
            else:
                labels = self.ids(x.shape[:-1], 0, classes)
                options["ignore_index"] = 0 if size_of(x) > 8 * classes > 8 else -100
            return g.cross_entropy_loss(x, labels, **options)
        if kind == 2:
            return self.pick(g.mse_loss, g.l1_loss)(x, self.input(x.shape))
        if kind == 3:
            target = self.input(x.shape, draw=self.random.random)
            if self.chance(0.5):
                return g.bce_loss(g.sigmoid(2 * g.tanh(x)), target)
            return g.bce_with_logits_loss(x, target, reduction="sum") / scale
        return g.mean_all(x * x) if kind == 4 else g.sum_all(x * self.input(x.shape)) / scale
