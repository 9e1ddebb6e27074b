"""Kernels with no anchor: arithmetic on elements, and their movement."""

import numpy as np

from gradkiln.ir.ops import words

from .pieces import INF, NAN, each_of, integers, normal, one, swapped
from support.kernels import case

SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2, 3, 1e-20, -1e-20, 1e-4, 20, -20, 100, -100, INF, -INF, NAN])
UNARY = ["neg", "abs", "sign", "exp", "log", "log1p", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "relu"]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "greater", "less", "equal"]


def pointwise():
    spread = np.concatenate([SPECIAL, 3 * normal(50)])
    for op in UNARY:
        yield case(op, one(op), spread, atol=0)
    yield case("sin-cos", each_of("sin", "cos"), np.append(4 * normal(67), np.float32([0, INF, NAN])))
    yield case("binary", each_of(*BINARY), SPECIAL[:, None], SPECIAL[None].copy(), atol=0)
    rarer = each_of("expm1", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh")
    yield case("rarer", rarer, spread, atol=0)
    halves = np.concatenate([spread, np.float32([1.5, 2.5, -0.5, -3.5, 2**23 - 0.5, 3e30])])
    yield case("rounding", each_of("floor", "round"), halves, rtol=0, atol=0)
    yield case("atan2", one("atan2"), spread[:, None], spread[None].copy(), atol=0)
    wide = np.concatenate([spread, np.geomspace(1e-25, 3e38, 90, dtype="float32")])
    yield case("fmod", one("fmod"), wide[:, None], wide[None].copy(), rtol=0, atol=0)
    bases, powers = np.float32([0, 1, -1, 0.5, -2, 3, INF, NAN]), np.float32([0, 1, 2, 3, -1, -2, 0.5, NAN])
    yield case("pow", one("pow"), bases[:, None], powers[None], atol=0)
    whole = ["add", "sub", "mul", "maximum", "minimum", "greater", "less", "equal"]
    yield case("int-binary", each_of(*whole), integers(-9, 9, 5, 7), integers(-9, 9, 7))
    yield case("int-unary", each_of("neg", "abs"), integers(-9, 9, 19))
    yield case("int-divide", each_of("quotient", "remainder"), integers(0, 999, 37), integers(1, 9, 37))

    def logic(b, p, q, x):
        return [b.emit("and", p, q), b.emit("or", p, q), b.emit("not", p), b.emit("where", q, x, NAN)]

    yield case("logic", logic, normal(3, 11) > 0, normal(11) > 0, (3, 11))

    def casts(b, *xs):
        kinds = ("float32", "int32", "bool")
        return [b.emit("cast", x, dtype=dtype) for x in xs for dtype in kinds if dtype != x.dtype]

    yield case("cast", casts, np.float32([0, -0.0, 0.5, -1.9, 7.9]), integers(-2, 3, 5), normal(5) > 0)

    def literals(b, x):
        return [
            x * 0.123456789,
            x + 16777215.0,
            b.emit("maximum", x, -INF),
            b.emit("minimum", x * 1e-30, INF),
        ]

    yield case("literals", literals, (9,), rtol=2e-7, atol=0)
    yield case("generators", lambda b: [b.emit("iota", shape=(5, 7)), b.full(2.5, (35,))])

    def on_words(op):
        return lambda b, x, y: [b.emit(op, *pair) for pair in [(x, y), (x, 0), (0, y), (x, -(2**31))]]

    edges = np.int32([-(2**31), -65537, -1, 0, 1, 5, 31, 32, 33, 65535, 65536, 123456789, 2**31 - 1])
    for op in words.OPS:
        if op is not words.FLOAT_WORD:
            yield case(op.name, on_words(op.name), edges.repeat(len(edges)), np.tile(edges, len(edges)))
    floats = np.float32([0, -0.0, 1, -1.5, 3e38, INF, 2**-126])
    yield case("float_word", lambda b, x: [b.emit("float_word", y) for y in (x, b.full(0.0, (7,)))], floats)

    def draw(b, seed, step):
        return b.emit("random_bits", seed, step, 3, b.emit("iota", shape=(7, 151)))

    yield case("random-bits", draw, np.array(-123456789, "int32"), np.array(41, "int32"))

    def keep(b, seeds):
        rows, columns = b.emit("iota", shape=(7, 1)), b.emit("iota", shape=(37,))
        return b.emit("pair_kept", seeds, rows, columns, dropout=0.6)

    yield case("pairs-kept", keep, np.int32([0, 2**31 - 1, 987654321]).reshape(3, 1, 1))
    for shape in [(), (1,), (4, 16), (3, 5, 7), (257, 129), (1031, 517)]:
        yield case(f"size-{shape}", lambda b, x, y: [x * y + x, b.emit("tanh", x)], shape, shape)
    yield case("broadcast", lambda b, x, y, z, s: x * y + z * s, (3, 1, 20), (5, 1), (3, 5, 1), ())

    def padded_number(b, x, s):
        parts = (b.emit("place", y, starts=(3,), steps=(1,), shape=(21,), fill=0.0) for y in (s, s * s))
        return [x + y for y in parts]

    yield case("padded-number", padded_number, (21,), (1,))
    yield case("channel-bias", lambda b, x, y: x + y, (3, 5, 7, 7), (5, 1, 1))
    yield case("two-shapes", lambda b, x, y: [x + y, b.reshape(x, (6, 10)) * 2.0], (4, 15), (15,))
    yield case("copy", lambda b, x: x, (33,))
    twice = normal(41)
    yield case("one-buffer-twice", lambda b, x, y: x * y + x, twice, twice)

    def momentum(b, w, v, g):
        return [w - 0.1 * v, 0.9 * v + g, w * 2.0]

    for n in (37, 70001):
        yield case(f"in-place-{n}", momentum, (n,), (n,), (n,), overwrites={0: 0, 1: 1})
    yield case("swap", lambda b, x, y: [y + 1.0, x + 2.0], (99,), (99,), overwrites={0: 0, 1: 1})


def movement():
    def moved(op, **attrs):
        return lambda b, *xs: b.emit(op, *xs, **attrs) * 2.0 + 1.0

    for shape, axes in [((37, 53), (1, 0)), ((64, 128), (1, 0)), ((2, 5, 3, 8), (0, 2, 1, 3))]:
        yield case(f"transpose-{shape}", moved("transpose", axes=axes), shape)
    yield case("transpose-all", moved("transpose", axes=(2, 0, 1)), (3, 19, 5))
    yield case("broadcast", moved("broadcast_to", shape=(3, 5, 18)), (5, 1))
    yield case("slice", moved("slice", starts=(1, 3), steps=(2, 1), shape=(3, 20)), (7, 29))
    yield case("slice-back", moved("slice", starts=(6, 40), steps=(-1, -2), shape=(7, 19)), (7, 41))
    yield case("pad", moved("place", starts=(1, 2), steps=(1, 1), shape=(8, 24), fill=-3.0), (5, 19))
    yield case("place-apart", moved("place", starts=(0, 1), steps=(2, 3), shape=(9, 35), fill=0.0), (5, 11))
    yield case("place-back", moved("place", starts=(4, 33), steps=(-1, -2), shape=(5, 35), fill=-INF), (4, 9))
    yield case("place-int", one("place", starts=(2,), steps=(1,), shape=(9,), fill=7), integers(0, 5, 4))
    yield case("concat-rows", moved("concat", axis=0), (2, 20), (1, 20), (4, 20))
    yield case("concat-columns", moved("concat", axis=1), (3, 17), (3, 1), (3, 22))
    yield case("concat-bool", one("concat", axis=0), normal(5) > 0, normal(14) > 0)
    ids = np.int32([[0, 6, -1], [7, 2, 2], [2**31 - 1, -(2**31), 3]])
    yield case("take-rows", moved("take", axis=0), (7, 21), ids)
    yield case("take-columns", moved("take", axis=1), (4, 7), integers(-2, 9, 37))
    yield case("take-one", moved("take", axis=1), (4, 7, 3), np.array(5, "int32"))

    def lookup(b, table, inner, outer):
        return b.emit("take", b.emit("exp", table), b.emit("take", inner, outer, axis=0) + 1, axis=0)

    yield case("take-of-take", lookup, (7, 3), integers(-3, 8, 11), integers(-1, 13, 19))
    pool = {"stride": (2, 1), "padding": (1, 0)}
    yield case("windows", moved("windows", window=(3, 2), fill=-INF, **pool), (2, 3, 7, 6))
    yield case("overlaps", moved("overlaps", size=(7, 6), **pool), (2, 3, 4, 5, 3, 2))

    def chain(b, x, y):
        padded = b.emit("place", b.emit("exp", x), starts=(1, 1), steps=(1, 1), shape=(7, 10), fill=0.5)
        joined = b.emit("concat", b.reshape(swapped(b, padded), (5, 14)), y, axis=1)
        return b.emit("slice", joined, starts=(4, 1), steps=(-1, 1), shape=(5, 17))

    yield case("chain", chain, (5, 7), (5, 5))

    def rotate(b, x, c):
        low, high = (b.emit("slice", x, starts=(0, s), steps=(1, 1), shape=(5, 16)) for s in (0, 16))
        return x * c + b.emit("concat", -high, low, axis=1)

    yield case("rotate-half", rotate, (5, 32), (32,))
