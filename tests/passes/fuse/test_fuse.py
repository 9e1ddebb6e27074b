import numpy as np
import pytest

from gradkiln.frontend.graph import Graph
from gradkiln.ir import reference
from gradkiln.ir.ops import Kind
from gradkiln.ir.printer import format_program
from gradkiln.ir.program import read
from gradkiln.ir.types import Origin, TensorType
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.fuse import RULES, fuse, placements, unfused
from gradkiln.passes.fuse.facts import MAX_NODES
from gradkiln.passes.rewrite import rewrite

from support.egraphs import (
    CPU,
    GPU,
    NARROW,
    assert_same_values,
    context,
    edited_rules,
    kernels,
    module_of,
    random_module,
    training_module,
)


def fused(module, spec=GPU, rules=RULES, **fields):
    result = fuse(module, context(spec, **fields), rules)
    verify(result, Stage.FUSED, "fuse")
    return result


def checked(module, spec=GPU, **fields):
    result = fused(module, spec, **fields)
    assert_same_values(module, result, tolerance=1e-12)
    return kernels(result)


def ops(kernel):
    return [node.op for node in kernel.nodes if node.op not in ("slot", "full")]


def mlp(sizes, batch, classes=False):
    g = Graph()
    h = g.input("x", [batch, sizes[0]])
    for n in range(len(sizes) - 1):
        h = (g.relu(h) if n else h) @ g.parameter(f"w{n}", sizes[n : n + 2]) + g.parameter(
            f"b{n}", [sizes[n + 1]]
        )
    target = g.input("y", [batch, sizes[-1]])
    g.set_outputs([g.cross_entropy_loss(h, target) if classes else g.mse_loss(h, target)])
    return g


def softmax(b, x):
    powers = b.emit("exp", x - b.emit("max", x, axes=(1,)))
    return powers / b.emit("sum", powers, axes=(1,))


def attention_step(b, q, k, v, g):
    attrs = {"scale": 0.5, "causal": True, "window": 0}
    out, lse = b.emit_all("attention", q, k, v, **attrs)
    delta = b.emit("sum", out * g, axes=(3,))
    dq = b.emit("attention_dq", q, k, v, g, lse, delta, **attrs)
    dk, dv = b.emit_all("attention_dkv", q, k, v, g, lse, delta, **attrs)
    return out, dq, dk * 2.0, dv * 3.0


@pytest.mark.parametrize("seed", range(24))
def test_fused_equals_unfused_on_random_programs(seed):
    module, spec = random_module(seed, steps=[15, 40, 40, 90][seed % 4]), [GPU, CPU, NARROW][seed % 3]
    apart, together = unfused(module, context(spec)), fused(module, spec)
    assert_same_values(module, apart, tolerance=1e-12)
    assert_same_values(apart, together, tolerance=1e-12)
    assert len(kernels(together)) < len(kernels(apart))
    for kernel in kernels(together):
        kernel.verify()
        assert len(kernel.operands) <= (8 if spec is NARROW else 128)


def test_fusion_loses_no_output():
    def make(b, x, w):
        error = x @ w - 10.0
        return b.emit("sum", error * error, axes=(0, 1)), x @ w

    got = reference.run(fused(module_of(make, x=(1, 2), w=(2, 1))), {"x": [[1, 2]], "w": [[3], [4]]})
    assert (got["out0"].item(), got["out1"].item()) == (1, 11)


def test_one_value_as_two_operands():
    module = fused(module_of(lambda b, x: (x * x + x, x + x + 1.0), x=(1,)))
    assert [array.item() for array in reference.run(module, {"x": [3]}).values()] == [12, 7]


@pytest.mark.parametrize("lower", [fuse, unfused])
def test_every_result_gets_an_output_of_its_own(lower):
    def make(b, x, y):
        return {"a": x * y, "b": x * y, "copy": x, "x": x, "ones": b.full(1.0, (3,))}

    module = module_of(make, x=(3,), y=(3,))
    result = lower(module, context())
    assert_same_values(module, result)
    results = read(result).results
    assert [value.op for value in results.values()] == ["fused", "fused", "fused", "slot", "fused"]
    assert len(set(results.values())) == 5


