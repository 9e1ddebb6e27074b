import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis import graph_digest, graph_info, parameter_info, segments
from gradkiln.frontend.analysis.traversal import ordered
from gradkiln.ir.state import slots

from support.operators import assert_close, evaluate, run_slots
from support.pretrained import LLAMA, saved

RANK, ALPHA = 2, 5.0
SHAPES = {
    "table": (11, 6),
    "plain": (6, 7),
    "turned": (5, 7),
    "joined": (10, 5),
    "left": (6, 5),
    "conv": (4, 3, 2, 2),
}
# Whether each is stored as [n_in, n_out].
INPUTS_FIRST = {"plain"}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.normal(0, 0.5, shape).astype("float32") for name, shape in SHAPES.items()}
IDS = RNG.integers(11, size=(3, 4))


def network(w, ids, tanh, conv):
    """Each use: a look-up tied to a product, either layout, a slice, a left operand, a convolution."""
    h = tanh(w["table"][ids] @ w["plain"] @ w["turned"].mT)
    h = tanh(h @ w["joined"][:5] + h @ w["joined"][5:]) @ (w["left"] @ w["joined"].mT)[:, :5].mT
    return conv((h @ w["table"].mT)[None], w["conv"])


@pytest.fixture
def g(monkeypatch):
    g = gk.Graph()
    monkeypatch.setattr(gk.Tensor, "mT", property(g.transpose), raising=False)
    weights = {name: g.parameter(f"net.{name}.weight", x.shape, x) for name, x in WEIGHTS.items()}
    y = network(weights, g.input("ids", IDS.shape, "int32"), g.tanh, g.conv2d)
    g.set_outputs([g.mean_all(y * y), y])
    return g


def test_adapters_start_as_the_identity_and_are_all_that_trains(g):
    (before,) = evaluate(g, g.outputs[1:], {"ids": IDS})
    first, second = gk.nn.lora(g, "plain", RANK, ALPHA), gk.nn.lora(g, ["*.t*"], RANK, ALPHA)
    assert first == ["net.plain.lora_A.weight", "net.plain.lora_B.weight"] and len(second) == 4
    assert parameter_info.trainable(g) == first + second
    np.testing.assert_array_equal(evaluate(g, g.outputs[1:], {"ids": IDS})[0], before)


@pytest.mark.parametrize("calls", [[list(SHAPES)], [[name] for name in SHAPES]], ids=["at once", "in turn"])
def test_gradients_are_pytorchs(g, calls):
    torch = pytest.importorskip("torch")
    names = [name for targets in calls for name in gk.nn.lora(g, targets, RANK, ALPHA)]
    twins = {
        name: torch.tensor(RNG.normal(0, 0.2, g.parameters[name].shape), requires_grad=True) for name in names
    }
    weights = {}
    for name, x in WEIGHTS.items():
        change = ALPHA / RANK * twins[f"net.{name}.lora_B.weight"] @ twins[f"net.{name}.lora_A.weight"]
        weights[name] = torch.tensor(x) + (change.T if name in INPUTS_FIRST else change.reshape(x.shape))
    loss = network(weights, torch.tensor(IDS), torch.tanh, torch.conv2d).square().mean()
    loss.backward()
    state = {slots.parameter(name): x.detach().numpy() for name, x in twins.items()}
    got = run_slots(g, {"ids": IDS}, wrt=names, state=state)
    assert got[slots.output(0)] == pytest.approx(loss.item(), 1e-5)
    for name, x in twins.items():
        assert_close(got[slots.gradient(name)], x.grad, 2e-5, name)


def test_tensors_and_layers_from_before_are_adapted_when_used_after():
    g, x = gk.Graph(), RNG.normal(size=(3, 4))
    layer = gk.nn.Linear(g, "layer", 4, 5, bias=False)
    held = layer(g.constant(x))
    a, b = gk.nn.lora(g, "layer", RANK, ALPHA)
    g.set_outputs([held, held[1:], layer(g.constant(x)), g.grad(g.sum_all(held), layer.weight)])
    state = {name: RNG.normal(size=tensor.shape) for name, tensor in g.parameters.items()}
    got = run_slots(g, state={slots.parameter(name): value for name, value in state.items()})
    y = x @ (state["layer.weight"] + ALPHA / RANK * (state[b] @ state[a]).T)
    for index, expected in enumerate([y, y[1:], y, x.T @ np.ones((3, 5))]):
        assert_close(got[slots.output(index)], expected, 1e-5, index)


