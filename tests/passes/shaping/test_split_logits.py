import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.kernels.boxes import boxes_of
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.frontend.lowering import lower
from gradkiln.ir import reference
from gradkiln.ir.program import read
from gradkiln.ir.state.precision import Precision
from gradkiln.passes.context import PassContext
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan
from gradkiln.passes.shaping import split_logits
from gradkiln.passes.training.autodiff import autodiff
from gradkiln.passes.training.pick_classes import pick_classes
from gradkiln.train.build.report import OptimizeReport, fill_report


def model(outputs, batch=3, length=7, width=4, vocabulary=37):
    g = gk.Graph()
    table = g.parameter("table", [vocabulary, width])
    ids, labels = (g.input(name, [batch, length], dtype="int32") for name in ("ids", "labels"))
    g.set_outputs(outputs(g, g.matmul_bt(g.tanh(g.embedding(ids, table)), table), labels))
    return g


def lowered(g):
    return lower(g, sizes={}, training=True, outputs=range(len(g.outputs)), loss=0, wrt=tuple(g.parameters))


def plain(g, x, y):
    return [g.cross_entropy_loss(x, y)]


def planned(g):
    context = PassContext(spec_for("sm_90"), precision=Precision("bf16"))
    return draft_plan(run_passes(lowered(g), context), context)[0], context.record


@pytest.fixture
def at_any_size(monkeypatch):
    for name, value in {"LEAST_BYTES": 0, "MOST_BYTES": 1, "LEAST_ROWS": 8, "TILE_ROWS": 8}.items():
        monkeypatch.setattr(split_logits, name, value)


CUT = {
    "plain": plain,
    "bias and cap": lambda g, x, y: plain(g, 3 * g.tanh(x + g.parameter("bias", [37])), y),
    "weights": lambda g, x, y: [
        g.cross_entropy_loss(x, y, weight=np.linspace(1, 2, 37), label_smoothing=0.1)
    ],
    "gather": lambda g, x, y: [-g.mean(g.gather(g.log_softmax(x), y[..., None], 2))],
    "weighted gather": lambda g, x, y: [
        -g.mean(g.gather(g.log_softmax(x) * np.linspace(1, 2, 37), y[..., None], 2))
    ],
    "gather of the likeliest": lambda g, x, y: [
        *plain(g, x, y),
        g.gather(g.tanh(x), g.argmax(x, 2, True), 2),
        g.gather(g.input("teacher", [3, 7, 37]), g.argmax(x, 2, True), 2),
    ],
    "for each position": lambda g, x, y: plain(g, x * g.input("heat", [7, 1]), y),
    "dense labels": lambda g, x, y: plain(g, x, g.softmax(g.input("teacher", [3, 7, 37]))),
    "predictions": lambda g, x, y: [*plain(g, x, y), g.argmax(x, 2), g.max(x)],
}
WHOLE = {
    "an output": lambda g, x, y: [*plain(g, x, y), x],
    "a gradient that needs every row": lambda g, x, y: [g.sqrt(*plain(g, x, y))],
    "rows that meet": lambda g, x, y: plain(g, x - g.mean(x, 1, True), y),
    "rows that move": lambda g, x, y: plain(g, x[:, 1:], y[:, 1:]),
    "a total for each sequence": lambda g, x, y: plain(g, x * g.parameter("heat", [3, 1, 1]), y),
    "a gather across rows": lambda g, x, y: [
        *plain(g, x, y),
        g.gather(x, g.input("which", [3, 1, 37], dtype="int32"), 1),
    ],
    "no softmax": lambda g, x, y: [g.mean(x * x)],
}


@pytest.mark.parametrize("name", CUT)
def test_pieces_give_what_the_whole_gives(name, at_any_size):
    whole, rng = autodiff(pick_classes(lowered(model(CUT[name])))), np.random.default_rng(0)
    cut = split_logits.split_logits(whole, PassContext(spec_for("sm_90")))
    assert not any(x.op == "matmul" and x.shape == (21, 37) for x in read(cut).values)
    slots = {
        slot: rng.integers(0, 37, x.shape) if x.dtype == "int32" else rng.normal(size=x.shape)
        for slot, x in read(cut).slots.items()
    }
    found = reference.run(cut, slots)
    for slot, expected in reference.run(whole, slots).items():
        np.testing.assert_allclose(found[slot], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", WHOLE)
def test_logits_that_are_needed_together_stay_whole(name, at_any_size):
    whole = autodiff(lowered(model(WHOLE[name])))
    context = PassContext(spec_for("sm_90"))
    assert split_logits.split_logits(whole, context) is whole
    missed = ["stored whole" in text and "at test_split_logits.py" in text for text in context.record.missed]
    assert missed == [True] * (name != "no softmax")


def test_logits_past_what_int32_counts_take_the_memory_of_one_piece():
    plan, _ = planned(model(plain, 8, 2048, 64, 151_936))
    largest = max(x.type.nbytes for x in plan.buffers)
    assert largest < 2**29 and sum(plan.arenas) < largest + 2**27


def test_shifted_logits_are_cut_too_and_the_copy_engine_fetches_their_operands():
    context = PassContext(spec_for("sm_90"), precision=Precision("bf16"))
    fused = read(run_passes(lowered(model(WHOLE["rows that move"], 4, 512, 64, 151_936)), context)).values
    products = {x.attrs["kernel"] for x in fused if x.op == "fused" and x.attrs["kernel"].name == "matmul"}
    assert context.record.rules["logits-in-pieces"] == 1 and all(map(boxes_of, products))


def test_an_output_of_that_size_is_stored_whole():
    plan, _ = planned(model(WHOLE["an output"], 8, 2048, 64, 151_936))
    assert [x.type.shape for x in plan.buffers if x.slot == "output:1"] == [(8, 2048, 151_936)]


def test_the_report_names_a_large_output():
    report = OptimizeReport("a card")
    fill_report(report, planned(model(WHOLE["an output"], 2, 1024, 64, 16_384))[1])
    assert "output:1 float32[2, 1024, 16384] takes 128 MiB" in str(report)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_accumulated_steps_in_pieces_follow_the_softmax(device, precision, tolerance, at_any_size):
    rng, optimizer = np.random.default_rng(0), gk.Optimizer.sgd(1.0).with_accumulation(2)
    table, ids = rng.normal(size=(37, 4)), rng.integers(0, 37, (2, 3, 7))
    labels = np.where(rng.random(ids.shape) < 0.3, -100, rng.integers(0, 37, ids.shape))
    session, report = gk.build_session_with_report(
        model(plain), device=device, precision=precision, optimizer=optimizer
    )
    assert report.rules_fired["logits-in-pieces"] == 1
    session.set_parameter("table", table)
    for batch in zip(ids, labels, strict=True):
        session.step(dict(zip(("ids", "labels"), batch, strict=True)))
    ids, labels = ids[labels >= 0], labels[labels >= 0]
    hidden = np.tanh(table[ids])
    powers = np.exp(hidden @ table.T)
    error = (powers / powers.sum(1, keepdims=True) - np.eye(37)[labels]) / len(ids)
    gradient = error.T @ hidden
    np.add.at(gradient, ids, error @ table * (1 - hidden**2))
    np.testing.assert_allclose(table - session.read_param("table"), gradient, atol=tolerance)