@pytest.mark.parametrize("optimizer, stores", [("sgd", 1), ("adamw", 3)])
def test_an_mlp_step_has_one_kernel_for_each_matmul_and_each_sum(optimizer, stores):
    module = rewrite(training_module(mlp([96, 48, 48, 24], 32), optimizer), context())
    found = checked(module)
    products = [kernel for kernel in found if kernel.kind is Kind.CONTRACTION]
    updates = [kernel for kernel in found if kernel.anchors and "slice" in ops(kernel)]
    assert len(products) == 3 + 2 + 3
    assert sum(kernel.kind is Kind.REDUCE for kernel in found) == 3 + 1
    assert [len(kernel.outputs) for kernel in updates] == [stores] * 6
    # What remains are the optimizer's counters, which no matmul of the dependent chain waits for.
    assert all(kernel.domain.shape in ((), (1024,)) for kernel in found if not kernel.anchors)
    program = read(fused(module))
    for name, slot in program.slots.items():
        result = program.results.get(name)
        if name.startswith(("parameter:", "state:")):
            assert result.attrs["kernel"].may_overwrite(result.args.index(slot), result.attrs["output"])


def test_cross_entropy_and_its_gradient_are_one_row_kernel():
    module = rewrite(training_module(mlp([20, 10], 32, classes=True), "sgd"), context())
    (rows,) = [kernel for kernel in checked(module) if "exp" in ops(kernel)]
    assert len(rows.anchors) >= 3
    assert sorted(rows.nodes[n].type.size for n in rows.outputs) == [32, 320]


def test_softmax_is_one_kernel():
    assert len(checked(module_of(softmax, x=(5, 7)))) == 1


def test_sibling_reductions_share_a_kernel():
    def make(b, g, x):
        return b.emit("sum", g, axes=(0,)), b.emit("sum", g * x, axes=(0,))

    assert len(checked(module_of(make, g=(5, 7), x=(5, 7)))) == 1


def test_the_results_of_a_call_share_a_kernel():
    shape = (1, 2, 5, 4)
    found = checked(module_of(attention_step, q=shape, k=shape, v=shape, g=shape))
    assert sorted(len(kernel.anchors) for kernel in found) == [1, 1, 2, 2]


def test_a_scatter_takes_a_prologue_and_an_epilogue():
    def make(b, table, ids, rows):
        return table - b.emit("scatter_add", b.full(0.0, (5, 3)), ids, rows * 2.0, axis=0) * 0.1

    assert len(checked(module_of(make, table=(5, 3), ids=TensorType((4,), "int32"), rows=(4, 3)))) == 1


def test_a_prologue_is_stored_once_tiles_would_repeat_too_much_of_it():
    def count(size, spec):
        module = module_of(lambda b, x, w: b.emit("tanh", x) @ w, x=(size, size), w=(size, size))
        return len(kernels(fused(module, spec)))

    assert (count(32, GPU), count(4096, GPU), count(4096, CPU)) == (1, 2, 1)


def test_a_changed_cost_changes_the_plan():
    def make(b, x, v, w):
        return b.emit("tanh", x) @ v, b.emit("tanh", x) @ w

    module = module_of(make, x=(64, 64), v=(64, 256), w=(64, 256))
    assert (len(checked(module)), len(checked(module, launch_us=1e-4))) == (2, 3)


def test_without_the_fusion_rules_each_operator_has_a_kernel(tmp_path):
    module = training_module(mlp([12, 7, 7, 5], 3), "sgd")
    plain = fused(module, rules=edited_rules(RULES, tmp_path, "fusion.egg"))
    assert_same_values(module, plain, tolerance=1e-12)
    assert len(kernels(plain)) > 3 * len(kernels(fused(module)))


@pytest.mark.parametrize(
    "rules, make, shapes",
    [
        (["epilogue"], lambda b, x, w: b.emit("relu", x @ w), {"x": (3, 3), "w": (3, 3)}),
        (["prologue"], lambda b, x, w: b.emit("relu", x) @ w, {"x": (3, 3), "w": (3, 3)}),
        (["chained-reduction"], softmax, {"x": (5, 7)}),
        (
            ["sibling-reduction"],
            lambda b, x: [b.emit(op, x, axes=(0,)) for op in ("min", "max")],
            {"x": (5, 7)},
        ),
        (["several-results"], attention_step, dict.fromkeys("qkvg", (1, 2, 5, 4))),
    ],
)
def test_each_kind_of_fusion_comes_from_its_rule(tmp_path, rules, make, shapes):
    module = module_of(make, **shapes)
    without = fused(module, rules=edited_rules(RULES, tmp_path, "fusion.egg", rules))
    assert_same_values(module, without, tolerance=1e-12)
    assert len(kernels(without)) > len(kernels(fused(module)))


