"""Every Graph method beside its PyTorch meaning, at sizes that are 1, odd and prime."""

import functools
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from support import ordering_cases

SIZES = {"one": (1, 1, 1), "odd": (3, 9, 15), "prime": (2, 7, 37)}


class Case(NamedTuple):
    """`ours(g, *tensors)` and `theirs(torch, *tensors)` give one tensor, from tensors of the `operands`."""

    name: str
    ours: Callable
    theirs: Callable
    operands: tuple[np.ndarray, ...]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), "float32")

    def between(self, low, high, *shape):
        return np.asarray(self.rng.uniform(low, high, shape), "float32")

    def ids(self, low, high, *shape):
        return np.asarray(self.rng.integers(low, high, shape), "int32")

    def tied(self, *shape):
        """Few distinct values, with zero among them."""
        return self.ids(-2, 3, *shape).astype("float32")

    def flags(self, *shape):
        return np.asarray(self.rng.random(shape) < 0.6)


def fn(torch):
    return torch.nn.functional


def _same(name, *operands, theirs=None, **options):
    """A method that PyTorch has with the same arguments, under the name `theirs`."""

    def oracle(t, *xs):
        return (getattr(fn(t), theirs or name, None) or getattr(t, theirs or name))(*xs, **options)

    label = name + "".join(f" {key}={value}" for key, value in options.items())
    return Case(label, lambda g, *xs: getattr(g, name)(*xs, **options), oracle, operands)


def _case(name, ours, theirs, *operands):
    return Case(name, ours, theirs, operands)


def _syntax(name, expression, *operands):
    return Case(name, lambda g, *xs: expression(*xs), lambda t, *xs: expression(*xs), operands)


def _pointwise(r, a, b, c):
    for name in ("neg", "exp", "sin", "cos", "erf", "tanh", "sigmoid", "gelu", "silu", "softplus"):
        yield _same(name, r(b, c) * 2)
    for name in ("log", "sqrt", "rsqrt"):
        yield _same(name, r.between(0.2, 3, b, c))
    for name in ("abs", "relu", "leaky_relu"):
        yield _same(name, r(b, c) * r.flags(b, c))
    for name in ("add", "sub", "mul"):
        yield _same(name, r(a, 1, c), r(b, 1))
    for name in ("maximum", "minimum", "greater", "less"):
        yield _same(name, r.tied(b, c), r.tied(c))
    yield _same("equal", r.tied(b, c), r.tied(c), theirs="eq")
    yield _same("div", r(b, 1), r.between(0.5, 2, a, 1, c))
    yield _same("recip", -r.between(0.3, 2, b, c), theirs="reciprocal")
    yield _same("pow", r.between(0.3, 2, b, c), r(c))
    yield _same("gelu", r(b, c) * 2, approximate="tanh")
    yield _same("leaky_relu", r(b, c), negative_slope=0.3)
    yield _same("clip", r.tied(b, c), min=-1, max=1)
    yield _same("clip", r(b, c), max=0.25)
    yield _same("where", r.flags(b, 1), r(c), r(a, b, c))
    yield _same("bias_add", r(a, b, c), r(c), theirs="add")
    yield _case(
        "clip by tensors",
        lambda g, *xs: g.clip(*xs),
        lambda t, *xs: t.clip(*xs),
        r(b, c),
        r(c) - 4,
        r(c) * 0.1,
    )
    yield _case("swiglu", lambda g, x, y: g.swiglu(x, y), lambda t, x, y: fn(t).silu(x) * y, r(b, c), r(b, c))
    yield _case("stop_gradient", lambda g, x: g.stop_gradient(x) * x, lambda t, x: x.detach() * x, r(c))
    yield _case("cast to int", lambda g, x: g.cast(x, "int64"), lambda t, x: x.int(), r(b, c) * 5)
    yield _case("cast to bool", lambda g, x: g.cast(x, "bool"), lambda t, x: x.bool(), r.tied(b, c) / 4)
    yield _case(
        "cast to float", lambda g, x, m: x * g.cast(m, "float32"), lambda t, x, m: x * m, r(c), r.flags(c)
    )
    yield _case(
        "constants",
        lambda g, x: x * g.constant(list(range(c))) + g.scalar(2),
        lambda t, x: x * t.arange(c) + 2,
        r(c),
    )
    yield _syntax("numbers", lambda x: (2 - x) * 3 / (1 + x * x) + 1 / (x * x + 2) - -x, r(b, c))
    yield _syntax("whole powers", lambda x: x**0 + x**1 + x**2 + x**3 + x**4 + x**5, r(b, c) * r.flags(b, c))
    yield _syntax("other powers", lambda x: x**0.5 + x**-0.5 + x**-1 + x**1.7 + 2**x, r.between(0.3, 2, b, c))
    yield _syntax("int arithmetic", lambda i, j: -i * j + 3 - j, r.ids(-9, 9, b, c), r.ids(-9, 9, c))
    yield _syntax("logic", lambda x, y: ~(x >= y) | ((x <= 1) & (abs(y) > 0)), r.tied(b, c), r.tied(c))
    yield _syntax("unpacking", lambda x: (lambda p, q, s: p * q - s)(*x), r(3, b, c))
    yield _syntax("rank 0", lambda x, y: x * y + x, r(), r())


