"""What `attention` does to its scores: the bias, the cap, segments and dropout."""

import numpy as np
import pytest

from gradkiln.frontend.graph import Graph
from gradkiln.frontend.lowering import lower
from gradkiln.ir.ops.pair_dropout import pair_kept
from gradkiln.ir.program import read
from gradkiln.ir.state import slots
from gradkiln.ir.state.precision import Precision
from gradkiln.ir.support.errors import GraphError, ShapeError
from gradkiln.passes.context import PassContext
from gradkiln.passes.precision.narrow_operands import precision
from gradkiln.passes.training.autodiff import autodiff

from support.operator_cases import Draw
from support.operators import assert_close, run_slots, torch_gradients
from support.plans import SERIAL


@pytest.mark.parametrize("bias_shape", [(4, 11, 11), (3, 1, 1, 11), (11, 11)])
@pytest.mark.parametrize(("causal", "order"), [(False, 1), (True, 1), (True, 2)])
def test_a_bias_a_cap_segments_and_dropout_together(bias_shape, causal, order):
    """The values hold an identity matrix, so the result shows which weights were kept."""
    torch = pytest.importorskip("torch")
    g, r, names = Graph(), Draw("adjusted scores"), ("q", "k", "v", "bias")
    values = np.concatenate([np.tile(np.eye(11, dtype="float32"), (3, 2, 1, 1)), r(3, 2, 11, 4)], -1)
    arrays, incoming = (r(3, 4, 11, 5), r(3, 2, 11, 5), values, r(*bias_shape)), r(3, 4, 11, 15)
    # All of such a row is absorbed, so that its weights are equal.
    arrays[3][1] = np.finfo("float32").min
    ids = np.arange(11, dtype="int32") // np.int32([[4], [7], [11]])
    q, k, v, bias = (g.parameter(name, x.shape, x) for name, x in zip(names, arrays, strict=True))
    y = g.attention(q, k, v, causal, 6, scale=0.7, dropout=0.25, bias=bias, softcap=1.5, segments=ids)
    loss = g.sum(y * y * incoming)
    if order == 2:
        loss = sum(g.sum(x * Draw("probe")(*x.shape)) for x in g.grad(loss, [q, k, v, bias]))
    g.set_outputs([loss, y])
    trained = run_slots(g, wrt=list(names))

    q, k, v, bias = leaves = [torch.tensor(x).double().requires_grad_() for x in arrays]
    ahead = np.arange(11) - np.arange(11)[:, None]
    visible = (ids[:, None, :, None] == ids[:, None, None]) & (ahead > -6) & (ahead < (1 if causal else 6))
    scores = 1.5 * (0.7 * q @ k.repeat_interleave(2, 1).mT / 1.5).tanh() + bias
    weights = scores.masked_fill(~torch.tensor(visible), -np.inf).softmax(-1)
    kept = torch.tensor(trained[slots.output(1)][..., :11] != 0)
    assert kept[weights > 0].double().mean().item() == pytest.approx(0.75, abs=0.07)
    expected = (weights * kept / 0.75) @ v.repeat_interleave(2, 1)
    assert_close(trained[slots.output(1)], expected.detach(), 1e-6, "result")
    gradients = torch_gradients(torch, (expected**2 * torch.tensor(incoming)).sum(), leaves)
    if order == 2:
        probe = sum((x * torch.tensor(Draw("probe")(*x.shape))).sum() for x in gradients)
        gradients = torch_gradients(torch, probe, leaves)
    for name, gradient in zip(names, gradients, strict=True):
        assert_close(trained[slots.gradient(name)], gradient.detach(), 2e-6, name)


def test_second_derivatives_multiply_only_halves_in_a_half_precision():
    g = Graph()
    leaves = [g.parameter(name, [2, 2, 9, 8]) for name in "qkv"]
    g.set_outputs([sum(g.sum(x * x) for x in g.grad(g.sum(g.sin(g.attention(*leaves))), leaves))])
    module = lower(g, sizes={}, training=True, outputs=[0], loss=0, wrt=tuple("qkv"))
    program = read(autodiff(precision(module, PassContext(SERIAL, precision=Precision("bf16")))))
    assert {x.args[0].dtype for x in program.values if x.op == "matmul"} == {"bfloat16"}


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_the_draws_of_dropout_look_independent(dropout):
    """Even those of neighbouring seeds. Each statistic is standard normal if they are."""
    kept = pair_kept(np.arange(4)[:, None, None], np.arange(512)[:, None], np.arange(512), dropout)
    z = (kept - (1 - dropout)) / np.sqrt(dropout * (1 - dropout))
    corners = z[:, 1:, 1:] * z[:, :-1, 1:] * z[:, 1:, :-1] * z[:, :-1, :-1]
    neighbours = z[1:] * z[:-1], z[:, 1:] * z[:, :-1], z[..., 1:] * z[..., :-1], np.triu(z * z.mT, 1)
    assert all(abs(each.sum()) < 4 * np.sqrt(each.size) for each in (z, corners, *neighbours))
    for lines in (z[0], z[0].T):
        assert (lines.sum(1) / np.sqrt(512)).std() == pytest.approx(1, abs=0.12)
        assert (np.corrcoef(lines) * np.sqrt(512))[np.triu_indices(512, 1)].std() == pytest.approx(
            1, abs=0.02
        )


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"bias": np.zeros((3, 4), "float32")}, "bias"),
        ({"softcap": 0}, "a positive softcap"),
        ({"segments": np.zeros((1, 3), "int32")}, "segments of one integer"),
    ],
)
def test_bad_options_are_named(options, problem):
    g = Graph()
    x = g.input("x", [1, 2, 4, 8])
    with pytest.raises((GraphError, ShapeError), match=problem):
        g.attention(x, x, x, **options)
