"""Every template on bfloat16, float16 and tf32."""

import numpy as np

from .pieces import integers, normal, one, softmax, swapped
from support.kernels import Half, case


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
