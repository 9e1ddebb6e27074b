"""What the tests of the passes over images share."""

import dataclasses

import numpy as np

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes

from support.plans import BRANCHING

CARD = dataclasses.replace(BRANCHING, tensor_cores="wgmma")


def lowered(g):
    trained = tuple(name for name in g.parameters if "running" not in name)
    return lower(g, sizes={}, training=True, outputs=range(len(g.outputs)), loss=0, wrt=trained)


def compiled(g, spec=CARD, precision="fp32", **options):
    return run_passes(lowered(g), PassContext(spec, precision=Precision(precision), **options))


def kernels(module):
    return [x.attrs["kernel"] for x in read(module).values if x.op == "fused" and x.attrs["output"] == 0]


def assert_same_numbers(before, after, given=()):
    rng = np.random.default_rng(0)
    state = {
        slot: rng.standard_normal(x.shape) * (x.dtype == "float32") for slot, x in read(before).slots.items()
    }
    wanted, got = (reference.run(module, state | dict(given)) for module in (before, after))
    assert wanted.keys() == got.keys()
    for slot, array in wanted.items():
        assert got[slot].shape == array.shape
        np.testing.assert_allclose(got[slot], array, 1e-7, 1e-8, err_msg=slot)


def small_resnet():
    g = gk.Graph()
    logits = gk.models.ResNet(g, gk.models.ResNetConfig((1, 1), width=32))(g.input("x", [32, 3, 128, 128]))
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", [32], dtype="int32"))])
    return g
