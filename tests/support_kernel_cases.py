"""The kernels that every back end must get right, in groups that are compiled together."""

import functools

import numpy as np
from support_kernels import Case, Half, case, part

NAN, INF = np.nan, np.inf
SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -2, 3, 1e-20, -1e-20, 1e-4, 20, -20, 100, -100, INF, -INF, NAN])
UNARY = ["neg", "abs", "sign", "exp", "log", "log1p", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "relu"]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "greater", "less", "equal"]


def integers(low, high, *shape):
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape, "int32")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def each_of(*ops):
    return lambda b, *xs: [b.emit(op, *xs) for op in ops]


def one(op, **attrs):
    return lambda b, *xs: b.emit(op, *xs, **attrs)


def swapped(b, x):
    rank = len(x.shape)
    return b.emit("transpose", x, axes=(*range(rank - 2), rank - 1, rank - 2))


def pointwise():
    spread = np.concatenate([SPECIAL, 3 * normal(50)])
    for op in UNARY:
        yield case(op, one(op), spread, atol=0)
    yield case("sin-cos", each_of("sin", "cos"), np.append(4 * normal(67), np.float32([0, INF, NAN])))
    yield case("binary", each_of(*BINARY), SPECIAL[:, None], SPECIAL[None].copy(), atol=0)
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

    def draw(b, seed, step):
        return b.emit("random_bits", seed, step, 3, b.emit("iota", shape=(7, 151)))

    yield case("random-bits", draw, np.array(-123456789, "int32"), np.array(41, "int32"))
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


def softmax(axes):
    def build(b, x):
        weights = b.emit("exp", x - b.emit("max", x, axes=axes))
        total = b.emit("sum", weights, axes=axes)
        return [weights / total, b.emit("log", total)]

    return build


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


def matmul():
    def laid_out(form):
        return lambda b, x, y: (
            (swapped(b, x) if form[0] == "T" else x) @ (swapped(b, y) if form[1] == "T" else y)
        )

    def product(form, m, k, n, batch=()):
        shapes = ((k, m) if form[0] == "T" else (m, k)), ((n, k) if form[1] == "T" else (k, n))
        return case(f"{form}-{batch}-{m}x{k}x{n}", laid_out(form), *(batch + shape for shape in shapes))

    for form in ("NN", "NT", "TN", "TT"):
        for sizes in [(17, 33, 15), (64, 128, 96), (131, 67, 101)]:
            yield product(form, *sizes)
    for sizes in [(1, 1, 1), (1, 300, 70), (70, 300, 1), (5, 1, 7), (32, 128, 10), (3, 2053, 5)]:
        yield product("NN", *sizes)
    yield product("NT", 1, 131, 77)
    yield product("NN", 53, 301, 273)
    yield product("TN", 128, 32, 10)
    yield product("NN", 64, 784, 256)
    yield product("NT", 260, 516, 388)
    yield product("NN", 1100, 70, 1540)
    yield product("NN", 7, 9, 5, batch=(2, 3))
    yield product("NT", 33, 16, 33, batch=(5,))
    yield case("ones", lambda b, x, y: x @ y, np.ones((17, 33), "f"), np.ones((33, 15), "f"), rtol=0, atol=0)
    holed = normal(9, 21)
    holed[2, 20], holed[8, 0] = NAN, INF
    yield case("nan-and-inf", lambda b, x, y: x @ y, holed, (21, 19))

    def layer(b, x, w, bias):
        before = x @ w + bias
        return [b.emit("relu", before), before]

    yield case("bias-relu", layer, (37, 50), (50, 70), (70,))
    yield case("one-column-head", layer, (3, 2), (2, 1), ())

    def prologues(b, x, y, scale):
        return b.emit("exp", x * scale) @ (1.0 / (b.emit("abs", y) + 1.0))

    yield case("prologues", prologues, (19, 35), (35, 23), (19, 1))

    def update(b, x, g, w, rate):
        return w - rate * (swapped(b, x) @ g)

    for m, n in [(50, 70), (256, 192)]:
        yield case(f"update-{m}x{n}", update, (32, m), (32, n), (m, n), (), overwrites={0: 2})

    def heads(b, x, w, bias, other):
        return [b.reshape(x @ w, (2, 9, 3, 8)) + bias, other * 2.0, b.emit("greater", x @ w, 0.0)]

    yield case("reshaped-and-free-outputs", heads, (18, 11), (11, 24), (3, 1), (432,))

    def gathered(b, table, ids, w, v):
        return b.emit("take", table, ids, axis=0) @ b.emit("concat", w, v, axis=1)

    yield case("take-and-concat", gathered, (11, 20), integers(-1, 12, 13), (20, 9), (20, 24))

    def shared(b, x, w):
        return b.emit("transpose", x, axes=(0, 2, 1, 3)) @ b.broadcast_to(w, (2, 3, 8, 5))

    yield case("broadcast-batch", shared, (2, 7, 3, 8), (8, 5))
    square = normal(21, 21)
    yield case("one-buffer-twice", laid_out("NT"), square, square)


