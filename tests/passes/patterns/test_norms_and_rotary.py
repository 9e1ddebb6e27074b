import numpy as np
import pytest

from support.patterns import found_in

ANGLES = np.arange(5)[:, None] * 0.3 ** np.arange(3)


def heads_first(g, x):
    return g.transpose(x, (0, 2, 1, 3))


def turned(g, x, angles, first=slice(3), second=slice(3, 6)):
    angles = g.concat([angles, angles], -1)
    return x * g.cos(angles) + g.concat([-x[..., second], x[..., first]], -1) * g.sin(angles)


def by_halves(g, x, angles, sign=1):
    first, second, cos, sin = x[..., :3], x[..., 3:], g.cos(angles), g.sin(angles)
    other = first * sin + second * cos if sign > 0 else first * cos + second * sin
    return g.concat([first * cos - second * sin, other], -1)


@pytest.mark.parametrize("rotary", [turned, by_halves])
def test_a_rotary_embedding_takes_the_form_of_rope(rotary):
    found = found_in(lambda g, x: rotary(g, heads_first(g, x), g._constant(ANGLES)), (2, 5, 4, 6))
    own = found_in(lambda g, x: g.rope(heads_first(g, x), 0.3**-3), (2, 5, 4, 6))
    np.testing.assert_allclose(found.output, own.output, atol=1e-5)
    assert not found.ops("concat") and not found.ops("cos")
    assert [x.shape for x in found.ops("slice")] == [x.shape for x in own.ops("slice")]


@pytest.mark.parametrize("rotary", [turned, by_halves])
def test_learned_angles_keep_their_gradient(rotary):
    assert found_in(rotary, (2, 5, 6), (5, 3)).record.rules == {"rotary": 1}


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x, angles: turned(g, x, angles, slice(3, 6), slice(3)),
        lambda g, x, angles: turned(g, x, angles, slice(0, 6, 2), slice(1, 6, 2)),
        lambda g, x, angles: by_halves(g, x, angles, -1),
    ],
)
def test_other_pairings_stay(build):
    assert not found_in(build, (2, 5, 6), (5, 3)).record.rules


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (lambda g, x: (x - g.mean(x, -1, True)) / g.sqrt(g.var(x, -1, True) + 1e-5), "division-by-root"),
        (lambda g, x: (x - g.mean(x, -1, True)) * g.rsqrt(1e-5 + g.var(x, -1, True)), "variance"),
    ],
)
def test_a_layer_norm_takes_the_form_of_the_built_in_one(build, rule):
    found, own = found_in(build, (5, 7)), found_in(lambda g, x: g.layer_norm(x), (5, 7))
    assert found.record.rules[rule] == 1 and not own.record.rules
    assert sorted(x.op for x in found.program.values) == sorted(x.op for x in own.program.values)


def test_an_rms_norm_multiplies():
    found = found_in(lambda g, x: x / g.sqrt(g.mean(x**2, -1, True) + 1e-5), (5, 7))
    assert found.ops("rsqrt") and not found.ops("sqrt")


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.rsqrt(g.mean((x - g.mean(x, 0, True)) ** 2, 1, True) + 1e-5),
        lambda g, x: g.rsqrt(g.mean((x - g.mean(x, 1)) ** 2, 1, True) + 1e-5),
        lambda g, x: g.rsqrt(g.mean((x - g.sum(x, 1, True) / 3) ** 2, 1, True) + 1e-5),
        lambda g, x: g.rsqrt(g.mean((x - g.mean(x * 2, 1, True)) ** 2, 1, True) + 1e-5),
        lambda g, x: x / g.sqrt(x * x + 1),
    ],
)
def test_what_is_not_a_variance_stays(build):
    assert not found_in(build, (5, 5)).record.rules


def test_only_a_check_of_fixed_ids_is_settled():
    def build(g, table, ids):
        return g.embedding(g.cumsum(np.ones(3, "int32"), 0), table) + g.embedding(ids + 1, table)

    found = found_in(build, (5, 2), ids=np.arange(3, dtype="int32"))
    assert found.record.rules == {"settled-check": 1} and len(found.ops("max")) == 1
