"""Random graphs with named sizes, made through the public API, whose values stay near one."""

import math

import numpy as np

import gradkiln as gk
from gradkiln.frontend.sizes import Size, named, resolve

from support.choices import Choices

NAMES = ("a", "b", "c")
LEAST, MOST = 2, 9
LARGEST = 6000
GROUPS = {
    "unary": 3,
    "binary": 5,
    "dropout": 1,
    "count": 1,
    "merge": 3,
    "reshape": 1.5,
    "transpose": 2,
    "slice": 3,
    "pad": 1.5,
    "join": 2,
    "repeat": 0.7,
    "index": 2,
    "scatter": 1,
    "reduce": 2,
    "order": 1,
    "running": 1.5,
    "softmax": 1,
    "matmul": 4,
    "norm": 2,
    "attention": 2.5,
    "image": 3,
    "derivative": 0.5,
    "custom": 0.4,
    "loop": 1.5,
}


class RaggedGraph(Choices):
    """`graph` works at any sizes from LEAST to MOST. Its first output is a loss."""

    def __init__(self, *seed):
        super().__init__(*seed)
        self.graph = gk.Graph()
        self.names, self.draws, self.groups = NAMES[: self.between(1, 3)], {}, []
        shape = [*map(named, self.names), *(self.between(1, 5) for _ in range(self.between(0, 2)))]
        x = self.input([shape[n] for n in self.random.permutation(len(shape))])
        self.values, read = [x * self.parameter(x.shape)], set()
        shares = np.array(list(GROUPS.values())) / sum(GROUPS.values())
        for group in self.random.choice(list(GROUPS), self.between(4, 16), p=shares):
            x = self.values[-1] if self.chance(0.8) else self.pick(*self.values)
            y = getattr(self, f"_{group}")(self.graph, x) if x.shape else None
            if y is not None and self.most(math.prod(y.shape)) <= LARGEST and len(y.shape) <= 5:
                self.groups.append(str(group))
                self.values.append(y)
                read.add(x)
        terms = [self.graph.mean(x * self.input(x.shape)) for x in self.values if x not in read]
        self.graph.set_outputs([sum(terms[1:], terms[0]), self.pick(*self.values), self.values[-1]])

    def sizes(self):
        return {name: self.between(LEAST, MOST) for name in self.names}

    def feed(self, sizes):
        return {
            name: np.asarray(draw(resolve(self.graph.inputs[name].shape, sizes), sizes))
            for name, draw in self.draws.items()
        }

    def least(self, size):
        return resolve(size, dict.fromkeys(NAMES, LEAST))

    def most(self, size):
        return resolve(size, dict.fromkeys(NAMES, MOST))

    def axis(self, x):
        """Mostly one that varies."""
        varying = [n for n, size in enumerate(x.shape) if isinstance(size, Size)]
        return self.pick(*varying) if varying and self.chance(0.8) else self.between(0, len(x.shape) - 1)

    def size(self):
        return named(self.pick(*self.names)) if self.chance(0.6) else self.between(1, 4)

    def given(self, shape, dtype, draw):
        name = f"x{len(self.draws)}"
        self.draws[name] = lambda shape, sizes: np.asarray(draw(shape, sizes), dtype)
        return self.graph.input(name, list(shape), dtype)

    def input(self, shape):
        """Where an input could not have the shape, a wave over the positions."""
        if all(not isinstance(size, Size) or size in NAMES for size in shape):
            return self.given(shape, "float32", lambda shape, _: self.random.standard_normal(shape))
        g = self.graph
        positions = g.cumsum(g.broadcast_to(g.scalar(1.0), [math.prod(shape)]), 0)
        return g.reshape(g.sin(positions * float(self.random.uniform(0.5, 2))), shape)

    def ids(self, shape, count):
        return self.given(
            shape, "int32", lambda shape, sizes: self.random.integers(resolve(count, sizes), size=shape)
        )

    def parameter(self, shape, fan_in=1):
        shape = [1 if isinstance(size, Size) else size for size in shape]
        values = self.random.standard_normal(shape) / math.sqrt(fan_in)
        return self.graph.parameter(f"w{len(self.graph.parameters)}", shape, init=values)

    def _unary(self, g, x):
        return self.pick(g.tanh, g.gelu, g.sin, lambda x: g.log(x * x + 0.5), lambda x: g.exp(g.sin(x)))(x)

    def _binary(self, g, x):
        shape = [1 if self.chance(0.3) else size for size in x.shape]
        alike = [y for y in (x, *self.values) if y.shape == x.shape]
        y = self.pick(lambda: self.parameter(shape), lambda: self.input(shape), lambda: self.pick(*alike))()
        if self.chance(0.25):
            y = g.mean(y * x, self.axis(x), True)
        chosen = lambda x, y: g.where(self.input(x.shape) > 0, x, y)  # noqa: E731
        return self.pick(g.add, g.mul, g.sub, chosen, lambda x, y: x / (y * y + 1))(x, y)

    def _dropout(self, g, x):
        return g.dropout(x, 0.3) if self.chance(0.6) else x + g.random_uniform(x.shape)

    def _count(self, g, x):
        size = x.shape[self.axis(x)]
        return (
            x
            * g.scalar(self.pick(size, size // 2 + 1, (20 - size) // 3, size % 3 + 1))
            / (g.scalar(size) + 4)
        )

    def _merge(self, g, x):
        n = self.between(0, len(x.shape) - 1)
        merged = g.reshape(x, [*x.shape[:n], math.prod(x.shape[n : n + 2]), *x.shape[n + 2 :]])
        if self.chance(0.4):
            inner = getattr(self, self.pick("_unary", "_binary", "_dropout", "_softmax"))(g, merged)
            return g.reshape(inner, x.shape)
        return merged

    def _reshape(self, g, x):
        if self.chance(0.6):
            return g.reshape(x, [x.shape[n] for n in self.random.permutation(len(x.shape))])
        n, width = self.axis(x), self.between(2, 3)
        padded = g.pad(x, [(0, -size % width if axis == n else 0) for axis, size in enumerate(x.shape)])
        return g.reshape(padded, [*x.shape[:n], padded.shape[n] // width, width, *x.shape[n + 1 :]])

    def _transpose(self, g, x):
        return g.transpose(x, self.random.permutation(len(x.shape)).tolist())

    def _slice(self, g, x):
        n = self.axis(x)
        size = x.shape[n]
        if self.chance(0.15) and isinstance(size, Size) and n == len(x.shape) - 1:
            return x + self.parameter([self.most(size) + 1])[1 : size + 1]
        if self.least(size) < 2:
            return g.slice(x, n, step=-1)
        spans = (1, None, 1), (None, -1, 1), (-1, None, 1), (-2, None, 1), (None, 2, 1), (None, None, -1)
        return g.slice(x, n, *self.pick(*spans, (None, None, 2), (None, None, -2), (size // 2, None, 1)))

    def _pad(self, g, x):
        n = self.axis(x)
        pads = [
            (self.pick(0, 1, self.size()), self.pick(0, 2, self.size())) if axis == n else (0, 0)
            for axis in range(len(x.shape))
        ]
        return g.pad(x, pads, self.pick(0, 0.5))

    def _join(self, g, x):
        n = self.axis(x)
        parts = [x, self.input([*x.shape[:n], self.size(), *x.shape[n + 1 :]]), g.tanh(x)][
            : self.between(2, 3)
        ]
        return g.concat([parts[place] for place in self.random.permutation(len(parts))], n)

    def _repeat(self, g, x):
        if self.chance(0.5):
            return g.broadcast_to(x, [self.size(), *x.shape])
        return g.tile(x, [self.between(1, 2) for _ in x.shape])

    def _index(self, g, x):
        n = self.axis(x)
        ids = self.ids([self.size() for _ in range(self.between(1, 2))], x.shape[n])
        if self.chance(0.3):
            return g.gather(x, g.argsort(self.input(x.shape), n), n)
        return g.take(x, self.pick(ids, -1 - ids), n)

    def _scatter(self, g, x):
        n, count = self.axis(x), self.size()
        ids = self.ids([count], x.shape[n])
        return g.scatter_add(x, ids, g.tanh(g.take(x, self.ids([count], x.shape[n]), n)), n)

    def _reduce(self, g, x):
        axes = sorted({self.axis(x), self.axis(x)})
        if self.chance(0.15):
            return x * g.cos(g.cast(g.argmax(self.input(x.shape), axes[0], True), "float32"))
        return self.pick(g.mean, g.mean, g.max, g.min, g.var)(x, axes, self.chance(0.5))

    def _order(self, g, x):
        n = self.axis(x)
        if self.chance(0.25):
            line = g.sort(self.input([self.size()]))[0]
            return x * g.cos(g.cast(g.searchsorted(line, self.input(x.shape)), "float32"))
        return g.sort(x, n, self.chance(0.5))[0] if self.chance(0.5) else g.topk(x, 1, n)[0]

    def _running(self, g, x):
        n, reverse = self.axis(x), self.chance(0.5)
        return self.pick(
            lambda: g.tanh(g.cumsum(x, n, reverse, self.chance(0.5))),
            lambda: g.cumprod(g.cos(x), n),
            lambda: g.logcumsumexp(x, n),
            lambda: g.linear_recurrence(g.sigmoid(x), x, n, reverse),
        )()

    def _softmax(self, g, x):
        return self.pick(g.softmax, g.log_softmax)(x, self.axis(x))

    def _matmul(self, g, x):
        inner = x.shape[-1]
        if len(x.shape) > 1 and self.chance(0.3):
            turned = g.transpose(g.tanh(x), [*range(len(x.shape) - 2), -1, -2])
            return g.tanh(g.matmul(*self.pick((x, turned), (turned, x))))
        if isinstance(inner, Size):
            return g.tanh(x @ self.input([inner, self.size()]))
        columns = self.pick(1, 3, 8)
        return x @ self.parameter([inner, columns], inner) + self.parameter([columns])

    def _norm(self, g, x):
        if isinstance(x.shape[-1], Size):
            return (x - g.mean(x, -1, True)) * g.rsqrt(g.var(x, -1, True) + 0.1)
        scale, shift = (self.parameter(x.shape[-1:]) for _ in range(2))
        return g.layer_norm(x, scale, shift, eps=0.1)

    def as_four_axes(self, g, x, fixed):
        """With fixed sizes on those axes."""
        x = g.reshape(x, [*x.shape, 1, 1, 1, 1])
        still = [n for n, size in enumerate(x.shape) if not isinstance(size, Size)][: len(fixed)]
        rest = [n for n in range(len(x.shape)) if n not in still]
        x = g.transpose(x, [*still, *rest])
        x = g.reshape(x, [*x.shape[:3], math.prod(x.shape[3:])])
        order = list(range(len(fixed), 4))
        order = [order[n] for n in self.random.permutation(len(order))]
        for n, place in enumerate(fixed):
            order.insert(place, n)
        return g.transpose(x, order)

    def _attention(self, g, x):
        q = self.as_four_axes(g, x, (1, 3))
        k = q * self.parameter(q.shape)
        if self.chance(0.4):
            k = self.input([*q.shape[:2], self.size(), q.shape[3]]) * self.parameter(q.shape[3:])
        keys, options = k.shape[2], {"causal": self.chance(0.4), "window": self.pick(None, None, 2)}
        if self.chance(0.3):
            options["mask"] = self.input([q.shape[0], 1, 1, keys]) > -0.5
        if self.chance(0.3):
            options["bias"] = self.input([self.pick(1, q.shape[2]), keys]) * self.parameter([1])
        if q.shape[3] % 2 == 0 and self.chance(0.5):
            q = g.rope(q)
        return g.attention(q, k, g.tanh(k), dropout=self.pick(0, 0, 0.3), **options)

    def _image(self, g, x):
        x = self.as_four_axes(g, x, (1,))
        channels, stride = x.shape[1], self.between(1, 2)
        return self.pick(
            lambda: g.conv2d(x, self.parameter([3, channels, 3, 3], 4 * channels), stride=stride, padding=1),
            lambda: g.conv_transpose2d(x, self.parameter([channels, 2, 2, 2], channels), stride=stride),
            lambda: g.max_pool_2d(x, 3, stride, 1),
            lambda: g.avg_pool_2d(x, 3, stride, 1),
        )()

    def _derivative(self, g, x):
        y = self.pick(self._binary, self._matmul, self._image)(g, x)
        return g.grad(g.sum(g.sin(self._softmax(g, y) + g.mean(y))), x)

    def _loop(self, g, x):
        """A row of zeros would give NaN, and so would a carry that went on past the end."""
        if len(x.shape) < 2 or isinstance(width := x.shape[-1], Size):
            return None
        weight, bias, dropped = (
            self.parameter([width, width], width),
            self.parameter([width]),
            self.chance(0.2),
        )

        def body(carry, row):
            h, left = carry
            scale = g.rsqrt(g.sum(row[1] * row[1]) * left) if self.chance(0.5) else g.sigmoid(g.mean(h))
            h = g.tanh(h @ weight + row[0] * bias) * scale
            return (h, left - 1), g.dropout(h, 0.5) if dropped else h * g.mean(row[0])

        start = g.broadcast_to(self.parameter([width]), x.shape[1:]) if self.chance(0.5) else g.sin(x[0])
        count = g.sum(g.broadcast_to(g.scalar(1.0), x.shape[:1]))
        (last, _), every = g.scan(body, (start, count), (x, g.cos(x) + 2), self.chance(0.5))
        return self.pick(every, last, every + last)

    def _custom(self, g, x):
        n = self.axis(x)
        return g.custom_gradient(g.tanh, lambda incoming, y, x: incoming * y + g.mean(incoming, n, True))(x)
