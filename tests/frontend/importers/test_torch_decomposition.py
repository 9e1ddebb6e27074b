"""Traces are decomposed call by call, unless a write in place can be seen through another view."""

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

import gradkiln as gk
from gradkiln.frontend.lowering import lower
from gradkiln.passes.context import PassContext
from gradkiln.passes.patterns import patterns

from support.importers import Lambda, assert_evaluates_alike, assert_trains_alike, randomised
from support.plans import SERIAL


def seen_through_a_view(h):
    row = h[:, 0]
    h.mul_(2)
    return row


def written_through_a_view(h):
    h.flatten(1).relu_()
    return h


def seen_through_dropout(h):
    F.dropout(h, 0.5, False).transpose(1, 2).add_(1)
    return h


@pytest.fixture
def retraces(monkeypatch):
    calls, original = [], torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram, "run_decompositions", lambda *a: calls.append(a) or original(*a)
    )
    return calls


def test_a_residual_block_is_traced_no_further_and_serves_any_batch(retraces):
    def forward(m, x):
        h = m.norm(m.conv(m.norm(x).relu_()))
        h += x
        return F.silu(h, inplace=True) * x.shape[0] ** -0.5

    module = randomised(Lambda(forward, conv=nn.Conv2d(2, 2, 3, padding=1), norm=nn.BatchNorm2d(2)))
    g, x = gk.from_torch(module, torch.ones(3, 2, 4, 4)), torch.linspace(-1, 2, 17 * 32).view(17, 2, 4, 4)
    assert not retraces
    assert_evaluates_alike(g, module, [x])
    for ours, theirs in assert_trains_alike(g, module, [x]).values():
        assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("write", [seen_through_a_view, written_through_a_view, seen_through_dropout])
def test_a_write_reaches_the_other_views(write):
    module = randomised(Lambda(lambda m, x: write(x * m.w), w=nn.Parameter(torch.ones(4))))
    x = torch.linspace(-1, 1, 24).view(2, 3, 4)
    g = gk.from_torch(module, x, named_sizes={})
    assert_evaluates_alike(g, module, [x])
    assert_trains_alike(g, module, [x])


class Refused(nn.Module):
    def forward(self, x):
        kept = x[x > 0]
        scaled = x * x.sum().item()
        values = torch.linalg.eigvalsh(x)
        return kept.exp().sum(), scaled, values


def test_each_refusal_has_its_line_and_advice():
    with pytest.raises(gk.GraphError) as caught:
        gk.from_torch(Refused(), torch.eye(2), named_sizes={})
    lines = str(caught.value).splitlines()[1:]
    expected = [
        ("torch.where", "kept = "),
        ("keep it a tensor", "scaled = "),
        ("other operators", "values = "),
    ]
    for reason, place, (advice, source) in zip(lines[::2], lines[1::2], expected, strict=True):
        assert advice in reason
        assert source in place


class Unfused(nn.Module):
    def forward(self, x):
        scores = (x @ x.mT).relu()
        weights = scores.softmax(-1)
        return weights @ x


def test_a_report_names_the_line_in_the_module():
    g = gk.from_torch(Unfused(), torch.ones(2, 16, 4), named_sizes={})
    context = PassContext(SERIAL)
    patterns(lower(g, sizes={}, training=False, outputs=[0]), context)
    (missed,) = context.record.missed
    assert missed.endswith("weights = scores.softmax(-1)")


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: torch.tensor(x.numpy()), r"hands a tensor to NumPy.*\n  at .*x\.numpy"),
        (lambda m, x: x @ torch.ones(9, 2), r"same reduction dim.*\n  at .*ones\(9, 2"),
    ],
)
def test_a_forward_pass_that_fails_is_shown_by_its_line(forward, message):
    with pytest.raises(gk.GraphError, match=message):
        gk.from_torch(Lambda(forward), torch.eye(2), named_sizes={})
