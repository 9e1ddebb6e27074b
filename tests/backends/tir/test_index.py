import itertools
import random

from gradkiln.backends.tir.index import Index, below, flatten, unflatten, within


def random_index(rng, variables, depth):
    """An index, and the same arithmetic on plain integers."""
    if depth == 0:
        var = rng.choice(variables)
        return var, lambda values: values[var]
    (a, f), (b, g) = random_index(rng, variables, depth - 1), random_index(rng, variables, depth - 1)
    n, c = rng.choice([1, 2, 3, 4, 6, 8, 12]), rng.randint(-9, 9)
    return rng.choice(
        [
            (a * n + b, lambda v: f(v) * n + g(v)),
            (a * n - b + c, lambda v: f(v) * n - g(v) + c),
            (a // n, lambda v: f(v) // n),
            (a % n, lambda v: f(v) % n),
            (flatten([a // n, a % n], [99, n]), f),
        ]
    )


def test_simplified_indices_keep_their_value_range_and_guards():
    rng = random.Random(0)
    for _ in range(600):
        extents = [rng.choice([2, 3, 4, 7]) for _ in range(3)]
        variables = [Index.variable(None, extent) for extent in extents]
        index, exact = random_index(rng, variables, rng.randint(1, 4))
        extent = rng.choice([1, 3, 4, 8, 12])
        inside, guard = within(index, extent)
        digits = unflatten(inside, [extent // 4, 4] if extent % 4 == 0 else [extent, 1])
        for point in itertools.product(*map(range, extents)):
            values = dict(zip(variables, point, strict=True))
            expected = exact(values)
            assert index.lo <= index.at(values) == expected <= index.hi
            assert all(slack.at(values) >= 0 for slack in guard) == (0 <= expected < extent)
            if 0 <= expected < extent:
                assert inside.at(values) == expected
                assert tuple(d.at(values) for d in digits) == divmod(expected, 4 if extent % 4 == 0 else 1)


def test_a_reshape_there_and_back_leaves_no_division():
    position = Index.variable(None, 210)
    assert flatten(unflatten(position, [2, 3, 5, 7]), [2, 3, 5, 7]) == position


def test_lanes_share_their_guard_and_stay_contiguous():
    vector = Index.variable(None, 256) * 4
    lanes = [within(vector + lane, 784) for lane in range(4)]
    assert len({guard for _, guard in lanes}) == 1
    assert [index % 28 - lanes[0][0] % 28 for index, _ in lanes] == [Index.of(lane) for lane in range(4)]
    assert below(vector + Index.variable(None, 4), 784) == lanes[0][1]