def _scatter_oracle(t, x, ids, updates):
    return x.index_add(1, ids.flatten() % x.shape[1], updates.flatten(1, 2))


def _functions(r, a, b, c):
    for name in ("expm1", "atan", "sinh", "cosh", "asinh", "sign", "floor", "ceil", "trunc"):
        yield _same(name, r(b, c) * 2)
    for name in ("log1p", "tan", "asin", "acos", "atanh"):
        yield _same(name, r.between(-0.9, 0.9, b, c))
    yield _same("acosh", r.between(1.2, 9, b, c))
    yield _same("round", r.ids(-9, 9, b, c).astype("float32") / 2)
    yield _same("atan2", r(b, 1), r(a, 1, c))
    divisors = r.between(0.5, 2, c) * np.sign(r(c))
    for name in ("fmod", "remainder"):
        yield _same(name, r(b, c) * 5, divisors)
    yield _case(
        "floor_divide",
        lambda g, x, y: g.floor_divide(x, y),
        lambda t, x, y: t.div(x, y, rounding_mode="floor"),
        r(b, c) * 5,
        divisors,
    )


def _shape(r, a, b, c):
    yield _same("reshape", r(a, b, c), shape=(-1, a))
    yield _same("tile", r(b, c))._replace(
        ours=lambda g, x: g.tile(x, (2, 1, 3)), theirs=lambda t, x: x.tile(2, 1, 3)
    )
    yield _same("broadcast_to", r(b, 1))._replace(
        ours=lambda g, x: g.broadcast_to(x, [a, b, c]), theirs=lambda t, x: x.expand(a, b, c)
    )
    yield _case("transpose", lambda g, x: g.transpose(x), lambda t, x: x.permute(2, 1, 0), r(a, b, c))
    yield _case(
        "transpose axes", lambda g, x: g.transpose(x, [1, -1, 0]), lambda t, x: x.permute(1, 2, 0), r(a, b, c)
    )
    yield _case(
        "concat",
        lambda g, x, y: g.concat([x, y, x], -2),
        lambda t, x, y: t.cat([x, y, x], -2),
        r(a, b, c),
        r(a, 2, c),
    )
    yield _case(
        "split evenly",
        lambda g, x: g.sub(*g.split(x, 2, -1)),
        lambda t, x: t.sub(*x.chunk(2, -1)),
        r(b, 2 * c),
    )
    yield _case(
        "split at positions", lambda g, x: g.split(x, [1, b + 1])[1], lambda t, x: x[1 : b + 1], r(b + 3, c)
    )
    yield _case("slice", lambda g, x: g.slice(x, 1, 1, None, 3), lambda t, x: x[:, 1::3], r(b, c + 1))
    yield _case(
        "slice backwards", lambda g, x: x[::-1, -2::-2], lambda t, x: x.flip(0, 1)[:, 1::2], r(b, c + 2)
    )
    yield _case("reverse", lambda g, x: x[..., ::-1], lambda t, x: x.flip(-1), r(b, c))
    yield _syntax("index", lambda x: x[-1, None, ..., : c + 5], r(a, b, c))
    yield _syntax("index by ids", lambda x, i: x[i], r(b, c), r.ids(-b, b, a))
    yield _case(
        "pad",
        lambda g, x: g.pad(x, [(1, 0), (2, 3)], 1.5),
        lambda t, x: fn(t).pad(x, (2, 3, 1, 0), value=1.5),
        r(b, c),
    )
    yield _case("pad all", lambda g, x: g.pad(x, (1, 2)), lambda t, x: fn(t).pad(x, (1, 2, 1, 2)), r(b, c))
    yield _same("take", r(b, c), r.ids(-b * c, b * c, a, 5))
    yield _case(
        "take along", lambda g, x, i: g.take(x, i, 1), lambda t, x, i: x[:, i], r(a, b, c), r.ids(-b, b, 2, 5)
    )
    yield _case(
        "take computed",
        lambda g, x, i: g.take(x, i - 1, -1),
        lambda t, x, i: x[:, i - 1],
        r(b, c),
        r.ids(0, c, 5),
    )
    yield _same("embedding", r.ids(0, b, a, c), r(b, 5))
    yield _case(
        "scatter_add",
        lambda g, *xs: g.scatter_add(*xs, axis=1),
        _scatter_oracle,
        r(a, b, c),
        r.ids(-b, b, 2, 5),
        r(a, 2, 5, c),
    )


