"""The cases of operators that take one element at a time."""

import numpy as np

from .pieces import fn, paired, same, syntax


def pointwise(r, a, b, c):
    for name in ("neg", "exp", "sin", "cos", "erf", "tanh", "sigmoid", "gelu", "silu", "softplus"):
        yield same(name, r(b, c) * 2)
    for name in ("log", "sqrt", "rsqrt"):
        yield same(name, r.between(0.2, 3, b, c))
    for name in ("abs", "relu", "leaky_relu"):
        yield same(name, r(b, c) * r.flags(b, c))
    for name in ("add", "sub", "mul"):
        yield same(name, r(a, 1, c), r(b, 1))
    for name in ("maximum", "minimum", "greater", "less"):
        yield same(name, r.tied(b, c), r.tied(c))
    yield same("equal", r.tied(b, c), r.tied(c), theirs="eq")
    yield same("div", r(b, 1), r.between(0.5, 2, a, 1, c))
    yield same("recip", -r.between(0.3, 2, b, c), theirs="reciprocal")
    yield same("pow", r.between(0.3, 2, b, c), r(c))
    yield same("gelu", r(b, c) * 2, approximate="tanh")
    yield same("leaky_relu", r(b, c), negative_slope=0.3)
    yield same("clip", r.tied(b, c), min=-1, max=1)
    yield same("clip", r(b, c), max=0.25)
    yield same("where", r.flags(b, 1), r(c), r(a, b, c))
    yield same("bias_add", r(a, b, c), r(c), theirs="add")
    yield paired(
        "clip by tensors",
        lambda g, *xs: g.clip(*xs),
        lambda t, *xs: t.clip(*xs),
        r(b, c),
        r(c) - 4,
        r(c) * 0.1,
    )
    yield paired(
        "swiglu", lambda g, x, y: g.swiglu(x, y), lambda t, x, y: fn(t).silu(x) * y, r(b, c), r(b, c)
    )
    yield paired("stop_gradient", lambda g, x: g.stop_gradient(x) * x, lambda t, x: x.detach() * x, r(c))
    yield paired("cast to int", lambda g, x: g.cast(x, "int64"), lambda t, x: x.int(), r(b, c) * 5)
    yield paired("cast to bool", lambda g, x: g.cast(x, "bool"), lambda t, x: x.bool(), r.tied(b, c) / 4)
    yield paired(
        "cast to float", lambda g, x, m: x * g.cast(m, "float32"), lambda t, x, m: x * m, r(c), r.flags(c)
    )
    yield paired(
        "constants",
        lambda g, x: x * g.constant(list(range(c))) + g.scalar(2),
        lambda t, x: x * t.arange(c) + 2,
        r(c),
    )
    yield syntax("numbers", lambda x: (2 - x) * 3 / (1 + x * x) + 1 / (x * x + 2) - -x, r(b, c))
    yield syntax("whole powers", lambda x: x**0 + x**1 + x**2 + x**3 + x**4 + x**5, r(b, c) * r.flags(b, c))
    yield syntax("other powers", lambda x: x**0.5 + x**-0.5 + x**-1 + x**1.7 + 2**x, r.between(0.3, 2, b, c))
    yield syntax("int arithmetic", lambda i, j: -i * j + 3 - j, r.ids(-9, 9, b, c), r.ids(-9, 9, c))
    yield syntax("logic", lambda x, y: ~(x >= y) | ((x <= 1) & (abs(y) > 0)), r.tied(b, c), r.tied(c))
    yield syntax("unpacking", lambda x: (lambda p, q, s: p * q - s)(*x), r(3, b, c))
    yield syntax("rank 0", lambda x, y: x * y + x, r(), r())


def functions(r, a, b, c):
    for name in ("expm1", "atan", "sinh", "cosh", "asinh", "sign", "floor", "ceil", "trunc"):
        yield same(name, r(b, c) * 2)
    for name in ("log1p", "tan", "asin", "acos", "atanh"):
        yield same(name, r.between(-0.9, 0.9, b, c))
    yield same("acosh", r.between(1.2, 9, b, c))
    yield same("round", r.ids(-9, 9, b, c).astype("float32") / 2)
    yield same("atan2", r(b, 1), r(a, 1, c))
    divisors = r.between(0.5, 2, c) * np.sign(r(c))
    for name in ("fmod", "remainder"):
        yield same(name, r(b, c) * 5, divisors)
    yield paired(
        "floor_divide",
        lambda g, x, y: g.floor_divide(x, y),
        lambda t, x, y: t.div(x, y, rounding_mode="floor"),
        r(b, c) * 5,
        divisors,
    )
