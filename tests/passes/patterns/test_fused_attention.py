import math

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir.program import read
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.patterns import patterns

from support.patterns import found_in, graph_of
from support.plans import SERIAL

N = 19
HEADS = [(2, 3, N, 6)] * 3
LOWEST = float(np.finfo("float32").min)
FUTURE = np.arange(N) > np.arange(N)[:, None]
PRESENT = np.stack([np.arange(N) >= 3, np.arange(N) < 15]).reshape(2, 1, 1, N)


def spelt(change):
    return lambda g, q, k, v, *more: g.softmax(change(g, g.matmul_bt(q, k), *more)) @ v


@pytest.mark.parametrize(
    ("change", "attrs"),
    [
        (lambda g, s: s / 4, {"scale": 0.25, "causal": False}),
        (lambda g, s: g.where(FUTURE, -math.inf, 0.5 * s), {"scale": 0.5, "causal": True}),
        (lambda g, s: g.where(~FUTURE, s, -1e9) / 8, {"scale": 0.125, "causal": True}),
        (lambda g, s: s - FUTURE.astype("float32") * 1e30, {"scale": 1, "causal": True}),
        (lambda g, s: g.tanh(s * 0.5 / 4) * 4, {"scale": 0.5, "softcap": 4}),
    ],
)
def test_products_around_a_softmax_become_attention(change, attrs):
    found = found_in(spelt(change), *HEADS)
    assert attrs.items() <= found.attention.attrs.items()
    assert len(found.attention.args) == 3 and not found.ops("matmul") and not found.record.missed


def test_heads_may_be_merged_with_the_batch_and_scaled_first():
    def build(g, q, k, v, bias, present):
        q, k, v = (g.reshape(x, (6, N, 6)) for x in (q, k, v))
        scores = g.reshape(g.matmul_bt(q * 0.5, k / 2), (2, 3, N, N))
        scores = g.where(present, (scores + bias) * 2, -math.inf)
        return g.softmax(g.reshape(scores, (6, N, N))) @ v

    y = found_in(build, *HEADS, (3, N, N), present=PRESENT).attention
    assert y.attrs["scale"] == 0.5
    assert [x.shape for x in y.args[3:]] == [(2, 1, 1, N), (1, 3, N, N)]


def test_keys_that_the_product_broadcasts_become_groups():
    found = found_in(spelt(lambda g, s: s), (2, 3, 2, N, 6), (2, 3, 1, N, 6), (2, 3, 1, N, 6))
    assert [x.shape[:2] for x in found.attention.args] == [(6, 2), (6, 1), (6, 1)]


@pytest.mark.parametrize("fill", [LOWEST, -1e9, -math.inf])
@pytest.mark.parametrize("added", [False, True])
def test_a_row_that_is_masked_whole_gives_what_the_written_form_gives(fill, added):
    def change(g, scores, present):
        seen = present & ~FUTURE
        return scores + g.where(seen, 0.0, fill) if added else g.where(seen, scores, fill)

    found = found_in(spelt(change), *HEADS, present=PRESENT, gradients=fill > -math.inf)
    assert found.attention and np.isnan(found.output[0, :, :3]).all() == (fill == -math.inf)


def test_a_softmax_that_guards_its_masked_rows_gives_zeros():
    def build(g, q, k, v, present):
        scores = g.where(present & ~FUTURE, g.matmul_bt(q, k), -math.inf)
        hidden = g.min(g.equal(scores, -math.inf), -1, True)
        return g.where(hidden, 0.0, g.softmax(g.where(hidden, 0.0, scores))) @ v

    found = found_in(build, *HEADS, present=PRESENT)
    assert found.attention.attrs["causal"] and not found.output[0, :, :3].any()


def weights_read_twice(g, q, k, v):
    weights = g.softmax(g.matmul_bt(q, k))
    return weights @ v + weights[..., :6]