def _reduce(r, a, b, c):
    yield _same("prod", r.between(0.5, 1.5, a, b, c) * (r(a, b, c) < 1.5), axis=1)
    for name, theirs, draw in (
        ("sum", "sum", r),
        ("mean", "mean", r),
        ("max", "amax", r.tied),
        ("min", "amin", r.tied),
    ):
        yield _same(name, draw(a, b, c), theirs=theirs, axis=(0, -1))
        yield _same(name, draw(a, b, c), theirs=theirs, axis=1, keepdims=True)
    yield _case("max of all", lambda g, x: g.max(x), lambda t, x: x.max(), r(b, c))
    yield _case("var", lambda g, x: g.var(x, -1), lambda t, x: x.var(-1, correction=0), r(b, c) + 10)
    yield _case(
        "var ddof", lambda g, x: g.var(x, 0, True, ddof=1), lambda t, x: x.var(0, keepdim=True), r(b + 1, c)
    )
    yield _same("argmax", r.tied(a, b, c), axis=1)
    yield _same("argmax", r.tied(b, c))
    yield _case("count", lambda g, m: g.sum(m, 0), lambda t, m: m.sum(0), r.flags(b, c))
    yield _case("cumsum", lambda g, x: g.cumsum(x, 1), lambda t, x: x.cumsum(1), r(a, b, c))
    yield _case(
        "cumsum of what follows",
        lambda g, x: g.cumsum(x, -1, reverse=True, exclusive=True),
        lambda t, x: x.flip(-1).cumsum(-1).flip(-1) - x,
        r(b, c),
    )
    yield _case("running count", lambda g, m: g.cumsum(m, 0), lambda t, m: m.cumsum(0), r.flags(b, c))
    yield _same("sum_all", r(a, b, c), theirs="sum")
    yield _same("mean_all", r(a, b, c), theirs="mean")
    yield _case("softmax", lambda g, x: g.softmax(x), lambda t, x: x.softmax(-1), r(b, c) + 200)
    yield _case("softmax down", lambda g, x: g.softmax(x, 0), lambda t, x: x.softmax(0), r(a, b, c))
    yield _case(
        "log_softmax", lambda g, x: g.log_softmax(x, 1), lambda t, x: x.log_softmax(1), r(a, b, c) * 5
    )


