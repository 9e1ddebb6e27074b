"""A method for each group of operations. It makes a value from `x`, or gives None if `x` does not suit."""

import math

import numpy as np

from .operands import LARGEST, Operands, size_of

SMOOTH = ("neg", "sin", "cos", "erf", "tanh", "sigmoid", "gelu", "silu", "softplus")
KINKED = ("abs", "relu", "relu", "leaky_relu")
IN_LOOPS = "unary binary dropout reshape transpose slice join index reduce running softmax matmul".split()  # noqa: SIM905


class Operations(Operands):
    def _unary(self, g, x):
        return self.pick(
            *(getattr(g, name) for name in SMOOTH + KINKED),
            lambda x: getattr(g, self.pick("log", "sqrt", "rsqrt", "recip"))(self.positive(x)),
            lambda x: self.positive(g.tanh(x)) ** self.pick(-1, 0.5, 1.5, -0.5),
            lambda x: g.tanh(x) ** self.pick(1, 2, 3),
            lambda x: g.exp(g.sin(x)),
            lambda x: g.gelu(x, approximate="tanh"),
            lambda x: g.clip(x, -0.7, 0.9),
            lambda x: x * g.sigmoid(x),
            lambda x: x * self.pick(1, -1, 0.5, 2) + self.pick(0, 0.25),
            lambda x: 1 - x / 3,
            lambda x: 0.5 * (x + g.stop_gradient(x)),
        )(x)

    def _binary(self, g, x):
        wider = [self.size(4) if n == 1 and self.chance(0.3) else n for n in x.shape]
        y = self.operand(wider)
        a, b = (x, y) if self.chance(0.5) else (y, x)
        divide = lambda a, b: a / self.positive(b)  # noqa: E731
        return self.pick(g.add, g.add, g.add, g.sub, g.mul, g.mul, divide, g.maximum, g.minimum, g.swiglu)(
            a, b
        )

    def _select(self, g, x):
        condition = self.mask(self.narrowed(x.shape)) if self.chance(0.5) else x > self.operand(x.shape)
        if self.chance(0.3):
            return x * g.cast(condition, "float32")
        return g.where(condition, x, self.operand(x.shape) if self.chance(0.7) else 0.5)

    def _dropout(self, g, x):
        return g.dropout(x, self.pick(0.1, 0.5))

    def _reshape(self, g, x):
        return g.reshape(x, self.factors(size_of(x), self.between(1, 4)))

    def _transpose(self, g, x):
        return g.transpose(x, self.random.permutation(len(x.shape)).tolist())

    def _slice(self, g, x):
        if not x.shape:
            return x[None]
        axis = self.axis(x)
        n = x.shape[axis]
        if n % 2 == 0 and self.chance(0.3):
            return self.pick(g.swiglu, g.sub)(*g.split(x, 2, axis))
        if self.chance(0.1):
            return x[self.between(-x.shape[0], x.shape[0] - 1)]
        if self.chance(0.2):
            return g.slice(x, axis, step=self.pick(-1, -2))
        start = self.between(0, n // 2)
        return g.slice(x, axis, start, self.between(max(start + 1, n - 3), n), self.pick(1, 1, 2, 3))

    def _join(self, g, x):
        if not x.shape:
            return None
        if self.chance(0.4):
            pads = [(self.pick(0, 0, 1, 2), self.pick(0, 0, 1, 4)) for _ in x.shape]
            return g.pad(x, pads, self.pick(0, 0.5))
        axis, parts = self.axis(x), [x]
        for _ in range(self.between(1, 2)):
            shape = list(x.shape)
            shape[axis] = self.pick(shape[axis], self.size(8))
            parts.insert(self.between(0, len(parts)), g.broadcast_to(self.operand(shape), shape))
        return g.concat(parts, axis)

    def _repeat(self, g, x):
        if len(x.shape) < 4 and self.chance(0.5):
            return g.broadcast_to(x, [self.size(8), *(self.size(4) if n == 1 else n for n in x.shape)])
        return g.tile(x, [self.pick(1, 1, 2, 3) for _ in x.shape]) if x.shape else None

    def _index(self, g, x):
        if not x.shape:
            return None
        axis = self.axis(x) % len(x.shape)
        n, kind = x.shape[axis], self.between(0, 3)
        count = self.size(LARGEST * n // size_of(x))
        if kind == 0:
            table = self.ranked(x, 2)
            return g.embedding(self.ids(self.factors(count, self.pick(1, 2)), 0, table.shape[0]), table)
        if kind == 1:
            return g.take(x, self.ids([count], -n, n), axis)
        if kind == 2:
            shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
            updates = self.operand(shape) / max(1, count / n)
            return g.scatter_add(x, self.ids([count], 0, n), updates, axis)
        base = self.parameter([*x.shape[:axis], count, *x.shape[axis + 1 :]])
        return g.scatter_add(base, self.ids([n], 0, count), x, axis) / math.sqrt(max(1, n / count))

    def _reduce(self, g, x):
        if not x.shape:
            return None
        axes = {self.axis(x) % len(x.shape) for _ in range(self.pick(1, 1, 2))}
        axis = None if self.chance(0.1) else sorted(axes)
        name, keep = self.pick("sum", "mean", "max", "min", "var"), self.chance(0.65)
        y = getattr(g, name)(x, axis, keep)
        y = y / (size_of(x) / size_of(y)) ** 0.75 if name == "sum" else y
        return self.pick(g.sub, g.mul)(x, y) if keep and self.chance(0.7) else y

    def _order(self, g, x):
        if not x.shape:
            return None
        axis = self.axis(x)
        if self.chance(0.3):
            return g.sort(x, axis, self.chance(0.5))[0]
        return g.topk(x, self.between(1, x.shape[axis]), axis, self.chance(0.5))[0]

    def _scatter(self, g, x):
        if not x.shape:
            return None
        axis = self.axis(x)
        ids = self.ids(x.shape, 0, x.shape[axis])
        if self.chance(0.4):
            return g.gather(x, ids, axis)
        reduce = self.pick(None, "mean", "prod", "amax", "amin")
        return g.scatter(self.parameter(x.shape), ids, g.tanh(x), axis, reduce, self.chance(0.5))

    def _running(self, g, x):
        if not x.shape:
            return None
        if len(x.shape) > 1 and x.shape[0] <= 17 and x.shape[-1] <= 128 and self.chance(0.5):
            return self._loop(g, x)
        axis, kind = self.axis(x), self.between(0, 3)
        if kind == 0:
            return g.cumprod(g.cos(x), axis)
        if kind == 1:
            return self.pick(g.cummax, g.cummin)(x, axis)[0]
        if kind == 2:
            return g.logcumsumexp(x, axis) * 0.25
        return g.linear_recurrence(g.tanh(self.operand(x.shape)) * 0.5, x, axis, self.chance(0.5))

    def _loop(self, g, x):
        outer, width = self.values, x.shape[-1]

        def body(carry, row):
            mixed = carry @ self.parameter([width, width], width) * 0.5 + row
            self.values = [*outer, row, mixed]
            for _ in range(self.between(0, 4)):
                y = getattr(self, f"_{self.pick(*IN_LOOPS)}")(g, self.pick(row, *self.values[len(outer) :]))
                if y is not None and size_of(y) * x.shape[0] <= LARGEST:
                    self.values.append(y)
            y = self.values[-1]
            return g.tanh(mixed + g.mean_all(y) if self.chance(0.5) else mixed), y

        start = g.broadcast_to(self.operand(x.shape[1:]), x.shape[1:])
        last, every = g.scan(body, start, x, self.chance(0.5))
        self.values = outer
        return self.pick(last, every, every + g.mean_all(last))

    def _softmax(self, g, x):
        return self.pick(g.softmax, g.log_softmax)(x, self.pick(-1, self.axis(x))) if x.shape else None

    def _matmul(self, g, x):
        x = x if x.shape else x[None]
        k, kind = x.shape[-1], self.between(0, 7)
        n = self.pick(k if k <= 200 else 1, self.size(LARGEST // max(k, size_of(x) // k)))
        batch = self.narrowed(x.shape[:-2]) if self.chance(0.3) else []
        if size_of(x) * n > 200 * LARGEST or math.prod(batch) * k * n > 2 * LARGEST:
            return None
        if kind == 0:
            return g.matmul_bt(x, self.parameter([*batch, n, k], k))
        if kind == 1 and len(x.shape) > 1:
            other = g.broadcast_to(self.operand(x.shape), x.shape)
            product, k = self.pick((g.matmul_bt, k), (g.matmul_at, x.shape[-2]))
            return product(g.tanh(x), other) / k**0.75
        if kind == 2:
            return g.swiglu(x @ self.parameter([k, n], k), x @ self.parameter([k, n], k))
        if kind == 3 and len(x.shape) > 1:
            return self.parameter([self.size(16), x.shape[-2]], x.shape[-2]) @ x
        if kind == 4 and self.chance(0.3):
            return x @ self.parameter([k], k)
        if kind == 7:
            return self._grouped_product(g, x, n)
        y = x @ self.parameter([*batch, k, n], k)
        return g.bias_add(y, self.parameter([n])) if self.chance(0.5) else y

    def _grouped_product(self, g, x, n):
        k, rows = x.shape[-1], math.prod(x.shape[:-1])
        count = self.size(min(9, LARGEST // (k * n)))

        def uneven(shape):
            return self.random.multinomial(rows, self.random.dirichlet(np.full(shape, 0.5)))

        sizes = (
            g.constant(uneven(count), "int32") if self.chance(0.2) else self.input([count], "int32", uneven)
        )
        y = g.grouped_matmul(g.reshape(x, [rows, k]), self.parameter([count, k, n], k), sizes)
        return g.reshape(y, [*x.shape[:-1], n])

    def _norm(self, g, x):
        if len(x.shape) < 2:
            return None
        kind, eps = self.between(0, 3), 0.05
        width = x.shape[-1 if kind < 2 else 1]
        weight, bias = (self.parameter([width]) if self.chance(0.7) else None for _ in range(2))
        if kind < 2:
            return g.layer_norm(x, weight, bias, eps) if kind else g.rms_norm(x, weight, eps)
        if kind == 2 or size_of(x) == width:
            return g.group_norm(x, self.divisor(width), weight, bias, eps)
        running = [g.parameter(f"running{len(g.parameters)}", [width], start, False) for start in (0, 1)]
        return g.batch_norm(x, weight, bias, *running, eps=eps)

    def _attention(self, g, x):
        q = self.ranked(x, 4)
        batch, heads, queries, dim = q.shape
        keys = self.pick(queries, self.size())
        if dim > 128 or batch * heads * keys * max(queries, dim) > 2 * LARGEST:
            return None
        shape = [batch, self.divisor(heads), keys, dim]
        if tuple(shape) == tuple(q.shape) and self.chance(0.6):
            q, k, v = (q @ self.parameter([dim, dim], dim) for _ in range(3))
        else:
            k, v = (g.broadcast_to(self.operand(shape), shape) for _ in range(2))
        if dim % 2 == 0 and self.chance(0.5):
            q, k = g.rope(q, offset=self.pick(0, 3)), g.rope(k)
        return g.attention(
            q,
            k,
            v,
            causal=self.chance(0.5),
            window=self.between(1, keys) if self.chance(0.25) else None,
            mask=self.mask(self.narrowed([batch, heads, queries, keys])) if self.chance(0.3) else None,
        )

    def _convolution(self, g, x):
        x = self.ranked(x, 3 if self.chance(0.15) else 4)
        channels, sides = x.shape[1], x.shape[2:]
        groups = self.divisor(channels) if self.chance(0.3) else 1
        out = groups * self.size(LARGEST * channels // size_of(x) // groups)
        stride, dilation = ([self.pick(1, 1, 1, 2) for _ in sides] for _ in range(2))
        window, padding = [self.pick(1, 2, 3, 3) for _ in sides], [self.pick(0, 1, 1, 2) for _ in sides]
        fan_in = channels // groups * math.prod(window)
        spans = [d * (k - 1) + 1 for d, k in zip(dilation, window, strict=True)]
        padding = [max(p, (span - n + 1) // 2) for p, span, n in zip(padding, spans, sides, strict=True)]
        if out * fan_in > LARGEST:
            return None
        if len(sides) == 2 and self.chance(0.2):
            w = self.parameter([channels, out // groups, *window], fan_in)
            padding = [min(p, (k - 1) // 2) for p, k in zip(padding, window, strict=True)]
            extra = [self.between(0, s - 1) for s in stride]
            return g.conv_transpose2d(x, w, stride, padding, extra, groups, dilation)
        w = self.parameter([out, channels // groups, *window], fan_in)
        if len(sides) == 1:
            return g.conv1d(x, w, stride[0], padding[0], dilation[0], groups)
        return g.conv2d(x, w, stride, padding, dilation, groups)

    def _pool(self, g, x):
        x, kind = self.ranked(x, 4), self.between(0, 5)
        if kind < 2:
            return g.upsample_2x(x) if kind else g.global_avg_pool(x, self.chance(0.5))
        window = [min(n, self.pick(2, 3)) for n in x.shape[2:]]
        padding = [self.between(0, k // 2) for k in window]
        return self.pick(g.max_pool_2d, g.avg_pool_2d)(x, window, self.pick(None, 1, 2), padding)

    def _derivative(self, g, x):
        if "attention" in self.groups or "derivative" in self.groups or len(self.groups) > 8:
            return None
        return g.tanh(g.grad(g.sum_all(g.sin(x)), self.values[1]))
