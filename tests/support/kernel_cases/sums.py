"""Reductions and scatters."""

import numpy as np

from .pieces import INF, NAN, integers, normal, one, softmax, swapped
from support.kernels import case


def reduction():
    def three(axes):
        return lambda b, x: [b.emit(op, x, axes=axes) for op in ("sum", "max", "min")]

    sweeps = [((1,), (0,)), ((1, 7), (0,)), ((37,), (0,)), ((5, 3), (1,)), ((33, 10), (1,)), ((7, 131), (1,))]
    sweeps += [((131, 7), (0,)), ((64, 256), (0,)), ((300, 257), (1,)), ((257, 300), (0,)), ((3, 4099), (1,))]
    sweeps += [((3, 5, 7, 9), axes) for axes in [(1,), (0, 2), (1, 3), (0, 2, 3), (2, 3), (0, 1, 2, 3)]]
    for shape, axes in sweeps:
        yield case(f"{shape}-over-{axes}", three(axes), shape)
    holed = normal(19, 37)
    holed[0, 0] = holed[5, 36] = holed[18, 17] = NAN
    holed[7], holed[9, 3] = -INF, INF
    for axis in (0, 1):
        yield case(f"nan-over-{axis}", three((axis,)), holed)
        yield case(f"int-over-{axis}", three((axis,)), integers(-99, 99, 21, 35))
        yield case(f"negative-over-{axis}", three((axis,)), -1 - abs(normal(5, 19)))
    yield case("long-sum", one("sum", axes=(0,)), np.full(40000, 0.1, "float32"), atol=0)
    yield case("long-columns", one("sum", axes=(0,)), np.full((20000, 3), 0.1, "float32"), atol=0)
    for shape, axes in [((32, 10), (1,)), ((5, 1), (1,)), ((3, 1031), (1,)), ((4, 9, 21), (1,))]:
        yield case(f"softmax-{shape}", softmax(axes), 5 * normal(*shape))
    for shape, axes in [((37, 10), (1,)), ((3, 20011), (1,)), ((3, 301, 20), (1,)), ((2, 70, 3, 6), (1, 3))]:
        yield case(f"softmax-in-place-{shape}", softmax(axes), 5 * normal(*shape), overwrites={0: 0})

    def norm(axes):
        def build(b, x, weight):
            share = b.emit("sum", x, axes=axes).type.size / x.type.size
            centred = x - b.emit("sum", x, axes=axes) * share
            scale = b.emit("rsqrt", b.emit("sum", centred * centred, axes=axes) * share + 1e-5)
            return [centred * scale * weight, scale]

        return build

    yield case("layer-norm", norm((2,)), (3, 7, 96), (96,))
    yield case("batch-norm", norm((0, 2, 3)), (4, 5, 7, 7), (5, 1, 1))

    def loss(b, x, y, scale):
        error = x - y
        return [b.reshape(b.emit("sum", error * error, axes=(0, 1)), ()) * scale, error * 2.0, scale + 1.0]

    yield case("loss-and-gradient", loss, (64, 83), (64, 83), ())

    def bias_step(b, g, bias):
        return bias - 0.1 * b.reshape(b.emit("sum", g, axes=(0,)), bias.shape)

    def beside(b, x, w):
        return [w - x * b.emit("sum", x, axes=(1,)), w * 2.0]

    yield case("full-update", beside, (70, 67), (70, 67), overwrites={0: 1})
    yield case("bias-update", bias_step, (32, 75), (75,), overwrites={0: 1})

    def argmax(b, x):
        at_top = b.emit("equal", x, b.emit("max", x, axes=(1,)))
        return b.emit("min", b.emit("where", at_top, b.emit("iota", shape=x.shape[1:]), 99), axes=(1,))

    yield case("argmax", argmax, (9, 23))
    yield case("of-transpose", lambda b, x: b.emit("sum", swapped(b, x), axes=(1,)), (45, 29))

    def pool(b, x):
        seen = b.emit("windows", x, window=(3, 3), stride=(2, 2), padding=(1, 1), fill=-INF)
        return b.emit("max", seen, axes=(4, 5))

    def unpool(b, g):
        return b.emit("sum", b.emit("overlaps", g, size=(9, 37), stride=(2, 2), padding=(1, 1)), axes=(4, 5))

    yield case("max-pool", pool, (2, 3, 9, 37))

    def winners(b, x):
        seen = b.emit("windows", x, window=(2, 2), stride=(2, 2), padding=(0, 0), fill=-INF)
        top = b.emit("max", seen, axes=(4, 5))
        return [top, b.emit("equal", seen, top)]

    yield case("pool-with-winners", winners, (2, 3, 14, 28))
    yield case("pool-gradient", unpool, (2, 3, 5, 19, 3, 3))


def scatter():
    wild = np.int32([3, 3, -1, 0, 7, 3, 2**31 - 1, 6, -(2**31)])
    yield case("rows", one("scatter_add", axis=0), (7, 21), wild, (9, 21))
    yield case("columns", one("scatter_add", axis=1), (5, 7), wild, (5, 9))
    yield case("middle", one("scatter_add", axis=1), (3, 5, 4), integers(-1, 6, 2, 7), (3, 2, 7, 4))
    yield case("flat", one("scatter_add", axis=0), (1,), integers(0, 2, 33), (33,))
    yield case("one-id", one("scatter_add", axis=0), (4, 3), np.array(2, "int32"), (3,))
    yield case("many", one("scatter_add", axis=0), (1031, 96), integers(0, 1031, 8, 75), (8, 75, 96))

    def update(b, table, ids, g):
        gradient = b.emit("scatter_add", b.full(0, table.shape), ids + 1, g * 2.0, axis=0)
        return [table - 0.1 * gradient, gradient]

    yield case("update", update, (65, 40), integers(-2, 65, 4, 50), (4, 50, 40), overwrites={0: 0})
