import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.ir import reference
from gradkiln.ir.program import Builder, read
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.shaping.pack_masks import pack, pack_masks

ATTRS = {"scale": 0.5, "causal": False, "window": 0}
# From the image, the head, the query and the key.
MASKS = {
    "padding": lambda n, h, i, j: j < 170 - 170 * n,
    "queries": lambda n, h, i, j: i > 140,
    "band": lambda n, h, i, j: abs(i - j - 40 * h) < 9 + n,
}


def layers(mask, dtype="bfloat16", queries=150):
    """Two that share the mask, with their gradients."""
    b, results = Builder(), {}
    given = b.slot("mask", TensorType(mask.shape, "bool"))
    for layer in range(2):
        q, k = (b.slot(f"x{layer}{n}", TensorType((2, 2, n, 4), dtype)) for n in (queries, 200))
        y, lse = b.emit_all("attention", q, k, k, given, **ATTRS)
        operands = q, k, k, q, lse, lse, given
        made = y, b.emit("attention_dq", *operands, **ATTRS), *b.emit_all("attention_dkv", *operands, **ATTRS)
        results |= {f"y{layer}{n}": x for n, x in enumerate(made)}
    return b.finish(results)


def packed(module):
    return pack_masks(module, PassContext(spec_for("sm_90")))


@pytest.mark.parametrize("name", MASKS)
def test_each_mask_is_packed_once_each_way_and_means_the_same(name):
    mask, rng = MASKS[name](*np.indices((2, 2, 150, 200), sparse=True)), np.random.default_rng(0)
    module = layers(mask)
    slots = {
        f"x{i}{n}": rng.integers(-2, 3, (2, 2, n, 4)).astype("float32") for i in (0, 1) for n in (150, 200)
    }
    before, after = (reference.run(each, slots | {"mask": mask}) for each in (module, packed(module)))
    assert all(np.array_equal(before[slot], after[slot]) for slot in before)
    assert sum(x.op == "min" for x in read(packed(module)).values) == 2


def test_the_skips_are_as_long_as_they_can_be():
    mask = MASKS["band"](*np.indices((2, 2, 150, 200), sparse=True))
    b = Builder()
    _, skips = pack(b, b.slot("mask", TensorType(mask.shape, "bool")), 200, False)
    found = reference.run(b.finish({"skips": skips}), {"mask": mask})["skips"]
    assert found.tolist() == [[[[0, 2], [2, 2]]], [[[0, 2], [2, 2]]]]


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"queries": 1}])
def test_other_attention_keeps_its_mask(options):
    module = layers(np.ones((1, 1, 1, 200), bool), **options)
    assert packed(module) is module


def test_a_padded_step_on_tensor_cores_agrees_with_float32(need):
    g, rng, names = gk.Graph(), np.random.default_rng(0), ("q", "k", "v", "bias")
    shapes = (2, 2, 70, 16), (2, 1, 70, 16), (2, 1, 70, 16), (2, 70, 70)
    q, k, v, bias = (
        g.parameter(n, x, rng.standard_normal(x, "float32")) for n, x in zip(names, shapes, strict=True)
    )
    y = g.attention(q, k, v, dropout=0.2, bias=bias, segments=g.input("ids", [2, 70], dtype="int32"))
    g.set_outputs([g.sum(g.sin(y))])
    found = []
    for precision in ("fp32", "bf16"):
        session = gk.build_session(g, device=need("cuda"), precision=precision)
        session.set_input("ids", np.arange(70, dtype="int32") // np.int32([[20], [50]]))
        session.backward()
        found.append([session.read_param_grad(name) for name in names])
    for exact, rounded in zip(*found, strict=True):
        assert np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)
