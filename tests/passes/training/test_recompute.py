from collections import OrderedDict

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend.analysis import parameter_info
from gradkiln.frontend.analysis.segments import OUTSIDE, segments
from gradkiln.frontend.analysis.traversal import ordered
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.passes.training.recompute import recompute
from gradkiln.train.build.sessions import build_engine

from support.plans import BRANCHING, SERIAL, plan_of


def transformer(layers, batch, context, width, dropout=0.0):
    g = gk.Graph()
    ids, labels = (g.input(name, [batch, context], dtype="int32") for name in ("x", "labels"))
    model = gk.models.Gpt2(g, gk.models.Gpt2Config(17, context, layers, width, 2, dropout, bias=False))
    g.set_outputs([g.cross_entropy_loss(model(ids), labels)])
    return g


def lowered(graph, layers):
    wrt = parameter_info.trainable(graph)
    return lower(graph, sizes={}, training=True, outputs=[0], loss=0, wrt=wrt, recompute=layers)


def test_twelve_layers_need_under_half_the_memory():
    graph = transformer(12, 8, 128, 64, dropout=0.1)
    modules = [
        run_passes(lowered(graph, layers), PassContext(SERIAL, recompute=True)) for layers in (None, 2)
    ]
    for spec in (SERIAL, BRANCHING):
        kept, again = (sum(plan_of(module, spec)[0].arenas) for module in modules)
        assert again < kept / 2, spec.name


def test_compiled_gradients_are_the_same_with_dropout(any_device):
    graph, tokens = transformer(2, 3, 5, 12, dropout=0.2), np.random.default_rng(0).integers(0, 17, (3, 6))
    engine = build_engine(graph, {"device": any_device, "recompute": 1}, training=True)
    session = gk.Session(engine)
    state = {slot: engine.state.read(slot) for slot in engine.state.schema.types}
    batch = {"x": tokens[:, :-1], "labels": tokens[:, 1:]}
    session.backward(batch)
    (bound,) = engine.bound.values()
    assert engine.compiler.describe(bound.entry, engine.state.schema)[1].recompute
    program = read(autodiff(lowered(graph, None)))
    arrays = reference.trace(program, state | {slots.input(name): array for name, array in batch.items()})
    for name in session.param_names():
        expected = arrays[program.results[slots.gradient(name)]]
        np.testing.assert_allclose(session.read_param_grad(name), expected, rtol=1e-3, atol=1e-5)


def test_a_recomputed_dropout_draws_the_same_mask(device):
    g = gk.Graph()
    ones = g.parameter("ones", [64], init=1.0)
    with g.scope("layer"):
        y = g.dropout(ones, 0.5)
        loss = g.sum(y)
    g.set_outputs([loss, y])
    assert sum(value.op == "random_bits" for value in read(recompute(autodiff(lowered(g, 1)))).values) == 2
    session, masks = gk.build_session(g, device=device, recompute=1), set()
    for _ in range(2):
        session.backward()
        np.testing.assert_array_equal(session.read_param_grad("ones"), session.read_output(1))
        masks.add(session.read_output(1).tobytes())
    assert len(masks) == 2


def tangled():
    """Skips, a shared weight and expression, running statistics, and a gradient inside the loss."""
    g = gk.Graph()
    x, shared, skips = g.input("x", [5, 3]), gk.nn.Linear(g, "shared", 3, 3), []
    h, norm = x * 2, gk.nn.BatchNorm(g, "norm", 3)
    with g.scope("model"):
        for n in range(5):
            with g.scope(f"layer{n}"):
                inner = g.tanh(shared(h) * g.sin(x))
                h = g.dropout(g.exp(norm(inner) if n == 1 else inner), 0.25)
            skips.append(inner)
            h = h - 1
    slope = g.grad(g.sum(h * h), skips[2])
    g.set_outputs([g.sum(h * skips[0]) + g.sum(slope * slope * skips[3])])
    return g


@pytest.mark.parametrize("layers", [1, 2, 9])
def test_every_result_is_unchanged_in_a_tangled_graph(layers):
    random = np.random.default_rng(1)
    plain, again = (read(recompute(autodiff(lowered(tangled(), each)))) for each in (None, layers))
    state = {name: random.uniform(0.5, 1.5, x.shape).astype(x.dtype) for name, x in plain.slots.items()}
    want, got = (reference.trace(program, state) for program in (plain, again))
    assert "barrier" in {value.op for value in again.values}
    assert "edge" not in {value.op for value in again.values}
    for slot, value in plain.results.items():
        np.testing.assert_allclose(got[again.results[slot]], want[value], rtol=1e-9, atol=1e-12)


def test_layers_are_found_inside_a_scope_that_holds_them_all():
    graph = tangled()
    found = segments(ordered(graph, graph._outputs, True), 2)
    by_layer = {node._scope[1]: number for node, number in found.items() if len(node._scope) > 1}
    assert by_layer == {f"layer{n}": n // 2 for n in range(5)}
    assert found[graph._outputs[0]] == OUTSIDE


def test_a_graph_with_no_layers_or_a_bad_size_is_refused(any_device):
    g = gk.Graph()
    g.set_outputs([g.sum(g.parameter("w", [3], init=1.0))])
    with pytest.raises(gk.GraphError, match=r"g\.scope"):
        gk.build_session(g, device=any_device, recompute=2)
    with pytest.raises(gk.InputError, match="recompute"):
        gk.build_session(tangled(), device=any_device, recompute=0)


def test_segments_are_part_of_a_cached_plans_key(any_device, tmp_path):
    g = gk.Graph()
    with g.scope("layer"):
        g.set_outputs([g.sum(g.exp(g.parameter("w", [3], init=1.0)))])
    built = (gk.build_session_cached(g, tmp_path / "p", device=any_device, recompute=n) for n in (None, 1, 1))
    assert [session.from_cache for session in built] == [False, False, True]


def test_each_block_of_an_imported_trunk_is_a_layer():
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Trunk(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x)
            return x

    model = nn.Sequential(OrderedDict(trunk=Trunk(), head=nn.Sequential(nn.Linear(4, 2), nn.Tanh())))
    graph = gk.from_torch(model, (torch.ones(2, 4),))
    found = segments(ordered(graph, graph._outputs, True), 1)
    assert [number for node, number in found.items() if node._op == "tanh"] == [0, 1, 2, 3]
