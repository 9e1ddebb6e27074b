"""The cases of products, norms, attention and losses."""

import functools

import numpy as np

from .pieces import Case, fn, paired, same, syntax


def matmul(r, a, b, c):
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
        yield syntax(f"matmul {name}", lambda x, y: x @ y, r(*left), r(*right))
    yield paired(
        "matmul_at", lambda g, x, y: g.matmul_at(x, y), lambda t, x, y: x.mT @ y, r(a, c, b), r(c, 5)
    )
    yield paired(
        "matmul_bt", lambda g, x, y: g.matmul_bt(x, y), lambda t, x, y: x @ y.mT, r(a, b, c), r(5, c)
    )
    for sizes in ([b // 3, 0, b - b // 3], [0, b]):
        yield paired(
            f"grouped_matmul of {len(sizes)} groups",
            lambda g, *xs: g.grouped_matmul(*xs),
            lambda t, x, w, sizes: t.cat([a @ b for a, b in zip(x.split(sizes.tolist()), w, strict=True)]),
            r(b, c),
            r(len(sizes), c, a),
            np.array(sizes, "int32"),
        )


def norm(r, a, b, c):
    yield paired(
        "layer_norm",
        lambda g, *xs: g.layer_norm(*xs, 1e-2),
        lambda t, x, *ws: fn(t).layer_norm(x, [c], *ws, 1e-2),
        r(a, b, c) + 3,
        r(c),
        r(c),
    )
    yield paired(
        "layer_norm of two axes",
        lambda g, x, w: g.layer_norm(x, w),
        lambda t, x, w: fn(t).layer_norm(x, [3, c], w),
        r(a, 3, c),
        r(3, c),
    )
    yield paired(
        "rms_norm",
        lambda g, x, w: g.rms_norm(x, w, 1e-2),
        lambda t, x, w: fn(t).rms_norm(x, [c], w, 1e-2),
        r(a, b, c),
        r(c),
    )
    yield paired(
        "group_norm",
        lambda g, x, *ws: g.group_norm(x, a, *ws),
        lambda t, x, *ws: fn(t).group_norm(x, a, *ws),
        r(2, 3 * a, b, 3),
        r(3 * a),
        r(3 * a),
    )
    yield paired(
        "batch_norm",
        lambda g, *xs: g.batch_norm(*xs),
        lambda t, x, *ws: fn(t).batch_norm(x, None, None, *ws, True),
        r(a, b, 3, c) + 2,
        r(b),
        r(b),
    )
    yield paired(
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


def attention(r, a, b, c):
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
    yield paired(
        "rope", lambda g, x: g.rope(x, 100.0, 3), lambda t, x: rope_oracle(t, x, 100.0, 3), r(a, 2, c, 2 * b)
    )
    yield paired(
        "rope at a tensor",
        lambda g, x, at: g.rope(x, 50.0, at),
        lambda t, x, at: rope_oracle(t, x, 50.0, at),
        r(a, b, 2 * c),
        r.ids(1, 9),
    )


def losses(r, a, b, c):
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
    yield same("bce_loss", r.between(0.05, 0.95, b, c), r.between(0, 1, b, c), theirs="binary_cross_entropy")
    yield same(
        "bce_with_logits_loss",
        r(b, c) * 4,
        r.between(0, 1, b, c),
        theirs="binary_cross_entropy_with_logits",
        reduction="none",
    )
    yield same("mse_loss", r(b, c), r(b, c))
    yield same("l1_loss", r.tied(b, c), r.tied(b, c), reduction="sum")
