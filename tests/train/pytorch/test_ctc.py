"""`ctc_loss` imported and in a step, against PyTorch's own."""

import pytest

import gradkiln as gk

torch = pytest.importorskip("torch")

from support.importers import assert_evaluates_alike, assert_trains_alike
from support.own_loops import assert_same_script, counted_traces, snapshot

nn, ctc_loss = torch.nn, torch.nn.functional.ctc_loss


def test_every_form_has_pytorchs_losses_and_gradients():
    """The samples repeat a label, have none, just fit, do not fit, and have no frames."""
    targets = torch.tensor([[1, 1, 2], [-100, -100, -100], [3, 3, 3], [2, 2, 9], [0, 1, 0], [1, 0, 0]])
    heard, lengths = torch.tensor([7, 4, 5, 2, 6, 0]), torch.tensor([3, 0, 3, 2, 3, 1])
    joined = targets[torch.arange(3) < lengths[:, None]]

    class Losses(nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = nn.Parameter(torch.randn(7, 6, 5, generator=torch.Generator().manual_seed(0)) - 1)

        def forward(self, targets, joined, heard, lengths):
            x = self.scores
            each = ctc_loss(x, targets, heard, lengths, 4, "none", zero_infinity=True)
            mean = ctc_loss(x.log_softmax(2), joined, heard, lengths, 4, zero_infinity=True)
            alone = ctc_loss(x[:, 0], targets[0, :1], (6,), (1,), reduction="sum")
            return each, mean, alone, ctc_loss(x.detach(), targets, heard, lengths, 4, "none").isinf()

    module, inputs = Losses(), (targets, joined, heard, lengths)
    g = gk.from_torch(module, inputs, named_sizes={})
    assert_evaluates_alike(g, module, inputs)
    assert_trains_alike(g, module, inputs)


def _loss(model, x, targets, heard, lengths):
    return nn.CTCLoss()(model(x).log_softmax(2).transpose(0, 1), targets, heard, lengths)


def test_one_plan_serves_all_lengths_and_refuses_those_past_the_data(monkeypatch):
    traces, steps = counted_traces(monkeypatch), []
    axes = {"x": {1: "time"}, "targets": {1: "text"}}

    def batch(frames, labels):
        lengths = torch.tensor([frames, frames - 2, frames]), torch.tensor([labels, 1, labels - 1])
        return torch.randn(3, frames, 4), torch.randint(1, 6, (3, labels)).float(), *lengths

    def script(make_step):
        model = nn.Linear(4, 6)
        steps.append(make_step(model, torch.optim.SGD(model.parameters(), 0.1), _loss))
        for sizes in (9, 3), (13, 5), (5, 1):
            yield steps[-1](*batch(*sizes))
        yield snapshot(model)

    assert_same_script(script, "cpu", named_sizes=axes, bounds={"time": 14, "text": 6})
    assert traces == [axes] and not steps[-1].report.exact_sizes
    x, targets, heard, lengths = batch(9, 3)
    with pytest.raises(gk.InputError, match="input_lengths of ctc_loss must be within"):
        steps[-1](x, targets, heard + 1, lengths)
    with pytest.raises(gk.InputError, match="target_lengths exceed"):
        steps[-1](x, targets, heard, lengths + 1)


def test_lengths_in_lists_become_inputs_once_one_changes(monkeypatch):
    traces = counted_traces(monkeypatch)

    def script(make_step):
        model = nn.Linear(4, 6)
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), _loss)
        for lengths in ([5, 4], [2, 1]), ([3, 4], [2, 2]), ([5, 5], [1, 0]):
            yield step(torch.randn(2, 5, 4), torch.tensor([[1, 2], [3, 3]]), *lengths)
        yield snapshot(model)

    assert_same_script(script, "cpu")
    assert len(traces) == 2