def test_a_language_model_keeps_its_layers_and_never_sums_a_weight(tmp_path):
    g = gk.load_pretrained(saved(tmp_path, LLAMA))
    assert len(gk.nn.lora(g, ["*_proj", "embed_tokens"], RANK, ALPHA)) == 2 * (2 * 7 + 1)
    nodes = ordered(g, g.outputs.values())
    assert not [node for node in nodes if node._op == "add" and all(isinstance(n, int) for n in node.shape)]
    assert set(segments.segments(nodes, 1).values()) == {segments.OUTSIDE, 0, 1}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((["turned", "lain"], 2, 4), r"no weight .* matches 'lain'.*'table', 'plain'"),
        ((["turned", "plain"], 2, 4), "'net.plain.weight' already has adapters"),
        (([], 2, 4), "lora needs names as targets"),
        (("turned", 0, 4), "rank to be a 32-bit int of at least 1"),
        (("turned", 2, 0), "a positive alpha"),
        (("wide", 2**30, 4), "elements"),
    ],
)
def test_a_refusal_changes_nothing(g, arguments, words):
    gk.nn.Linear(g, "wide", 3, 2**11)(g.input("narrow", [1, 3]))
    gk.nn.lora(g, "plain", RANK, ALPHA)
    before = graph_digest.fingerprint(g)
    with pytest.raises(gk.GraphError, match=words):
        gk.nn.lora(g, *arguments)
    assert graph_digest.fingerprint(g) == before


def test_an_imported_model_gets_the_adapters_that_pytorch_would():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    x = torch.randn(2, 4, 5)
    g = gk.from_torch(module, (x,))
    names, (y,) = gk.nn.lora(g, "*", RANK, ALPHA), graph_info.output_tensors(g)
    g.set_outputs([g.sum_all(y * y)])
    twins = {name: torch.randn(g.parameters[name].shape, requires_grad=True) for name in names}
    weights = {
        f"{n}.weight": module[n].weight
        + ALPHA / RANK * twins[f"{n}.lora_B.weight"] @ twins[f"{n}.lora_A.weight"]
        for n in (0, 2)
    }
    torch.func.functional_call(module, weights, x).square().sum().backward()
    state = {slots.parameter(name): each.detach().numpy() for name, each in twins.items()}
    got = run_slots(g, dict.fromkeys(g.inputs, x.numpy()), wrt=names, state=state)
    for name, each in twins.items():
        assert_close(got[slots.gradient(name)], each.grad, 2e-5, name)


def test_dropout_acts_on_what_the_adapter_reads_and_in_training_alone():
    g = gk.Graph()
    x = g.input("x", [50, 40])
    y = x @ g.parameter("layer.weight", [40, 40], 3 * np.eye(40))
    g.set_outputs([y])
    names = gk.nn.lora(g, "layer", 40, 40, dropout=0.25)
    state = {slots.parameter(name): np.eye(40, dtype="float32") for name in names}
    ones = {"x": np.ones(x.shape, "float32")}
    trained, evaluated = (evaluate(g, g.outputs, ones, training=x, state=state)[0] for x in (True, False))
    assert (evaluated == 4).all()
    assert_close(np.unique(trained), [3, 3 + 1 / 0.75], 1e-6, "values")
    assert abs((trained == 3).mean() - 0.25) < 0.04


def test_dropout_is_refused_where_the_summed_weight_is_read(g):
    with pytest.raises(gk.GraphError, match=r"dropout needs .* 'net.conv.weight'"):
        gk.nn.lora(g, ["plain", "conv"], RANK, ALPHA, dropout=0.1)


def test_layers_train_beside_the_adapters_and_can_be_unfrozen():
    g = gk.Graph()
    x = gk.nn.Conv2d(g, "stem", 2, 3, 1)(g.input("x", [4, 2, 1, 1]))
    x = g.reshape(gk.nn.BatchNorm(g, "top.norm", 3)(x), (4, 3))
    g.set_outputs([gk.nn.Linear(g, "top.head", 3, 2)(gk.nn.Linear(g, "body", 3, 3)(x))])
    top = {name for name in parameter_info.trainable(g) if name.startswith("top.")}
    with pytest.raises(gk.GraphError, match="no parameter matches train='ead'"):
        gk.nn.lora(g, "body", RANK, ALPHA, train="ead")
    names = gk.nn.lora(g, "body", RANK, ALPHA, train="top") + gk.nn.lora(g, "stem", RANK, ALPHA)
    assert set(parameter_info.trainable(g)) == {*names, *top}
    g.unfreeze("*")
    assert set(g.parameters) - set(parameter_info.trainable(g)) == set(parameter_info.written(g)) != set()