def penalised(g, q, k, v):
    return g.grad(g.sum(g.softmax(g.matmul_bt(q, k)) @ v), q)


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (weights_read_twice, "read elsewhere"),
        (penalised, "differentiated again"),
        (spelt(lambda g, s: g.where(FUTURE, -5.0, s)), "a fill of -5"),
        (spelt(lambda g, s: g.tanh(s + FUTURE.astype("float32"))), "capped after"),
        (spelt(lambda g, s: s * -1.0), "scaled by -1"),
        (spelt(lambda g, s: g.relu(s)), "not a product"),
        (spelt(lambda g, s: s + s * 2), "read elsewhere"),
        (lambda g, q, k, v: g.softmax(g.matmul_bt(q, k), -2) @ v, "not over the last axis"),
        (lambda g, q, k, v: g.where(FUTURE, 0.0, g.softmax(g.matmul_bt(q, k))) @ v, "go through where"),
        (lambda g, q, k, v: g.softmax(g.matmul_bt(q, k))[..., 1:] @ v[:, :, 1:], "go through slice"),
        (lambda g, q, k, v: g.matmul_bt(g.transpose(v, [0, 1, 3, 2]), g.softmax(g.matmul_bt(q, k))), "right"),
    ],
)
def test_what_cannot_be_fused_stays_and_is_reported_with_its_line(build, why):
    found = found_in(build, *HEADS)
    (missed,) = found.record.missed
    assert not found.ops("attention") and why in missed and "test_fused_attention.py:" in missed


def test_a_softmax_of_no_product_is_not_attention():
    found = found_in(lambda g, gates, v: (g.softmax(gates) * 2) @ v, (2, 3, N, N), HEADS[0])
    assert not found.record.rules and not found.record.missed


@pytest.mark.parametrize(("width", "count"), [(256, 0), (264, 1)])
def test_heads_that_are_too_wide_for_tensor_cores_are_reported(width, count):
    graph, _ = graph_of(lambda g, q: g.attention(q, q, q), [(1, 1, N, width)], {})
    context = PassContext(spec_for("sm_90"), precision=Precision("bf16"))
    patterns(lower(graph, sizes={}, training=True, outputs=[1]), context)
    assert ["wider than 256, at test_fused" in text for text in context.record.missed] == [True] * count


def random_mask(g, rng, fed, depth=0):
    """Fixed or fed, and spread along any axes. Many hide some rows whole."""
    ahead = np.arange(N) - np.arange(N)[:, None]
    shape = [rng.choice([size, 1]) for size in (2, 3, N, N)][rng.integers(3) :]
    match rng.integers(3 if depth > 1 else 5):
        case 0:
            return g.constant((ahead <= rng.choice([0, 0, -1, 2])) & (ahead > -rng.choice([N, 1, 4])))
        case 1:
            return g.constant(rng.random(shape) < rng.choice([0.1, 0.8]))
        case 2:
            return g.reshape(fed[: math.prod(shape)], shape)
        case 3:
            return ~(~random_mask(g, rng, fed, depth + 1) | ~random_mask(g, rng, fed, depth + 1))
    return g.equal(g.where(random_mask(g, rng, fed, depth + 1), 0.0, -1e9), 0.0)


@pytest.mark.parametrize("seed", range(30))
def test_random_masks_and_biases_give_what_is_written(seed):
    rng = np.random.default_rng(seed)
    fill = [LOWEST, -1e9, -math.inf][seed % 3]

    def change(g, scores, bias, fed):
        steps = [
            lambda x: g.where(random_mask(g, rng, fed), x, fill),
            lambda x: x + g.where(random_mask(g, rng, fed), 0.0, fill),
            lambda x: g.where(~random_mask(g, rng, fed), fill, bias) + x,
            lambda x: x * 0.5,
        ]
        for step in rng.choice(steps, rng.integers(1, 4)):
            scores = step(scores)
        return scores

    fed = rng.random(6 * N * N) < 0.7
    found = found_in(spelt(change), *HEADS, (3, 1, N), fed=fed, gradients=fill > -math.inf)
    assert found.ops("attention") or found.record.missed


def test_a_build_reports_what_it_missed():
    graph, _ = graph_of(spelt(lambda g, s: g.relu(s)), HEADS, {})
    session, report = gk.build_session_with_report(graph, device="cpu")
    with session:
        assert "stores its scores" in str(report) and "g.softmax(change(" in report.missed[0]


def test_dropout_is_fused_and_still_checked():
    def build(g, q, k, v, present):
        scores = g.where(present & ~FUTURE, g.matmul_bt(q, k), LOWEST)
        return g.dropout(g.softmax(scores), 0.25) @ v

    graph, _ = graph_of(build, HEADS, {"present": PRESENT})
    written = lower(graph, sizes={}, training=True, outputs=[1])
    (fused,) = (x for x in read(patterns(written, PassContext(SERIAL))).values if x.op == "attention")
    assert fused.attrs["dropout"] == 0.25
    report = gk.check(graph, "cpu", inputs={"present": PRESENT})
    assert report, str(report)
