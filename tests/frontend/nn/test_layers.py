import numpy as np
import pytest

from gradkiln.frontend import nn
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.analysis.traversal import ordered
from gradkiln.frontend.graph import Graph
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.state import slots
from gradkiln.ir.support.errors import GraphError, ShapeError

from support.models import F, attention, linear, random_weights, torch

RNG = np.random.default_rng(0)
TOKENS, CONTEXT, IMAGE = (RNG.normal(size=s).astype("float32") for s in ((2, 5, 8), (2, 3, 7), (2, 4, 7, 9)))
MASK = np.array([[1, 0, 1]] * 5, bool)
NEAR = torch.tensor(abs(np.arange(5) - np.arange(5)[:, None]) < 2)


def evaluated(g, y, weights, training=False):
    g.set_outputs([y])
    given = {slots.parameter(name): x for name, x in weights.items()} | {slots.SEED: 0, slots.DRAWS: 0}
    return reference.run(lower(g, sizes={}, training=training, outputs=[0]), given)[slots.output(0)]


@pytest.mark.parametrize(
    ("x", "ours", "theirs"),
    [
        (
            IMAGE,
            lambda g, x: nn.Conv2d(g, "a", 4, 6, (3, 2), (2, 1), (0, 1), (1, 3), 2)(x),
            lambda p, x: F.conv2d(x, p["a.weight"], p["a.bias"], (2, 1), (0, 1), (1, 3), 2),
        ),
        (
            IMAGE,
            lambda g, x: nn.BatchNorm(g, "a", 4, eps=0.1)(x),
            lambda p, x: F.batch_norm(
                x, p["a.running_mean"], p["a.running_var"], p["a.weight"], p["a.bias"], eps=0.1
            ),
        ),
        (
            TOKENS,
            lambda g, x: nn.LayerNorm(g, "a", [5, 8], 0.1, bias=False)(x),
            lambda p, x: F.layer_norm(x, (5, 8), p["a.weight"], eps=0.1),
        ),
        (
            TOKENS,
            lambda g, x: nn.Mlp(g, "a", [8, 3, 5, 2], g.sin, bias=False)(x),
            lambda p, x: linear(p, "a.2", linear(p, "a.1", linear(p, "a.0", x).sin()).sin()),
        ),
        (
            TOKENS,
            lambda g, x: nn.Attention(g, "a", 8, 4, kv_heads=2, context_width=7)(
                x, g.constant(CONTEXT), MASK
            ),
            lambda p, x: attention(
                p, "a", x, 2, torch.tensor(CONTEXT).double(), attn_mask=torch.tensor(MASK)
            ),
        ),
        (
            TOKENS,
            lambda g, x: nn.Attention(g, "a", 8, 2, window=2)(x),
            lambda p, x: attention(p, "a", x, 4, attn_mask=NEAR),
        ),
    ],
)
def test_options_mean_what_pytorchs_do(x, ours, theirs):
    g = Graph()
    y = ours(g, g.constant(x))
    weights = random_weights(g, np.random.default_rng(1))
    expected = theirs(
        {name: torch.tensor(w).double() for name, w in weights.items()}, torch.tensor(x).double()
    )
    np.testing.assert_allclose(evaluated(g, y, weights), expected, 1e-6, 1e-6)


def test_a_blocks_dropout_acts_only_in_training():
    g = Graph()
    y = nn.TransformerBlock(g, "a", 8, 2, dropout=1.0)(g.constant(TOKENS))
    weights = random_weights(g, np.random.default_rng(1))
    np.testing.assert_array_equal(evaluated(g, y, weights, training=True), TOKENS)
    assert abs(evaluated(g, y, weights) - TOKENS).mean() > 0.1


def test_initial_values_are_seeded_and_scaled():
    g = Graph()
    nn.Linear(g, "a", 400, 300), nn.Linear(g, "b", 400, 300), nn.Conv2d(g, "c", 8, 500, 5, groups=2)
    nn.Embedding(g, "e", 300, 200), nn.BatchNorm(g, "n", 3), nn.Linear(g, "z", 2, 2, init=np.eye(2))
    values = {name: parameter_info.initial_value(g, name, 0) for name in g.parameters}
    for name, bound in (("a.weight", 0.05), ("a.bias", 0.05), ("c.weight", 0.1), ("c.bias", 0.1)):
        assert 0.95 * bound < abs(values[name]).max() <= 1.000001 * bound
    assert values["e.weight"].std() == pytest.approx(1, 0.02)
    assert [values[f"n.{role}"][0] for role in ("weight", "bias", "running_mean", "running_var")] == [
        1,
        0,
        0,
        1,
    ]
    assert values["z.weight"].tolist() == [[1, 0], [0, 1]] and not values["z.bias"].any()
    assert np.array_equal(values["a.weight"], parameter_info.initial_value(g, "a.weight", 0))
    assert not np.array_equal(values["a.weight"], parameter_info.initial_value(g, "a.weight", 1))
    assert not np.array_equal(values["a.weight"], values["b.weight"])


def test_blocks_mark_their_scopes():
    g = Graph()
    g.set_outputs([nn.TransformerBlock(g, "b", 8, 2)(g.constant(TOKENS))])
    assert {x._scope for x in ordered(g, g.outputs)} == {
        (),
        ("b",),
        ("b", "b.self_attn"),
        ("b", "b.mlp"),
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g: nn.Linear(g, "a", 0, 3), "Linear 'a' needs n_in"),
        (lambda g: nn.Linear("a", 2, 3, 4), "a Graph as its first argument"),
        (lambda g: nn.Conv2d(g, "a", 3, 4, 3, groups=2), "divide into 2 groups"),
        (lambda g: nn.GroupNorm(g, "a", 3, 4), "divide into 3 groups"),
        (lambda g: nn.Mlp(g, "a", [3]), "an output size"),
        (lambda g: nn.Mlp(g, "a", [3, 4, -1]), "Linear 'a.1' needs n_out"),
        (lambda g: nn.TransformerBlock(g, "a", 8, 3), "divides into 3 heads"),
        (lambda g: nn.TransformerBlock(g, "a", 8, 4, kv_heads=3), "kv_heads"),
        (lambda g: nn.TransformerBlock(g, "a", 8, 2, activation="mish"), "activation among relu"),
    ],
)
def test_a_refused_layer_names_the_line_and_declares_nothing(make, message):
    g = Graph()
    with pytest.raises(ShapeError, match=f"{message}.*\n.*test_layers.py"):
        make(g)
    assert not g.parameters


def test_a_repeated_name_leaves_the_first_layer_whole():
    g = Graph()
    nn.Linear(g, "a.1", 2, 2)
    with pytest.raises(GraphError, match="already has a parameter"):
        nn.Mlp(g, "a", [2, 2, 2])
    assert list(g.parameters) == ["a.1.weight", "a.1.bias"]


def test_attention_says_what_layout_it_takes():
    g = Graph()
    with pytest.raises(ShapeError, match=r"Attention 'a' needs a tensor of \[batch, seq, width\]"):
        nn.Attention(g, "a", 8, 2)(g.input("x", [5, 8]))
