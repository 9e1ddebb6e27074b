"""What a random graph's operations are given: sizes, new leaves and earlier values."""

import math

import numpy as np

import gradkiln as gk

from support.choices import Choices

SIZES = (1, 1, 2, 3, 3, 4, 4, 5, 7, 8, 9, 12, 13, 16, 17, 32)
LARGEST = 30_000


def size_of(x):
    return math.prod(x.shape)


class Operands(Choices):
    def __init__(self, *seed):
        super().__init__(*seed)
        self.graph, self.weights, self.values = gk.Graph(), [], []
        self.feeds = [{} for _ in range(self.pick(1, 2, 2))]

    def size(self, most=200):
        size = self.pick(64, 128, self.between(64, 200)) if self.chance(0.12) else self.pick(*SIZES)
        return size if size <= most else self.between(1, max(1, min(most, 8)))

    def shape(self):
        shape = []
        for _ in range(self.pick(1, 2, 2, 2, 3, 3, 4, 4)):
            shape.insert(self.between(0, len(shape)), self.size(LARGEST // 2 // math.prod(shape)))
        return shape

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        return [1 if self.chance(0.25) else n for n in shape[self.pick(0, self.between(0, len(shape))) :]]

    def axis(self, x):
        return self.between(-len(x.shape), len(x.shape) - 1) if x.shape else None

    def divisor(self, n):
        return self.pick(*(d for d in range(1, n + 1) if n % d == 0))

    def recent(self):
        return self.values[-1] if self.chance(0.75) else self.pick(*self.values)

    def input(self, shape, dtype="float32", draw=None):
        name = f"x{len(self.feeds[0])}"
        for feed in self.feeds:
            feed[name] = np.asarray((draw or self.random.standard_normal)(tuple(shape)), dtype)
        return self.graph.input(name, list(shape), dtype)

    def ids(self, shape, low, high):
        if self.chance(0.25):
            return self.graph.constant(self.random.integers(low, high, shape), "int32")
        if self.chance(0.1):
            return self.graph.random_int(low, high, shape)
        return self.input(shape, "int32", lambda shape: self.random.integers(low, high, shape))

    def mask(self, shape):
        return self.input(shape, "bool", lambda shape: self.random.random(shape) < 0.7)

    def parameter(self, shape, fan_in=1):
        """Often one that is in use already."""
        tied = [w for w, fan in self.weights if tuple(w.shape) == tuple(shape) and fan >= fan_in]
        if tied and self.chance(0.4):
            return self.pick(*tied)
        init = self.random.standard_normal(shape) / math.sqrt(fan_in)
        trainable = not self.weights or self.chance(0.93)
        self.weights.append((self.graph.parameter(f"w{len(self.weights)}", shape, init, trainable), fan_in))
        return self.weights[-1][0]

    def operand(self, shape):
        """An earlier value, or else a new leaf, that broadcasts to `shape`."""
        fits = [
            y
            for y in self.values[:-1]
            if len(y.shape) <= len(shape)
            and all(a in (1, b) for a, b in zip(y.shape[::-1], shape[::-1], strict=False))
        ]
        if fits and self.chance(0.6):
            return self.pick(*fits)
        shape, kind = self.narrowed(shape), self.between(0, 9)
        if kind == 0:
            return self.graph.constant(np.asarray(self.random.standard_normal(shape), "float32"))
        if kind == 1:
            return self.pick(self.graph.random_normal, self.graph.random_uniform)(shape)
        return self.input(shape) if kind < 4 else self.parameter(shape)

    def ranked(self, x, rank):
        """`x`, reshaped if it has another rank."""
        return x if len(x.shape) == rank else self.graph.reshape(x, self.factors(size_of(x), rank))

    def factors(self, n, rank):
        shape, prime = [1] * rank, 2
        while n > 1:
            while n % prime:
                prime += 1
            shape[self.between(0, rank - 1)] *= prime
            n //= prime
        return shape

    def positive(self, x):
        return self.pick(self.graph.softplus, self.graph.sigmoid, lambda x: x * x)(x) + 0.5