def _matmul(r, a, b, c):
    shapes = {
        "matrices": ((b, c), (c, a)),
        "tall": ((a, b, c), (c, 5)),
        "batched": ((a, b, c), (a, c, b)),
        "broadcast": ((a, 1, b, c), (2, c, 3)),
        "shared left": ((b, c), (a, c, 3)),
        "vector left": ((c,), (a, c, b)),
        "vector right": ((a, b, c), (c,)),
        "vectors": ((c,), (c,)),
    }
    for name, (left, right) in shapes.items():
        yield _syntax(f"matmul {name}", lambda x, y: x @ y, r(*left), r(*right))
    yield _case("matmul_at", lambda g, x, y: g.matmul_at(x, y), lambda t, x, y: x.mT @ y, r(a, c, b), r(c, 5))
    yield _case("matmul_bt", lambda g, x, y: g.matmul_bt(x, y), lambda t, x, y: x @ y.mT, r(a, b, c), r(5, c))
    for sizes in ([b // 3, 0, b - b // 3], [0, b]):
        yield _case(
            f"grouped_matmul of {len(sizes)} groups",
            lambda g, *xs: g.grouped_matmul(*xs),
            lambda t, x, w, sizes: t.cat([a @ b for a, b in zip(x.split(sizes.tolist()), w, strict=True)]),
            r(b, c),
            r(len(sizes), c, a),
            np.array(sizes, "int32"),
        )


def _norm(r, a, b, c):
    yield _case(
        "layer_norm",
        lambda g, *xs: g.layer_norm(*xs, 1e-2),
        lambda t, x, *ws: fn(t).layer_norm(x, [c], *ws, 1e-2),
        r(a, b, c) + 3,
        r(c),
        r(c),
    )
    yield _case(
        "layer_norm of two axes",
        lambda g, x, w: g.layer_norm(x, w),
        lambda t, x, w: fn(t).layer_norm(x, [3, c], w),
        r(a, 3, c),
        r(3, c),
    )
    yield _case(
        "rms_norm",
        lambda g, x, w: g.rms_norm(x, w, 1e-2),
        lambda t, x, w: fn(t).rms_norm(x, [c], w, 1e-2),
        r(a, b, c),
        r(c),
    )
    yield _case(
        "group_norm",
        lambda g, x, *ws: g.group_norm(x, a, *ws),
        lambda t, x, *ws: fn(t).group_norm(x, a, *ws),
        r(2, 3 * a, b, 3),
        r(3 * a),
        r(3 * a),
    )
    yield _case(
        "batch_norm",
        lambda g, *xs: g.batch_norm(*xs),
        lambda t, x, *ws: fn(t).batch_norm(x, None, None, *ws, True),
        r(a, b, 3, c) + 2,
        r(b),
        r(b),
    )
    yield _case(
        "batch_norm of rows",
        lambda g, x: g.batch_norm(x),
        lambda t, x: fn(t).batch_norm(x, None, None, training=True),
        r(b + 2, c),
    )


def attention_oracle(t, q, k, v, mask=None, causal=False, window=None, scale=None, offset=0):
    ahead = t.arange(k.shape[2]) - t.arange(q.shape[2])[:, None] - offset
    visible = ((ahead <= 0) | (not causal)) & (ahead.abs() < (window or 2**30))
    visible = visible if mask is None else visible & mask
    with t.nn.attention.sdpa_kernel(t.nn.attention.SDPBackend.MATH):
        return fn(t).scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)


def rope_oracle(t, x, theta, offset):
    half = x.shape[-1] // 2
    positions = t.arange(x.shape[-2], dtype=x.dtype) + offset
    angles = (positions[:, None] * theta ** (-t.arange(half, dtype=x.dtype) / half)).tile(2)
    return x * angles.cos() + t.cat([-x[..., half:], x[..., :half]], -1) * angles.sin()


def _attention(r, a, b, c):
    def case(name, *operands, **options):
        def ours(g, q, k, v, mask=None):
            return g.attention(q, k, v, mask=mask, **options)

        return Case(f"attention {name}", ours, functools.partial(attention_oracle, **options), operands)

    blind = r.flags(a, 1, b, c)
    blind[0, 0, 0] = False
    yield case("cross", r(a, 2, b, 5), r(a, 2, c, 5), r(a, 2, c, b), scale=0.3)
    yield case("causal, grouped", r(1, 2 * a, c, b), r(1, a, c, b), r(1, a, c, b), causal=True)
    yield case("window", r(1, a, c, b), r(1, 1, c, b), r(1, 1, c, b), causal=True, window=4)
    yield case("masked", r(a, 2, b, 3), r(a, 2, c, 3), r(a, 2, c, 3), blind)
    yield case(
        "offset", r(1, a, b, 3), r(1, a, c, 3), r(1, a, c, 3), r.flags(c), causal=True, window=5, offset=3
    )
    yield _case(
        "rope", lambda g, x: g.rope(x, 100.0, 3), lambda t, x: rope_oracle(t, x, 100.0, 3), r(a, 2, c, 2 * b)
    )
    yield _case(
        "rope at a tensor",
        lambda g, x, at: g.rope(x, 50.0, at),
        lambda t, x, at: rope_oracle(t, x, 50.0, at),
        r(a, b, 2 * c),
        r.ids(1, 9),
    )


def _images(r, a, b, c):
    yield _same("conv2d", r(a, b, b, c), r(5, b, 3, 3), padding=1)
    yield _same(
        "conv2d",
        r(a, 2 * a, b + 4, c + 1),
        r(3 * a, 2, 3, 2),
        stride=(2, 3),
        padding=(0, 1),
        dilation=(2, 1),
        groups=a,
    )
    yield _same("conv1d", r(a, 4, c), r(2 * b, 2, 3), stride=2, padding=2, dilation=2, groups=2)
    yield _same(
        "conv_transpose2d", r(a, 4, b, c), r(4, a, 3, 4), stride=2, padding=1, output_padding=(1, 0), groups=2
    )
    yield _same("conv_transpose2d", r(1, a, b, 3), r(a, 2, 2, 2), dilation=3, output_padding=2)
    yield _same("max_pool_2d", r.tied(a, 2, b + 1, c + 1), theirs="max_pool2d", kernel_size=2)
    yield _same(
        "max_pool_2d", r.tied(a, 2, b, c) - 3, theirs="max_pool2d", kernel_size=3, stride=2, padding=1
    )
    yield _same("avg_pool_2d", r(a, 2, b + 1, c + 1), theirs="avg_pool2d", kernel_size=2, stride=3)
    yield _same(
        "avg_pool_2d",
        r(a, 2, b + 2, c + 2),
        theirs="avg_pool2d",
        kernel_size=(3, 2),
        stride=(2, 1),
        padding=1,
    )
    yield _case(
        "global_avg_pool", lambda g, x: g.global_avg_pool(x), lambda t, x: x.mean((2, 3)), r(a, 2, b, c)
    )
    yield _case(
        "upsample_2x",
        lambda g, x: g.upsample_2x(x),
        lambda t, x: fn(t).interpolate(x, scale_factor=2),
        r(a, 2, b, c),
    )


def _views(r, a, b, c):
    for size, step in ((3, 2), (2, 3), (c + 2, 1)):
        yield _case(
            f"unfold {size} {step}",
            lambda g, x, how=(1, size, step): g.unfold(x, *how),
            lambda t, x, how=(1, size, step): x.unfold(*how),
            r(a, c + 2, b),
        )
    yield _case(
        "unfold ids", lambda g, x: g.unfold(x, -1, 2), lambda t, x: x.unfold(-1, 2, 1), r.ids(0, 9, b, c + 1)
    )
    yield _case(
        "diagonal", lambda g, x: g.diagonal(x, -1, 2, 0), lambda t, x: x.diagonal(-1, 2, 0), r(b, a, c + 1)
    )
    yield _case(
        "diag_embed", lambda g, x: g.diag_embed(x, 2, 2, 0), lambda t, x: x.diag_embed(2, 2, 0), r(a, b)
    )


def _volumes(r, a, b, c):
    options = {"stride": (2, 1, 2), "padding": (2, 0, 1), "dilation": (2, 1, 1), "groups": 2}
    yield _same("conv3d", r(a, 4, b, 3, c), r(6, 2, 3, 2, 3), **options)
    yield _same("conv_transpose3d", r(a, 4, b, 3, c), r(4, 3, 3, 2, 3), output_padding=(1, 0, 1), **options)
    options = {"kernel_size": (3, 2, 2), "stride": (2, 2, 1), "padding": (1, 0, 1)}
    yield _same("max_pool_3d", r.tied(a, 2, b, 4, c) - 3, theirs="max_pool3d", **options)
    yield _same("avg_pool_3d", r(a, 2, b + 2, 4, c + 1), theirs="avg_pool3d", **options)


def _resizing(r, a, b, c):
    yield _same("interpolate", r(a, 2, b, c), size=(4, 2 * c), mode="nearest-exact")
    yield _same("interpolate", r(a, 2, 2, b, c), size=(3, 4, 5), mode="trilinear", align_corners=True)
    yield _same("interpolate", r(a, 2, b, c), size=(11, 4), mode="bicubic", antialias=True)
    for kind, draw in (("avg", r), ("max", r.tied)):
        yield _case(
            f"adaptive_{kind}_pool",
            lambda g, x, kind=kind: getattr(g, f"adaptive_{kind}_pool")(x, (3, 4)),
            lambda t, x, kind=kind: getattr(fn(t), f"adaptive_{kind}_pool2d")(x, (3, 4)),
            draw(a, 2, b, c),
        )
    for mode, padding, corners in (("bilinear", "border", True), ("bicubic", "reflection", False)):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield _same("grid_sample", r(a, 3, b, c), r(a, 2, b, 2), **options)
    yield _same("grid_sample", r(a, 4, 2, b, c), r(a, b, 2, 3, 3) * 0.7, align_corners=False)
    yield _same("affine_grid", r(a, 2, 3), size=(a, 1, b, c), align_corners=False)


def _losses(r, a, b, c):
    def entropy(name, logits, labels, weight=None, **options):
        def theirs(t, logits, labels):
            dense = labels.is_floating_point()
            weights = None if weight is None else t.tensor(weight).double()
            flat = labels.flatten(0, -2) if dense else labels.flatten()
            losses = fn(t).cross_entropy(logits.flatten(0, -2), flat, weights, **options)
            return losses.reshape(logits.shape[:-1]) if losses.ndim else losses

        def ours(g, logits, labels):
            return g.cross_entropy_loss(logits, labels, weight=weight, **options)

        return Case(f"cross_entropy_loss {name}", ours, theirs, (logits, labels))

    def some_ignored(ignore):
        labels = r.ids(0, c, a, b + 1)
        labels[0, 0] = ignore
        return labels

    weight = r.between(0.5, 2, c)
    yield entropy("dense", r(b, c) * 3, r.between(0, 1, b, c))
    yield entropy("dense, all options", r(a, b, c), r.between(0, 1, a, b, c), weight, label_smoothing=0.2)
    yield entropy("classes", r(a, b + 1, c) * 3 + 100, some_ignored(-100))
    yield entropy(
        "classes, all options", r(a, b + 1, c), some_ignored(c), weight, ignore_index=c, label_smoothing=0.1
    )
    yield entropy("classes, each", r(a, b + 1, c), some_ignored(-100), reduction="none", label_smoothing=0.3)
    yield entropy("classes, summed", r(b, c), r.ids(0, c, b), weight, reduction="sum")
    yield _same("bce_loss", r.between(0.05, 0.95, b, c), r.between(0, 1, b, c), theirs="binary_cross_entropy")
    yield _same(
        "bce_with_logits_loss",
        r(b, c) * 4,
        r.between(0, 1, b, c),
        theirs="binary_cross_entropy_with_logits",
        reduction="none",
    )
    yield _same("mse_loss", r(b, c), r(b, c))
    yield _same("l1_loss", r.tied(b, c), r.tied(b, c), reduction="sum")


GROUPS = {
    group.__name__[1:]: group
    for group in (
        _pointwise,
        _functions,
        _shape,
        _views,
        _reduce,
        _matmul,
        _norm,
        _attention,
        _images,
        _volumes,
        _resizing,
        _losses,
    )
}


def _as_cases(group):
    return lambda *sizes: (_case(*each) for each in group(*sizes))


GROUPS |= {group.__name__: _as_cases(group) for group in ordering_cases.GROUPS}


@functools.cache
def cases(group, size):
    return list(GROUPS[group](Draw(f"{group} {size}"), *SIZES[size]))
