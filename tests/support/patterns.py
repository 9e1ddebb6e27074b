"""Runs the `patterns` pass on a Graph, and holds what it makes against the written form, in NumPy."""

from typing import NamedTuple

import numpy as np

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import Program, read
from gradkiln.ir.state import slots
from gradkiln.passes.context import PassContext, Record
from gradkiln.passes.patterns import patterns
from gradkiln.passes.training.autodiff import autodiff

from support.plans import SERIAL


class Found(NamedTuple):
    program: Program
    record: Record
    output: np.ndarray

    def ops(self, name):
        return [value for value in self.program.values if value.op == name]

    @property
    def attention(self):
        (only,) = self.ops("attention")
        return only


def graph_of(build, shapes, inputs):
    """`build` gets a parameter for each of `shapes`, then the `inputs`. Its result is output 1."""
    g, rng = gk.Graph(), np.random.default_rng(0)
    values = {f"p{n}": rng.normal(size=shape).astype("float32") for n, shape in enumerate(shapes)}
    parameters = [g.parameter(name, x.shape, init=x) for name, x in values.items()]
    y = build(g, *parameters, *(g.input(name, x.shape, x.dtype.name) for name, x in inputs.items()))
    g.set_outputs([g.sum(y * rng.normal(size=y.shape).astype("float32")), y])
    return g, values


def found_in(build, *shapes, gradients=True, **inputs):
    g, values = graph_of(build, shapes, inputs)
    wrt = list(values) if gradients else []
    written, context = lower(g, sizes={}, training=True, outputs=[1], loss=0, wrt=wrt), PassContext(SERIAL)
    rewritten = patterns(written, context)
    given = {slots.parameter(name): x for name, x in values.items()} | {slots.FAULT: 0}
    given |= {slots.input(name): x for name, x in inputs.items()}
    want, got = (reference.run(autodiff(each), given) for each in (written, rewritten))
    for slot, array in want.items():
        np.testing.assert_allclose(got[slot], array, rtol=1e-5, atol=1e-6, err_msg=slot)
    return Found(read(rewritten), context.record, got[slots.output(1)])
