"""The analyses follow an operator that they have never heard of, from its entry in the table alone."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.export.signature import Signature
from gradkiln.frontend.analysis.losses.loss_terms import loss_terms
from gradkiln.frontend.generation.causality import Causality
from gradkiln.frontend.generation.model import LanguageModel
from gradkiln.ir.kernel import Kernel, Node
from gradkiln.ir.ops import OPS, Kind, Op
from gradkiln.ir.ops.axes import Role, along
from gradkiln.ir.ops.base import Cost
from gradkiln.ir.types import TensorType
from gradkiln.passes.work import work


@pytest.fixture(params=[Role.ORDERED, Role.MIXED])
def novel(request, monkeypatch):
    op = Op(
        "novel",
        Kind.OTHER,
        lambda x, axis: x,
        np.maximum.accumulate,
        axes=lambda y, x, axis: [along(request.param, x, axis)],
        work=lambda y, x: Cost(7 * y.size, [x.size]),
    )
    monkeypatch.setitem(OPS, "novel", op)
    return lambda g, x, axis: g._emit("novel", x, axis=axis)


@pytest.mark.parametrize("rows", ["batch", 4])
@pytest.mark.parametrize(("axis", "batch"), [(0, None), (1, "batch")])
def test_an_export_serves_any_batch_if_rows_stay_apart(novel, rows, axis, batch):
    g = gk.Graph()
    g.set_outputs([novel(g, g.input("x", [rows, 4]), axis)])
    assert Signature(g, None).batch == batch


def test_a_cache_serves_it_unless_it_runs_along_the_positions(novel):
    def model(axis):
        g = gk.Graph()
        x = g.embedding(g.input("ids", [1, "seq"], "int32"), g.parameter("table", [5, 5]))
        g.set_outputs([novel(g, x, axis)])
        return Causality(LanguageModel(g)).model

    assert model(2).seq == "seq"
    with pytest.raises(gk.GraphError, match="may mix positions"):
        model(1)


def kinds_of(loss, rows):
    g = gk.Graph()
    g.set_outputs([loss(g, g.input("x", [rows, 3]) * g.parameter("w", [3]))])
    return set(loss_terms(g, g.outputs[0], ["w"], accumulates=True).uses.values())


@pytest.mark.parametrize("rows", ["batch", 4])
def test_a_loss_is_weighted_unless_it_runs_along_the_batch(novel, rows):
    assert kinds_of(lambda g, y: g.mean(novel(g, y, 1)), rows) == {"mean"}
    with pytest.raises(gk.GraphError, match="reduction="):
        kinds_of(lambda g, y: g.mean(novel(g, y, 0)), rows)


def test_it_does_not_hide_a_division_by_the_batch(novel):
    for through in (novel, lambda g, y, axis: g.max(y, axis), lambda g, y, axis: g.take(y, [0, 2], axis)):
        with pytest.raises(gk.GraphError, match="reduction="):
            kinds_of(lambda g, y, through=through: g.sum(through(g, y / y.shape[0], 1)), "batch")


def test_its_work_is_counted(novel):
    type = TensorType((3, 5))
    kernel = Kernel((Node("slot", (), (), type), Node("novel", (0,), (("axis", 1),), type)), 1, (1,))
    assert work(kernel) == (("novel",), 2 * type.nbytes, 7 * type.size)
