"""The cases of operators that move elements, and of reductions."""

from .pieces import fn, paired, same, syntax


def _scatter_oracle(t, x, ids, updates):
    return x.index_add(1, ids.flatten() % x.shape[1], updates.flatten(1, 2))


def shape(r, a, b, c):
    yield same("reshape", r(a, b, c), shape=(-1, a))
    yield same("tile", r(b, c))._replace(
        ours=lambda g, x: g.tile(x, (2, 1, 3)), theirs=lambda t, x: x.tile(2, 1, 3)
    )
    yield same("broadcast_to", r(b, 1))._replace(
        ours=lambda g, x: g.broadcast_to(x, [a, b, c]), theirs=lambda t, x: x.expand(a, b, c)
    )
    yield paired("transpose", lambda g, x: g.transpose(x), lambda t, x: x.permute(2, 1, 0), r(a, b, c))
    yield paired(
        "transpose axes", lambda g, x: g.transpose(x, [1, -1, 0]), lambda t, x: x.permute(1, 2, 0), r(a, b, c)
    )
    yield paired(
        "concat",
        lambda g, x, y: g.concat([x, y, x], -2),
        lambda t, x, y: t.cat([x, y, x], -2),
        r(a, b, c),
        r(a, 2, c),
    )
    yield paired(
        "split evenly",
        lambda g, x: g.sub(*g.split(x, 2, -1)),
        lambda t, x: t.sub(*x.chunk(2, -1)),
        r(b, 2 * c),
    )
    yield paired(
        "split at positions", lambda g, x: g.split(x, [1, b + 1])[1], lambda t, x: x[1 : b + 1], r(b + 3, c)
    )
    yield paired("slice", lambda g, x: g.slice(x, 1, 1, None, 3), lambda t, x: x[:, 1::3], r(b, c + 1))
    yield paired(
        "slice backwards", lambda g, x: x[::-1, -2::-2], lambda t, x: x.flip(0, 1)[:, 1::2], r(b, c + 2)
    )
    yield paired("reverse", lambda g, x: x[..., ::-1], lambda t, x: x.flip(-1), r(b, c))
    yield syntax("index", lambda x: x[-1, None, ..., : c + 5], r(a, b, c))
    yield syntax("index by ids", lambda x, i: x[i], r(b, c), r.ids(-b, b, a))
    yield paired(
        "pad",
        lambda g, x: g.pad(x, [(1, 0), (2, 3)], 1.5),
        lambda t, x: fn(t).pad(x, (2, 3, 1, 0), value=1.5),
        r(b, c),
    )
    yield paired("pad all", lambda g, x: g.pad(x, (1, 2)), lambda t, x: fn(t).pad(x, (1, 2, 1, 2)), r(b, c))
    yield same("take", r(b, c), r.ids(-b * c, b * c, a, 5))
    yield paired(
        "take along", lambda g, x, i: g.take(x, i, 1), lambda t, x, i: x[:, i], r(a, b, c), r.ids(-b, b, 2, 5)
    )
    yield paired(
        "take computed",
        lambda g, x, i: g.take(x, i - 1, -1),
        lambda t, x, i: x[:, i - 1],
        r(b, c),
        r.ids(0, c, 5),
    )
    yield same("embedding", r.ids(0, b, a, c), r(b, 5))
    yield paired(
        "scatter_add",
        lambda g, *xs: g.scatter_add(*xs, axis=1),
        _scatter_oracle,
        r(a, b, c),
        r.ids(-b, b, 2, 5),
        r(a, 2, 5, c),
    )


def views(r, a, b, c):
    for size, step in ((3, 2), (2, 3), (c + 2, 1)):
        yield paired(
            f"unfold {size} {step}",
            lambda g, x, how=(1, size, step): g.unfold(x, *how),
            lambda t, x, how=(1, size, step): x.unfold(*how),
            r(a, c + 2, b),
        )
    yield paired(
        "unfold ids", lambda g, x: g.unfold(x, -1, 2), lambda t, x: x.unfold(-1, 2, 1), r.ids(0, 9, b, c + 1)
    )
    yield paired(
        "diagonal", lambda g, x: g.diagonal(x, -1, 2, 0), lambda t, x: x.diagonal(-1, 2, 0), r(b, a, c + 1)
    )
    yield paired(
        "diag_embed", lambda g, x: g.diag_embed(x, 2, 2, 0), lambda t, x: x.diag_embed(2, 2, 0), r(a, b)
    )


def reduce(r, a, b, c):
    yield same("prod", r.between(0.5, 1.5, a, b, c) * (r(a, b, c) < 1.5), axis=1)
    for name, theirs, draw in (
        ("sum", "sum", r),
        ("mean", "mean", r),
        ("max", "amax", r.tied),
        ("min", "amin", r.tied),
    ):
        yield same(name, draw(a, b, c), theirs=theirs, axis=(0, -1))
        yield same(name, draw(a, b, c), theirs=theirs, axis=1, keepdims=True)
    yield paired("max of all", lambda g, x: g.max(x), lambda t, x: x.max(), r(b, c))
    yield paired("var", lambda g, x: g.var(x, -1), lambda t, x: x.var(-1, correction=0), r(b, c) + 10)
    yield paired(
        "var ddof", lambda g, x: g.var(x, 0, True, ddof=1), lambda t, x: x.var(0, keepdim=True), r(b + 1, c)
    )
    yield same("argmax", r.tied(a, b, c), axis=1)
    yield same("argmax", r.tied(b, c))
    yield paired("count", lambda g, m: g.sum(m, 0), lambda t, m: m.sum(0), r.flags(b, c))
    yield paired("cumsum", lambda g, x: g.cumsum(x, 1), lambda t, x: x.cumsum(1), r(a, b, c))
    yield paired(
        "cumsum of what follows",
        lambda g, x: g.cumsum(x, -1, reverse=True, exclusive=True),
        lambda t, x: x.flip(-1).cumsum(-1).flip(-1) - x,
        r(b, c),
    )
    yield paired("running count", lambda g, m: g.cumsum(m, 0), lambda t, m: m.cumsum(0), r.flags(b, c))
    yield same("sum_all", r(a, b, c), theirs="sum")
    yield same("mean_all", r(a, b, c), theirs="mean")
    yield paired("softmax", lambda g, x: g.softmax(x), lambda t, x: x.softmax(-1), r(b, c) + 200)
    yield paired("softmax down", lambda g, x: g.softmax(x, 0), lambda t, x: x.softmax(0), r(a, b, c))
    yield paired(
        "log_softmax", lambda g, x: g.log_softmax(x, 1), lambda t, x: x.log_softmax(1), r(a, b, c) * 5
    )
