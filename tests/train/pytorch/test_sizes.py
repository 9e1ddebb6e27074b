"""Batches of many sizes: a few traces and plans give what eager PyTorch does."""

import pytest

import gradkiln as gk
from gradkiln.train.engine.engine import Engine
from gradkiln.train.session import engine_of

torch = pytest.importorskip("torch")

from support.own_loop_scripts import batch, mlp, mse, tiny_bert
from support.own_loops import assert_same_script, compiled_on, counted_traces, snapshot
from support.train import risen

nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def plans(monkeypatch):
    """The sizes that each plan is built for, whenever one is bound."""
    bound, bind = [], Engine._bind

    def noting(engine, entry, sized):
        bound.append(tuple(entry.built.values()))
        return bind(engine, entry, sized)

    monkeypatch.setattr(Engine, "_bind", noting)
    return bound


def on_lengths(loss, lengths, steps=None, **keywords):
    def script(make_step):
        model = nn.Linear(3, 2)
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss, **keywords)
        for length in lengths:
            yield step(torch.randn(2, length, 3))
        yield snapshot(model)
        if steps is not None:
            steps.append(step)

    return script


def test_stated_sizes_give_bert_one_trace_and_one_plan(any_device, plans, monkeypatch):
    traces, text = counted_traces(monkeypatch), {0: "batch", 1: "seq"}
    named_sizes = {"input_ids": text, "attention_mask": text, "labels": {0: "batch"}}

    def script(make_step):
        model = tiny_bert()
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
        step = make_step(model, optimizer, named_sizes=named_sizes, bounds={"batch": 5, "seq": 21}, clip=0.5)
        for rows, length in ((5, 7), (5, 21), (5, 2), (3, 13), (5, 7), (1, 5), (5, 1)):
            mask = (torch.arange(length) <= torch.randint(length, (rows, 1))).long()
            ids, labels = torch.randint(1, 23, (rows, length)) * mask, torch.randint(3, (rows,))
            yield step(input_ids=ids, attention_mask=mask, labels=labels)
        yield snapshot(model)

    assert_same_script(script, any_device)
    assert traces == [named_sizes] and plans == [(5, 21)]


def test_lengths_are_found_to_vary_and_a_short_batch_costs_one_plan(device, plans, monkeypatch):
    traces = counted_traces(monkeypatch)

    def loss(model, x):
        y = model(x).softmax(1)
        return (y[:, -1] - y.mean(1)).square().mean(), y.transpose(0, 1), y[:, 1:].argmax(-1)

    def script(make_step):
        model = nn.Linear(3, 2, bias=False)
        step = make_step(model, torch.optim.Adam(model.parameters(), 0.05), loss)
        for lengths in ((11, 16, 9, 13), (12, 11, 16, 10)):
            yield from (step(torch.randn(4, length, 3)) for length in lengths)
            yield step(torch.randn(3, lengths[-1], 3))
        yield snapshot(model)

    assert_same_script(script, device)
    assert traces == [{}, {"x": {1: "size_0"}}, {"x": {0: "size_0", 1: "size_1"}}]
    assert plans == [(), (risen(16, device),), (3, risen(16, device))]


def test_a_batch_size_has_exact_plans_until_its_third_value(any_device, plans):
    def script(make_step):
        model = mlp()
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), mse)
        yield from (step(*batch(rows)) for rows in (6, 3, 6, 3, 7, 5, 8, 6))
        yield snapshot(model)

    assert_same_script(script, any_device)
    assert plans == [(), (3,), (8,)]


def test_a_ragged_loop_stops_going_back_to_its_first_trace(any_device, plans):
    def loss(model, x):
        return model(x).square().mean()

    step = compiled_on(any_device)(model := nn.Linear(3, 2), torch.optim.SGD(model.parameters()), loss)
    sessions = []
    for length in (9, 10, 9, 11, 12, 13, 14, 9):
        step(torch.randn(2, length, 3))
        sessions.append(step.session)
    assert sessions[2] is sessions[0] and sessions[-1] is sessions[1]
    assert plans == [(), (risen(16, any_device),)]
    assert engine_of(sessions[0]).scratch is engine_of(sessions[1]).scratch


def test_exact_bounds_are_followed(any_device, plans):
    script = on_lengths(lambda model, x: model(x).square().mean(), (5, 6, 7), bounds="exact")
    assert_same_script(script, any_device)
    assert plans == [(), (6,), (7,)]


def test_a_trace_serves_only_the_sizes_that_its_guards_allow(any_device, monkeypatch):
    traces = counted_traces(monkeypatch)

    def loss(model, x):
        y = model(x).square().mean()
        # No named size can state the second condition.
        return y * 2 if x.shape[1] > 13 else y * 3 if x.shape[1] / 4 == 2.75 else y

    stated = {"named_sizes": {"x": {1: "seq"}}, "bounds": {"seq": 16}}
    assert_same_script(on_lengths(loss, (9, 13, 14, 11, 16, 10, 11), **stated), any_device)
    assert len(traces) == 3


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (
            lambda model, x: sum(model(each).square().mean() for each in x.unbind(1)),
            "leave axis 1 of 'x' free",
        ),
        (lambda model, x: F.interpolate(model(x).mT, 5, mode="linear").square().mean(), "for each size"),
    ],
)
def test_what_needs_exact_sizes_gets_them_and_the_report_says_why(loss, why, any_device):
    steps = []
    assert_same_script(on_lengths(loss, (2, 3, 2, 3), steps), any_device)
    assert why in " ".join(steps[-1].report.exact_sizes) and why in str(steps[-1].report)


def test_bad_sizes_are_refused_by_name(any_device):
    model, rows = mlp(), {"x": {0: "rows"}, "y": {0: "rows"}}
    refusals = [
        ("no size has a name", {"bounds": {"rows": 8}}),
        ("'row'", {"named_sizes": rows, "bounds": {"row": 8}}),
        ("a bound on 'rows'", {"named_sizes": rows, "bounds": {"rows": 0}}),
        ('bounds is "auto"', {"bounds": "tight"}),
        ("named_sizes must be like", {"named_sizes": {"x": ["rows"]}}),
        ("named_sizes.*'z'", {"named_sizes": {"z": {0: "rows"}}}),
        ("axis 2 of 'x'", {"named_sizes": {"x": {2: "rows"}}}),
        ("'n' is 5 along axis 1 of 'x', but 3", {"named_sizes": {"x": {1: "n"}, "y": {1: "n"}}}),
        ("'rows' is 6, which is past its bound of 4", {"named_sizes": rows, "bounds": {"rows": 4}}),
    ]
    for words, keywords in refusals:
        with pytest.raises(gk.InputError, match=words):
            compiled_on(any_device)(model, torch.optim.SGD(model.parameters()), mse, **keywords)(*batch())
