import pytest

from gradkiln.ir.copier import Copier
from gradkiln.ir.encoding import relax_type
from gradkiln.ir.printer import format_program
from gradkiln.ir.program import Builder, decode, kernel_of, read
from gradkiln.ir.support.errors import CompileError
from gradkiln.ir.types import Origin, TensorType
from gradkiln.ir.verifier import Stage, verify

SQUARE = TensorType((3, 3))


def kernel(body):
    b = Builder()
    x = b.slot("x", SQUARE)
    result = body(x)
    return kernel_of([x], b.values[1:], [result])


def doubled(b, x):
    return b.call(kernel(lambda x: x + x), [x], [Origin("/home/model.py", 7)])[0]


def stray(b, x):
    return {"out": b.emit("neg", Builder().slot("elsewhere", SQUARE))}


def mistyped(b, x):
    y = b.emit("log1p", x)
    y.type = TensorType((9,))
    y.var = type(y.var)("y", relax_type(y.type))
    return {"out": y}


@pytest.mark.parametrize(
    ("stage", "make", "problem"),
    [
        (Stage.LOWERED, stray, "ill-formed"),
        (Stage.LOWERED, mistyped, "by the operator table"),
        (Stage.LOWERED, lambda b, x: {"x": b.reshape(x, (9,))}, "which holds float32"),
        (Stage.DIFFERENTIATED, lambda b, x: {"out": b.emit("stop_gradient", x)}, "marker"),
        (Stage.DIFFERENTIATED, lambda b, x: {"out": doubled(b, x)}, "before fusion"),
        (Stage.FUSED, lambda b, x: {"out": -x}, "outside every kernel"),
        (Stage.FUSED, lambda b, x: {"out": x}, "output of its own"),
        (Stage.FUSED, lambda b, x: dict.fromkeys("ab", doubled(b, x)), "output of its own"),
        (Stage.FUSED, lambda b, x: {"out": b.call(kernel(lambda x: x @ x @ x), [x])[0]}, "several anchors"),
    ],
)
def test_broken_modules_blame_their_pass(stage, make, problem):
    b = Builder()
    module = b.finish(make(b, b.slot("x", SQUARE)))
    with pytest.raises(CompileError, match=f"broken after the culprit: .*{problem}"):
        verify(module, stage, "the culprit")


def test_a_sound_module_passes_and_prints_each_kernel_once():
    b = Builder()
    x = b.slot("x\ny", SQUARE)
    module = b.finish({"out": doubled(b, doubled(b, x)), "x\ny": x})
    assert format_program(verify(module, Stage.FUSED, "fuse")).splitlines() == [
        "main:",
        r"  %0: float32[3, 3] = slot 'x\ny'",
        "  %1: float32[3, 3] = pointwise_0(%0)  # model.py:7",
        "  %2: float32[3, 3] = pointwise_0(%1)  # model.py:7",
        "  slot 'out' <- %2",
        r"  slot 'x\ny' <- %0",
        "",
        "kernel pointwise_0(%0: float32[3, 3]):",
        "  %1: float32[3, 3] = add(%0, %0)",
        "  return %1",
    ]


def test_operators_print_with_their_attributes_and_lines():
    b = Builder()
    b.origin = Origin("net.py", 3)
    module = b.finish({"out": b.emit("sum", b.slot("x", SQUARE), axes=(1,))})
    assert "%1: float32[3, 1] = sum(%0, axes=(1,))  # net.py:3" in format_program(read(module))


def test_a_copy_shares_the_bindings_that_it_leaves_alone():
    b = Builder()
    x = b.slot("x", SQUARE)
    first = b.finish({"out": b.emit("exp", b.emit("tanh", -(x + x)))})
    before = read(first)
    b = Copier(before)
    second = b.finish(b.run(lambda value: b.emit("abs", *b.operands(value)) if value.op == "neg" else None))
    after = verify(second, Stage.LOWERED, "a pass")
    assert (
        format_program(after)
        == format_program(before).replace("neg", "abs")
        == format_program(decode(second))
    )
    pairs = zip(before.values[1:], after.values[1:], strict=True)
    assert [new.binding.same_as(old.binding) for old, new in pairs] == [True, False, False, True]


def test_a_value_may_be_copied_twice_and_onto_other_types():
    b = Builder()
    program = read(b.finish({"out": -b.slot("x", SQUARE)}))
    (x, negated), b = program.values, Builder()
    operands = b.copy(x, {}), b.slot("y", SQUARE), b.slot("z", TensorType((2,)))
    module = b.finish({f"out{n}": b.copy(negated, {x: each}) for n, each in enumerate(operands)})
    results = verify(module, Stage.LOWERED, "a pass").results.values()
    assert [(y.args[0].attrs["slot"], y.shape) for y in results] == [
        ("x", (3, 3)),
        ("y", (3, 3)),
        ("z", (2,)),
    ]
