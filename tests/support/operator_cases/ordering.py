"""The cases of operators that sort, scatter and scan, and of einsum."""

import numpy as np

from .pieces import paired


def _both(pair):
    """Values and positions in one tensor."""
    return pair[0] + pair[1] * 0.25


def _ours(g, pair):
    return _both([pair[0], g.cast(pair[1], "float32")])


def _with_positions(name, x, *args, **theirs):
    return paired(
        f"{name} {args}",
        lambda g, x: _ours(g, getattr(g, name)(x, *args)),
        lambda t, x: _both(getattr(t, name)(x, **theirs) if theirs else getattr(t, name)(x, *args)),
        x,
    )


def ordering(r, a, b, c):
    yield _with_positions("sort", r.tied(a, b, c), 1, dim=1, stable=True)
    yield _with_positions("sort", r.tied(b, c), -1, True, descending=True, stable=True)
    yield paired(
        "argsort", lambda g, i: g.argsort(i), lambda t, i: i.argsort(stable=True), r.ids(-3, 3, b, c)
    )
    yield _with_positions("topk", r(b, c), min(c, 2))
    yield _with_positions("topk", r(c, b), c // 2 + 1, 0, False)
    yield _with_positions("kthvalue", r(a, b, c), b // 2 + 1, 1)
    yield _with_positions("median", r.tied(a, b + 1, c), 1, True)
    yield _with_positions("mode", r.tied(b, c), 0)
    yield paired("median of all", lambda g, x: g.median(x), lambda t, x: x.median(), r.tied(b, c + 1))
    for way in ("linear", "lower", "higher", "nearest", "midpoint"):
        yield paired(
            f"quantile {way}",
            lambda g, x, way=way: g.quantile(x, [0, 0.25, 0.3125, 1], 1, interpolation=way),
            lambda t, x, way=way: x.quantile(t.tensor([0, 0.25, 0.3125, 1]).double(), 1, interpolation=way),
            r(a, c, 2),
        )
    yield paired(
        "searchsorted",
        lambda g, *xs: g.searchsorted(*xs, right=True),
        lambda t, *xs: t.searchsorted(*xs, right=True),
        np.sort(r.tied(a, c)),
        r.tied(a, b),
    )
    yield paired(
        "bucketize",
        lambda g, *xs: g.bucketize(*xs),
        lambda t, *xs: t.bucketize(*xs),
        r.ids(-4, 4, a, c),
        np.sort(r.ids(-3, 3, b)),
    )


def cumulative(r, a, b, c):
    with_zeros = r.between(0.7, 1.3, a, c, b) * (r(a, c, b) < 1.5)
    yield paired("cumprod", lambda g, x: g.cumprod(x, 1), lambda t, x: x.cumprod(1), with_zeros)
    yield paired(
        "cumprod of ints", lambda g, i: g.cumprod(i, 0), lambda t, i: i.cumprod(0), r.ids(-2, 4, b, c)
    )
    yield _with_positions("cummax", r.tied(b, c), 1)
    yield _with_positions("cummin", r.tied(a, b, c), 1)
    yield paired(
        "logcumsumexp", lambda g, x: g.logcumsumexp(x, -1), lambda t, x: x.logcumsumexp(-1), r(b, c) * 3
    )

    def in_turn(t, factors, terms):
        states = [terms[-1]]
        for n in reversed(range(b - 1)):
            states.insert(0, factors[n] * states[0] + terms[n])
        return t.stack(states)

    yield paired(
        "linear_recurrence",
        lambda g, *xs: g.linear_recurrence(*xs, 0, reverse=True),
        in_turn,
        r.between(-1, 1, b, 1),
        r(b, c),
    )


def _scatters(r, a, b, c):
    for reduce in ("sum", "prod", "mean", "amax", "amin"):
        for keeps in (True, False):
            draw = r.tied if reduce in ("amax", "amin") else r
            yield paired(
                f"scatter {reduce} {keeps}",
                lambda g, *xs, how=(reduce, keeps): g.scatter(*xs, 1, *how),
                lambda t, x, *rest, r=reduce, k=keeps: x.scatter_reduce(1, *rest, r, include_self=k),
                draw(a + keeps, b),
                r.ids(0, b, a, b + 3),
                draw(a, b + 3),
            )
    for reduce in ("mean", "amin"):
        yield paired(
            f"scatter {reduce} of ints",
            lambda g, *xs, reduce=reduce: g.scatter(*xs, 0, reduce),
            lambda t, x, *rest, reduce=reduce: x.scatter_reduce(0, *rest, reduce),
            r.ids(-9, 9, b, a),
            r.ids(0, b, c, a),
            r.ids(-9, 9, c, a),
        )
    yield paired(
        "scatter",
        lambda g, *xs: g.scatter(*xs, -1),
        lambda t, x, *rest: x.scatter(-1, *rest),
        r(a, c),
        r.ids(0, c, a, b),
        r(a, b),
    )
    yield paired(
        "scatter of a flag",
        lambda g, m, i: g.scatter(m, i, True, 0),
        lambda t, m, i: m.scatter(0, i, True),
        r.flags(b, c),
        r.ids(0, b, 2, c),
    )


def indexing(r, a, b, c):
    for count in (2, 11):
        yield paired(
            f"gather {count}",
            lambda g, x, i: g.gather(x, i, 1),
            lambda t, x, i: x.gather(1, i),
            r(a + 1, b, c),
            r.ids(0, b, a, count, c),
        )
    yield paired(
        "one_hot",
        lambda g, i: g.one_hot(i, c),
        lambda t, i: t.nn.functional.one_hot(i, c),
        r.ids(0, c, a, b),
    )
    yield from _scatters(r, a, b, c)
    yield paired(
        "index_reduce",
        lambda g, *xs: g.index_reduce(*xs, 1, "amax"),
        lambda t, x, i, y: x.scatter_reduce(1, i[:, None].expand(y.shape), y, "amax"),
        r.tied(a, b, 2),
        r.ids(0, b, c),
        r.tied(a, c, 2),
    )
    yield paired(
        "index_put",
        lambda g, x, i, j, y: g.index_put(x, [i, j], y),
        lambda t, x, i, j, y: x.index_put((i, j), y),
        r(a, b, c),
        r.ids(-a, a, 3, 1),
        r.ids(-b, b, 2),
        r(3, 2, c),
    )
    yield paired(
        "masked_scatter",
        lambda g, *xs: g.masked_scatter(*xs),
        lambda t, x, *rest: x.masked_scatter(*rest),
        r(b, c),
        r.flags(c),
        r(c, b),
    )
    for mode in ("sum", "mean", "max"):
        for offsets in ([], [np.array([0, 0, c // 3, c], "int32")]):
            yield paired(
                f"embedding_bag {mode} {len(offsets)}",
                lambda g, *xs, mode=mode: g.embedding_bag(*xs, mode=mode, padding_idx=-1),
                # PyTorch's has no second derivative.
                lambda t, *xs, mode=mode: _bags(t, mode, *xs),
                r.ids(0, b, *((c,) if offsets else (c, 2))),
                r(b, a),
                *offsets,
            )


def _bags(t, mode, ids, table, offsets=None):
    bags = ids if offsets is None else ids.tensor_split(offsets[1:])
    rows = [table[bag[bag != len(table) - 1]] for bag in bags]
    reduce = {"sum": t.sum, "mean": t.mean, "max": t.amax}[mode]
    return t.stack([reduce(each, 0) if len(each) else table[0] * 0 for each in rows])


def einsum(r, a, b, c):
    yield paired("stack", lambda g, *xs: g.stack(xs, -2), lambda t, *xs: t.stack(xs, -2), r(b, c), r(b, c))
    for equation, *operands in [
        ("bij, bkj -> kbi", r(a, b, c), r(a, 2, c)),
        ("ij,jk,k", r(b, c), r(c, a), r(a)),
        ("...ii,...i->...", r(a, 1, b, b), r(2, b)),
        ("ij,ij->", r(b, c), r(1, c)),
        ("iji,k->kj", r(b, a, b), r(c)),
        ("ij,jk", r.ids(-3, 4, a, b), r.ids(-3, 4, b, c)),
    ]:
        yield paired(
            f"einsum {equation}",
            lambda g, *xs, equation=equation: g.einsum(equation, *xs),
            lambda t, *xs, equation=equation: t.einsum(equation, *xs),
            *operands,
        )