def test_wide_operators_are_split_to_fit_the_bindings():
    def make(b, **parts):
        first, *rest = parts.values()
        return b.emit("concat", *parts.values(), axis=0), sum(rest, first)

    found = checked(module_of(make, **{f"x{n}": (2, 3) for n in range(60)}), NARROW)
    assert max(len(kernel.operands) for kernel in found) <= 8


def test_reading_a_value_at_many_indices_never_multiplies():
    def make(b, x):
        for _ in range(24):
            size = (x.shape[0] - 1,)
            left, right = (b.emit("slice", x, starts=(n,), steps=(1,), shape=size) for n in (0, 1))
            x = left * 0.5 - right
        return x

    for kernel in checked(module_of(make, x=(40,))):
        evaluations = []
        for node in kernel.nodes:
            evaluations.append((node.op not in ("slot", "full")) + sum(evaluations[arg] for arg in node.args))
        assert max(evaluations) <= MAX_NODES


def test_a_chain_of_20000_operators():
    def make(b, x):
        for n in range(10_000):
            x = b.emit("sin", x) + float(n % 2)
        return x

    module = module_of(make, x=(3,))
    result = fused(rewrite(module, context()))
    assert_same_values(module, result)
    assert max(len(ops(kernel)) for kernel in kernels(result)) <= MAX_NODES
    assert len(kernels(result)) < 400


def test_repeated_layers_share_kernels_and_grow_the_egraph_linearly():
    def built(layers):
        g = Graph()
        h = g.input("x", [16, 32])
        for n in range(layers):
            x = g.rms_norm(h, g.parameter(f"norm{n}", [32]))
            gate, up = (x @ g.parameter(f"{name}{n}", [32, 48]) for name in ("gate", "up"))
            h = h + g.swiglu(gate, up) @ g.parameter(f"down{n}", [48, 32])
        g.set_outputs([g.mean(h * h)])
        used = context()
        result = fuse(rewrite(training_module(g, "adamw"), used), used)
        return len(set(kernels(result))), used.record.egraphs["fuse"]

    (few, small), (many, large) = built(4), built(12)
    assert many <= few + 2
    assert large < 1.2 * 3 * small


def test_the_plan_is_the_same_every_time_and_keeps_origins():
    def make(b, x, w):
        b.origin = Origin("model.py", 3)
        y = x @ w
        b.origin = Origin("model.py", 4)
        return b.emit("relu", y)

    used = context()
    (result,) = read(fuse(module_of(make, x=(2, 2), w=(2, 2)), used)).results.values()
    assert [origin.line for origin in result.attrs["origins"]] == [3, 4]
    assert used.record.fusions == {"contraction epilogue": 1}
    assert kernels(fused(random_module(5))) == kernels(fused(random_module(5)))


def test_names_stay_out_of_the_rules():
    name = 'w")\n(panic "\t'
    module = module_of(lambda b, **slots: {name + "!": slots[name] * 1.0 + 2.0}, **{name: (2,)})
    got = reference.run(fused(rewrite(module, context())), {name: [1, 2]})
    np.testing.assert_array_equal(got[name + "!"], [3, 4])


@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_do_not_depend_on_how_many_threads_list_them(monkeypatch, seed):
    g = Graph()
    x = g.parameter("x", [2, 2, 8, 4])
    g.set_outputs([g.mean(g.softmax(g.attention(x, x * 2, g.tanh(x), causal=True)) * x)])
    module = random_module(seed) if seed else training_module(g)
    monkeypatch.setattr(placements, "LEAST_VALUES", 1)
    found = set()
    for cores in 1, 6:
        monkeypatch.setattr(placements, "core_count", lambda cores=cores: cores)
        found.add(format_program(read(fused(module))))
    assert len(found) == 1
