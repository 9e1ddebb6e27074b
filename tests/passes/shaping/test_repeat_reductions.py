import numpy as np
import pytest

from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.ir import reference
from gradkiln.ir.ops import Kind
from gradkiln.ir.program import Builder, read
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.state.slots import parameter
from gradkiln.ir.types import TensorType
from gradkiln.ir.verifier import Stage, verify
from gradkiln.passes.context import PassContext
from gradkiln.passes.fuse import fuse
from gradkiln.passes.shaping.repeat_reductions import repeat_reductions

CONTEXT = PassContext(spec_for("sm_90"))


def total(b, x, op="sum", axis=-1):
    return b.emit(op, x, axes=(axis % len(x.shape),))


def layer_norm(b, w, x, scale):
    centred = x - total(b, x) / x.shape[-1]
    normal = centred * b.emit("rsqrt", total(b, centred * centred) + 1e-5) * scale
    return total(b, w * b.reshape(normal, (1, x.type.size)))


def softmax_of_each_head(b, v, scores):
    powers = b.emit("exp", scores - total(b, scores, "max"))
    return total(b, b.reshape(powers / total(b, powers), (2, 3, 1, 37)) * v)


def reciprocal_between(b, w, x):
    return total(b, x * (1.0 / total(b, x * x)) * x * w)


def module_of(build, *shapes):
    b = Builder()
    return b.finish({"out": build(b, *(b.slot(str(n), TensorType(shape)) for n, shape in enumerate(shapes)))})


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (layer_norm, [(45, 37), (1, 1, 37), (37,)]),
        (softmax_of_each_head, [(2, 1, 5, 37), (2, 3, 37)]),
        (reciprocal_between, [(9, 37), (37,)]),
    ],
)
def test_what_prepares_a_vector_joins_the_kernel_of_its_product(build, shapes):
    module, rng = module_of(build, *shapes), np.random.default_rng(0)
    repeated = repeat_reductions(module, CONTEXT)
    values = verify(repeated, Stage.DIFFERENTIATED, "repeating").values
    assert len({value.args[0].shape for value in values if value.kind is Kind.REDUCE}) == 1
    slots = {str(n): rng.standard_normal(shape, "float32") for n, shape in enumerate(shapes)}
    np.testing.assert_allclose(
        reference.run(repeated, slots)["out"], reference.run(module, slots)["out"], 1e-9
    )
    assert sum(value.op == "fused" for value in read(fuse(repeated, CONTEXT)).values) == 1


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (layer_norm, [(50_000, 600), (1, 600), (600,)]),
        (lambda b, w, x: total(b, w * total(b, x)), [(50_000, 6000), (1, 6000)]),
        (lambda b, w, x: total(b, w * (x / total(b, x))), [(8, 8), (8, 8)]),
        (lambda b, w, x: total(b, w * b.reshape(total(b, x), (1, 8))), [(9, 8), (8, 8)]),
        (lambda b, w, x: total(b, w * total(b, x, axis=1)), [(2, 9, 8), (2, 8, 8)]),
        (lambda b, w, x: total(b, w * total(b, x)), [(9, 8), (1, 7)]),
    ],
)
def test_what_is_dear_or_lies_along_other_rows_is_left(build, shapes):
    module = module_of(build, *shapes)
    assert repeat_reductions(module, CONTEXT) is module


def test_a_sum_does_not_wait_for_the_factor_that_normalises_it():
    module = repeat_reductions(module_of(reciprocal_between, (9, 37), (37,)), CONTEXT)
    (call,) = (value for value in read(fuse(module, CONTEXT)).values if value.op == "fused")
    kernel = call.attrs["kernel"]
    assert [kernel.sources[n] for n in kernel.anchors] == [{n} for n in kernel.anchors]


def rms_norm(b, w, x, scale):
    return total(b, w * (x * b.emit("rsqrt", total(b, x * x)) * scale))


@pytest.mark.parametrize(("build", "rows", "joins"), [(rms_norm, 500_000, True), (layer_norm, 45, False)])
def test_before_codes_only_a_norm_that_nothing_waits_for_is_repeated(build, rows, joins):
    b, shapes = Builder(), {parameter("w"): (rows, 640), "x": (1, 640), "scale": (640,)}
    module = b.finish({"out": build(b, *(b.slot(name, TensorType(x)) for name, x in shapes.items()))})
    coded = PassContext(CONTEXT.spec, precision=Precision(stored=(("w", "nf4"),)))
    assert (repeat_reductions(module, coded) is not module) == joins
    assert (repeat_reductions(module, CONTEXT) is not module) != joins
