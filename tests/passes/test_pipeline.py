import itertools

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.frontend import nn
from gradkiln.frontend.analysis import parameter_info, size_info
from gradkiln.frontend.graph import Graph
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import decode, read
from gradkiln.ir.state import slots, update_rule
from gradkiln.ir.support.errors import CompileError, InputError
from gradkiln.passes import pipeline
from gradkiln.passes.context import PassContext, disabled_passes
from gradkiln.train.optim.traced import settings_of

from support.plans import BRANCHING, SERIAL, execute, plan_of
from support.updates import SGD, rule_for

NAMES = [
    "slice_early",
    "patterns",
    "pick_classes",
    "row_products",
    "low_rank",
    "autodiff",
    "remake_operands",
    "place_masks",
    "update",
    "rewrite",
    "split_logits",
    "chunk_recurrences",
    "split_sorts",
    "split_reductions",
    "fuse",
]
ADAMW = gk.Optimizer.adamw(0.1, 0.9, 0.99, 0.1, 0.1)


def mlp(sizes=(7, 5, 3), batch=4):
    g = Graph()
    y = nn.Mlp(g, "net", sizes)(g.input("x", [batch, sizes[0]]))
    g.set_outputs([g.mse_loss(y, g.input("target", y.shape))])
    return g, lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(g))


def test_each_pass_is_observed_timed_and_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADKILN_DUMP_IR", str(tmp_path / "new"))
    (g, module), seen = mlp(), []
    context = PassContext(SERIAL, rule_for(g, SGD), observer=lambda name, _: seen.append(name))
    pipeline.run_passes(module, context)
    record = context.record
    assert seen == list(record.seconds) == list(record.nodes) == NAMES
    assert record.kernels_before > record.kernels_after == record.nodes["fuse"][1]
    paths = sorted((tmp_path / "new").iterdir(), key=lambda path: int(path.stem.split("-")[1]))
    dumps = {path.stem.split("-")[2]: path.read_text() for path in paths}
    assert list(dumps) == ["lowering", *NAMES]
    assert "= grad(" in dumps["lowering"] and "= grad(" not in dumps["autodiff"]
    assert "slot 'parameter:net.0.bias' <-" in dumps["update"]
    assert "kernel matmul" in dumps["fuse"] and "# test_pipeline.py:" in dumps["fuse"]


def test_what_a_module_keeps_of_its_values_is_what_relax_holds():
    def described(program):
        number = {value: n for n, value in enumerate(program.values)}
        values = [(x.op, x.spelling, x.type, x.origin, [*map(number.get, x.args)]) for x in program.values]
        return repr(values), {slot: number[x] for slot, x in program.results.items()}

    g, modules = Graph(), {}
    x = nn.Embedding(g, "tokens", 11, 8)(g.input("ids", [2, 5], dtype="int32"))
    x = nn.TransformerBlock(g, "block", 8, 2, 12, causal=True, rope_theta=100.0)(x)
    g.set_outputs([g.mean(g.dropout(x, 0.1) * g.constant(np.arange(8, dtype="float32")))])
    module = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=parameter_info.trainable(g))
    pipeline.run_passes(module, PassContext(SERIAL, rule_for(g, SGD), observer=modules.__setitem__))
    for name, module in modules.items():
        assert described(read(module)) == described(decode(module)), name


def test_a_dump_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADKILN_DUMP_IR", str(tmp_path / "file"))
    with pytest.raises(InputError, match="GRADKILN_DUMP_IR"):
        pipeline.run_passes(mlp()[1], PassContext(SERIAL))


@pytest.mark.parametrize("spec", [SERIAL, BRANCHING], ids=["serial", "branching"])
@pytest.mark.parametrize("off", ["", "rewrite", " fuse, rewrite,split_reductions"])
def test_a_planned_step_is_right_with_any_passes_off(spec, off, monkeypatch):
    (g, module), rng = mlp(), np.random.default_rng(0)
    types = {name: size_info.tensor_type(x, {}) for name, x in g.parameters.items()}
    rule = rule_for(g, ADAMW, ema=True)
    state = {name: np.full(slot.type.shape, slot.initial or 0) for name, slot in rule.slots().items()}
    state |= {slots.parameter(name): rng.normal(size=type.shape) for name, type in types.items()}
    state |= {slots.input(name): rng.normal(size=x.shape) for name, x in g.inputs.items()}
    state[update_rule.SETTINGS] = settings_of(ADAMW, rule, 0.5)
    monkeypatch.setenv("GRADKILN_DISABLE_PASSES", off)
    stages = {}
    context = PassContext(spec, rule, slots.output(0), observer=stages.__setitem__)
    plan, launches = plan_of(pipeline.run_passes(module, context), spec)
    assert ("rewrite" in stages) == (not off)
    assert (context.record.kernels_after > 50) == ("fuse" in off)
    expected = state
    for _ in range(2):
        expected = expected | reference.run(stages["update"], expected)
        state = execute(plan, launches, state, rng)
    for name, value in expected.items():
        np.testing.assert_allclose(state[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


def test_only_optional_passes_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("GRADKILN_DISABLE_PASSES", "rewrite,")
    assert disabled_passes(["fuse"]) == ("fuse", "rewrite")
    with pytest.raises(InputError, match="cannot switch off 'autodiff': the optional passes are layout"):
        disabled_passes(["autodiff"])


def test_a_pass_that_skips_its_work_is_caught(monkeypatch):
    first, *rest = itertools.dropwhile(lambda step: step.name != "autodiff", pipeline.PASSES)
    monkeypatch.setattr(pipeline, "PASSES", (first._replace(run=lambda module, context: module), *rest))
    with pytest.raises(CompileError, match=r"after autodiff.*test_pipeline.py.*marker"):
        pipeline.run_passes(mlp()[1], PassContext(SERIAL))


def test_an_export_runs_each_pass_once_under_the_verifier(tmp_path, monkeypatch):
    g, verify, checked = gk.Graph(), pipeline.verify, []
    g.set_outputs([g.input("x", [3]) * g.exp(g.parameter("w", [3]))])
    monkeypatch.setattr(pipeline, "verify", lambda *args: checked.append(args[2]) or verify(*args))
    session = gk.build_inference_session(g, device="cpu")
    session.set_parameter("w", np.ones(3, "float32"))
    gk.export(session, tmp_path / "model.gkm")
    assert checked[-7:] == ["lowering", "autodiff", "rewrite", *["fold_weights", "fuse"] * 2]


@pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize(("spec", "most"), [(SERIAL, 9), (BRANCHING, 16)], ids=["serial", "branching"])
def test_a_step_of_four_layers_takes_few_dispatches(spec, most, optimizer):
    g, module = mlp((784, 256, 256, 256, 784), 64)
    rule = rule_for(g, optimizer, ema=optimizer is ADAMW)
    module = pipeline.run_passes(module, PassContext(spec, rule, slots.output(0)))
    assert len(plan_of(module, spec)[0].dispatches) <= most
