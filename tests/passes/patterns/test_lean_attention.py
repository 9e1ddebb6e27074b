import math

import numpy as np
import pytest

from support.patterns import found_in

N = 19
HEADS = [(2, 4, N, 6)] * 3
LOWEST = float(np.finfo("float32").min)
AHEAD = np.arange(N) - np.arange(N)[:, None]
# The first text is padded on the left, so that a causal mask leaves its first queries no key.
PRESENT = np.stack([np.arange(N) >= 3, np.arange(N) < 15]).reshape(2, 1, 1, N)


def with_bias(g, q, k, v, bias):
    bias = g._float(bias)
    bias = g.reshape(bias, (1,) * (4 - len(bias.shape)) + bias.shape)
    return g._emit("attention", q, k, v, bias, scale=0.4, causal=False, window=0)


def form(found):
    y = found.attention
    return y.attrs["causal"], y.attrs["window"], [(x.dtype, x.shape) for x in y.args[3:]]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (AHEAD <= 0, (True, 0, [])),
        ((AHEAD <= 0) & (AHEAD > -5), (True, 5, [])),
        (abs(AHEAD) < 3, (False, 3, [])),
        (AHEAD < N, (False, 0, [])),
        (AHEAD < 0, (True, 0, [("bool", (1, 1, N, N))])),
        (AHEAD <= 1, (False, 0, [("bool", (1, 1, N, N))])),
        (AHEAD >= 0, (False, 0, [("bool", (1, 1, N, N))])),
        ((AHEAD <= 0) | (AHEAD == N - 1), (False, 0, [("bool", (1, 1, N, N))])),
    ],
)
def test_a_fixed_mask_becomes_a_band_only_as_far_as_it_is_one(mask, expected):
    assert form(found_in(lambda g, q, k, v: g.attention(q, k, v, mask=mask), *HEADS)) == expected


def test_padding_is_all_that_is_left_of_a_mask_of_positions():
    def build(g, q, k, v, present):
        positions = g.cumsum(np.ones(N, "int32"), 0)
        hidden = (positions > positions[:, None]) | ~present
        return g.attention(q, k, v, mask=~g.broadcast_to(hidden[:, 0], (2, N, N))[:, None])

    assert form(found_in(build, *HEADS, present=PRESENT)) == (True, 0, [("bool", (2, 1, 1, N))])


def test_a_mask_that_is_causal_or_something_else_stays():
    def build(g, q, k, v, prefix):
        return g.attention(q, k, v, mask=prefix | (AHEAD <= 0))

    assert not found_in(build, *HEADS, prefix=PRESENT).record.rules


@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e9])
def test_a_bias_that_only_hides_becomes_a_band(fill):
    def build(g, q, k, v):
        return with_bias(g, q, k, v, np.triu(np.full((N, N), fill, "float32"), 1))

    assert form(found_in(build, *HEADS)) == (True, 0, [])


def test_a_bias_that_may_not_hide_stays():
    def build(g, q, k, v):
        return with_bias(g, q, k, v, g.where(AHEAD <= 0, 0.0, -10.0))

    assert not found_in(build, *HEADS).record.rules


def test_rows_that_a_finite_bias_hides_whole_keep_their_values_and_gradients():
    def build(g, q, k, v, present):
        return with_bias(g, q, k, v, g.where(present & (AHEAD <= 0), 0.0, LOWEST))

    found = found_in(build, *HEADS, present=PRESENT)
    assert form(found) == (False, 0, [("bool", (2, 1, N, N)), ("float32", (2, 1, N, 1))])
    assert found.output[0, :, 0].all()


def test_a_learned_bias_is_parted_from_its_causal_mask():
    def build(g, q, k, v, table):
        learned = g.transpose(g.embedding(abs(AHEAD).astype("int32"), table), (2, 0, 1))
        return with_bias(g, q, k, v, g.where(g.broadcast_to(AHEAD <= 0, (2, 1, N, N)), learned, LOWEST))

    assert form(found_in(build, *HEADS, (N, 4))) == (True, 0, [("float32", (1, 4, N, N))])


@pytest.mark.parametrize("given", ["bool", "float32"])
def test_two_finite_biases_may_hide_a_row_between_them(given):
    def build(g, q, k, v, padding):
        padding = g.where(padding, 0.0, LOWEST) if given == "bool" else padding
        return with_bias(g, q, k, v, padding + g.where(AHEAD <= 0, 0.0, LOWEST))

    padding = PRESENT if given == "bool" else np.where(PRESENT, 0, LOWEST).astype("float32")
    assert not found_in(build, *HEADS, padding=padding).attention.attrs["causal"]


def repeated(g, x, axis, inner=True):
    spread = g.reshape(x, (*x.shape[: axis + inner], 1, *x.shape[axis + inner :]))
    spread = g.broadcast_to(spread, (*x.shape[: axis + inner], 2, *x.shape[axis + inner :]))
    return g.reshape(spread, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))


def heads_first(g, x):
    return g.transpose(x, (0, 2, 1, 3))


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda g, x: repeated(g, x, 1), 2),
        (lambda g, x: heads_first(g, repeated(g, heads_first(g, x), 2)) * 0.5, 2),
        (lambda g, x: g._emit("take", x, g._constant([0, 0, 1, 1]), axis=1), 2),
        (lambda g, x: g.broadcast_to(x[:, :1], (2, 4, N, 6)), 1),
        (lambda g, x: repeated(g, x, 1, inner=False), 4),
        (lambda g, x: g._emit("take", x, g._constant([0, 1, 1, 1]), axis=1), 4),
        (lambda g, x: repeated(g, x, 1) * np.arange(4.0).reshape(4, 1, 1), 4),
    ],
)
def test_only_heads_that_are_repeated_in_place_become_groups(repeat, heads):
    def build(g, q, k, v):
        return g.attention(q, repeat(g, k), repeat(g, v))

    found = found_in(build, HEADS[0], (2, 2, N, 6), (2, 2, N, 6))
    assert [x.shape[1] for x in found.attention.args] == [4, heads, heads]