def convolutions(name, x, w, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1, parts=1):
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    def forward(b, image, weights, bias):
        return b.emit("relu", b.emit("conv2d", image, weights, **attrs) + bias)

    first = case(f"{name}-forward", forward, x, w, (w[0], 1, 1))
    g = first.launch[0].operands[-1].shape
    yield first
    yield case(f"{name}-input", one("conv2d_input_grad", size=x[2:], **attrs), g, w)
    yield case(f"{name}-weights", one("conv2d_weight_grad", window=w[2:], parts=parts, **attrs), x, g)


def convolution():
    yield from convolutions("same", (4, 5, 14, 14), (18, 5, 3, 3), padding=(1, 1), parts=2)
    yield from convolutions("first-layer", (2, 1, 28, 28), (8, 1, 5, 5))
    yield from convolutions("strided", (2, 3, 11, 37), (7, 3, 3, 4), stride=(2, 3), padding=(1, 2))
    yield from convolutions("dilated", (3, 4, 9, 8), (6, 2, 2, 3), (1, 2), (2, 1), (3, 2), groups=2, parts=3)
    yield from convolutions("depthwise", (2, 6, 7, 19), (6, 1, 3, 3), padding=(1, 1), groups=6)
    yield from convolutions("one-by-one", (2, 33, 5, 5), (17, 33, 1, 1))
    yield from convolutions("deep", (2, 70, 7, 7), (66, 70, 3, 3), padding=(1, 1))
    yield from convolutions("halving", (2, 6, 13, 36), (10, 3, 3, 3), (2, 2), (1, 1), groups=2)
    yield from convolutions("skipping", (1, 3, 8, 9), (2, 3, 1, 2), stride=(2, 5))
    yield from convolutions("one-pixel", (1, 2, 3, 3), (1, 2, 3, 3))
    attrs = {"stride": (1, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}

    def update(b, x, g, w):
        return w - 0.1 * b.emit("conv2d_weight_grad", b.emit("exp", x), g, window=(3, 3), parts=1, **attrs)

    yield case("prologue-and-update", update, (2, 3, 6, 5), (2, 4, 6, 5), (4, 3, 3, 3), overwrites={0: 2})

    def padded_through_a_reshape(b, x, y, g):
        column = b.emit("slice", x, shape=(12, 1, 1), starts=(0, 1, 0), steps=(1, 1, 1))
        attrs = {"stride": (2, 1), "padding": (2, 2), "dilation": (1, 1), "groups": 1, "parts": 1}
        return b.emit("conv2d_weight_grad", b.reshape(column - y, (4, 1, 6, 1)), g, window=(3, 3), **attrs)

    # In the padding, the position that the prologue divides is negative.
    yield case("padded-through-a-reshape", padded_through_a_reshape, (12, 4, 1), (1, 2), (4, 1, 4, 3))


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


def attentions(name, q, k, value_dim=None, mask=None, causal=False, window=0):
    attrs = {"scale": q[3] ** -0.5, "causal": causal, "window": window}
    v, g = (*k[:3], value_dim or k[3]), (*q[:3], value_dim or k[3])
    masks = [] if mask is None else [mask]

    def twins(*ops):
        return lambda b, *xs: [b.emit(op, *xs, **attrs) for op in ops]

    yield case(f"{name}-forward", twins("attention", "attention_lse"), q, k, v, *masks)
    operands = q, k, v, g, 3 + abs(normal(*q[:3], 1)), (*q[:3], 1), *masks
    yield case(f"{name}-dq", twins("attention_dq"), *operands)
    yield case(f"{name}-dk-dv", twins("attention_dk", "attention_dv"), *operands)


def attention():
    yield from attentions("plain", (2, 2, 17, 8), (2, 2, 17, 8))
    yield from attentions("causal", (1, 2, 150, 64), (1, 2, 150, 64), causal=True)
    yield from attentions("window", (1, 1, 131, 5), (1, 1, 131, 5), window=9)
    yield from attentions("grouped", (2, 6, 70, 16), (2, 2, 70, 16), causal=True, window=20)
    yield from attentions("cross", (1, 3, 5, 7), (1, 1, 83, 7), value_dim=19)
    yield from attentions("few-keys", (1, 1, 90, 4), (1, 1, 3, 4), window=4)
    yield from attentions("single", (1, 1, 1, 1), (1, 1, 1, 1))
    mask = normal(2, 1, 19, 75) > 0
    mask[0, 0, 4], mask[1, 0, 7, :70] = False, False
    yield from attentions("masked", (2, 2, 19, 12), (2, 2, 75, 12), mask=mask)
    attrs = {"scale": 0.4, "causal": True, "window": 0}

    def fused(b, q, k, v, gate):
        split = (b.emit("transpose", b.reshape(x, (2, 13, 3, 8)), axes=(0, 2, 1, 3)) for x in (q * 2.0, k, v))
        return [b.emit("attention", *split, **attrs) * gate, gate + 1.0]

    yield case("prologue-and-epilogue", fused, *[(26, 24)] * 3, (2, 3, 13, 8))
    x = (1, 2, 9, 4)
    yield case("lse-alone", one("attention_lse", **attrs), x, x, x)
    yield case(
        "large-scores", one("attention", **attrs), 12 * normal(*x), 12 * normal(*x)[:, ::-1], x, atol=1e-4
    )
    for op in ("attention_dk", "attention_dv"):
        yield case(f"{op}-alone", one(op, **attrs), x, x, x, x, 3 + abs(normal(1, 2, 9, 1)), (1, 2, 9, 1))


def joined():
    def step(shape):
        return part(lambda b, w, g: w - 0.1 * g, shape, shape, overwrites={0: 0})

    def product(m, k, n):
        return part(lambda b, x, y: x @ y, (m, k), (k, n))

    yield Case("updates", [step(shape) for shape in [(1,), (10,), (129, 257), (10,), (3, 5)]])
    rows, columns = part(softmax((1,)), (33, 70)), part(one("sum", axes=(0,)), (64, 50))
    yield Case("reductions", [rows, columns, part(one("max", axes=(0,)), (999,))])
    yield Case("products", [product(64, 100, 130), product(5, 7, 3)])
    yield Case("mixed", [product(33, 64, 70), columns, step((77,)), rows])


def half():
    def narrowed(build, dtype):
        return lambda b, *xs: b.emit("cast", build(b, *xs), dtype=dtype)

    def widened(b, x):
        return b.emit("cast", x, dtype="float32")

    def product(form, dtype, m, k, n, batch=()):
        def build(b, x, y):
            if dtype == "tf32":
                x, y = (
                    b.emit("round_tf32", swapped(b, z) if side == "T" else z)
                    for z, side in zip((x, y), form, strict=True)
                )
                return x @ y
            total = (swapped(b, x) if form[0] == "T" else x) @ (swapped(b, y) if form[1] == "T" else y)
            return total if form == "TN" else b.emit("cast", total, dtype=dtype)

        shapes = ((k, m) if form[0] == "T" else (m, k)), ((n, k) if form[1] == "T" else (k, n))
        inputs = (batch + shape if dtype == "tf32" else Half(dtype, batch + shape) for shape in shapes)
        return case(f"{dtype}-{form}-{batch}-{m}x{k}x{n}", build, *inputs)

    # Every exponent, with fractions on and beside the ties of each format; NaNs of every payload too.
    fractions = [(tie << bit) + step for bit in range(12, 23) for tie in (1, 3) for step in (-1, 0, 1)]
    fractions = np.uint32([0, 1, 0x7FFFFF, 0x7FEFFF, 0x7FF000, *fractions]) & 0x7FFFFF
    edges = ((np.arange(512, dtype="uint32") << 23)[:, None] | fractions).view("float32")
    exact = {"rtol": 0, "atol": 0}
    yield case("tf32-rounding", one("round_tf32"), edges, **exact)
    for dtype in ("bfloat16", "float16"):
        yield case(f"{dtype}-narrow", one("cast", dtype=dtype), edges, **exact)
        yield case(f"{dtype}-widen", widened, Half(dtype, edges[1:]), **exact)
        for shape in [(), (3, 5, 7), (64, 68)]:
            step = narrowed(lambda b, x, y: widened(b, x) * 2.0 + y, dtype)
            yield case(
                f"{dtype}-in-place-{shape}", step, Half(dtype, shape), shape, overwrites={0: 0}, **exact
            )
        for form in ("NN", "NT", "TN", "TT"):
            yield product(
                form, dtype, *((17, 33, 15) if (form[0] == "N") == (dtype == "float16") else (64, 128, 96))
            )
    yield product("NN", "bfloat16", 1100, 72, 1540)
    yield product("NT", "bfloat16", 260, 516, 388)
    yield product("TN", "bfloat16", 264, 520, 392)
    yield product("NT", "float16", 260, 516, 388)
    yield product("NT", "bfloat16", 40, 16, 24, batch=(2, 3))
    for form, sizes in [("NN", (17, 33, 15)), ("NT", (64, 128, 96)), ("TN", (260, 516, 388))]:
        yield product(form, "tf32", *sizes)

    def brain(*shape):
        return Half("bfloat16", shape)

    yield case("transpose", one("transpose", axes=(1, 0)), brain(37, 53), **exact)
    yield case("slice", one("slice", starts=(1, 3), steps=(2, 2), shape=(3, 19)), brain(7, 41), **exact)
    yield case(
        "pad", one("place", starts=(1, 1), steps=(1, 3), shape=(7, 35), fill=0.1), brain(5, 11), **exact
    )
    yield case("concat", one("concat", axis=1), brain(3, 17), brain(3, 22), **exact)
    yield case("take", one("take", axis=1), Half("float16", (3, 201)), integers(-2, 203, 37), **exact)
    for shape, axes in [((5, 131), (1,)), ((33, 12), (0,))]:
        normalised = narrowed(lambda b, x, axes=axes: softmax(axes)(b, widened(b, x))[0], "bfloat16")
        yield case(f"softmax-{shape}", normalised, brain(*shape))
    attrs = {"stride": (2, 1), "padding": (1, 1), "dilation": (1, 1), "groups": 1}
    x, w, g = brain(2, 8, 11, 9), brain(16, 8, 3, 3), brain(2, 16, 6, 9)
    yield case("conv-forward", narrowed(one("conv2d", **attrs), "bfloat16"), x, w)
    yield case("conv-input", narrowed(one("conv2d_input_grad", size=(11, 9), **attrs), "bfloat16"), g, w)
    yield case("conv-weights", one("conv2d_weight_grad", window=(3, 3), parts=1, **attrs), x, g)
    attrs = {"scale": 0.25, "causal": True, "window": 0}
    q, k, rows = brain(1, 2, 37, 16), brain(1, 1, 37, 16), (1, 2, 37, 1)
    # Tensor cores take the softmax weights in bfloat16 too, which is off by up to 2^-8.
    weights = {"rtol": 2 * 2**-8, "atol": 8 * 2**-8}
    yield case("attention", narrowed(one("attention", **attrs), "bfloat16"), q, k, k, **weights)
    for op in ("attention_dq", "attention_dk"):
        operands = q, k, k, q, 3 + abs(normal(*rows)), rows
        yield case(op, narrowed(one(op, **attrs), "bfloat16"), *operands, **weights)


GROUPS = {
    group.__name__: group
    for group in (pointwise, movement, reduction, matmul, convolution, scatter, attention, joined, half)
}


@functools.cache
def cases(group):
    return list(GROUPS[group]())


def launches():
    """Every launch of the suite, for compiling with no device."""
    return [each.launch for group in GROUPS for each in cases(group)]
