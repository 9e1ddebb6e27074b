"""Matmuls, convolutions and attention."""

import numpy as np

from .pieces import INF, NAN, integers, normal, one, swapped
from support.kernels import case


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


def attentions(name, q, k, value_dim=None, mask=None, causal=False, window=0, bias=None, seeds=None, **attrs):
    attrs |= {"scale": q[3] ** -0.5, "causal": causal, "window": window}
    v, g = (*k[:3], value_dim or k[3]), (*q[:3], value_dim or k[3])
    masks = [x for x in (mask, bias, seeds) if x is not None]

    def whole(op):
        return lambda b, *xs: b.emit_all(op, *xs, **attrs)

    yield case(f"{name}-forward", whole("attention"), q, k, v, *masks)
    lse = 3 + abs(normal(*q[:3], 1))
    if bias is not None:
        peaks = np.broadcast_to(np.nan_to_num(bias.max(-1, keepdims=True), neginf=0), lse.shape)
        lse = np.concatenate([peaks, lse], 3)
    operands = q, k, v, g, lse, (*q[:3], 1), *masks
    yield case(f"{name}-dq", whole("attention_dq"), *operands)
    yield case(f"{name}-dk-dv", whole("attention_dkv"), *operands)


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
    segments = np.arange(150) // np.int32([[40], [101]])
    apart = segments[:, None, :, None] == segments[:, None, None]
    yield from attentions("segments", (2, 2, 150, 4), (2, 1, 150, 4), mask=apart, causal=True)
    bias = normal(2, 19, 75)
    bias[:, 2], bias[:, 3], bias[:, 5, :60] = -np.inf, np.finfo("float32").min, np.finfo("float32").min
    seeds = np.int32([[5, 2**31 - 1], [0, 987654321]]).reshape(2, 2, 1, 1)
    extras = {"bias": bias, "seeds": seeds, "softcap": 1.5, "dropout": 0.3}
    yield from attentions("adjusted", (2, 2, 19, 12), (2, 1, 75, 12), mask=mask, **extras)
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
