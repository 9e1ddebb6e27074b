"""The model and the optimizer stay PyTorch's: each script gives the same with and without `gk.compile`."""

import contextlib
import copy
import gc
import io
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.devices import open_device

torch = pytest.importorskip("torch")

from gradkiln.train.engine.engine import Engine
from gradkiln.train.pytorch.optimizers import OptimizerReading

from support.own_loop_scripts import batch, mlp, mse
from support.own_loops import (
    EagerStep,
    assert_alike,
    assert_same_script,
    compiled_on,
    counted_traces,
    snapshot,
)

nn = torch.nn


def test_what_is_done_between_steps_acts_as_without_us(device):
    def script(make_step):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=30)
        early_view, step = model[2].bias.detach()[1:], make_step(model, optimizer, mse, clip=0.5)

        def two_steps():
            for _ in range(2):
                yield step(*batch())
                scheduler.step()

        yield from two_steps()
        yield early_view.clone()
        saved = snapshot(model, optimizer)
        early_view.mul_(2)
        model[0].weight.data.mul_(0.5)
        yield from two_steps()
        for _ in range(3):
            model[0].weight.data = model[0].weight.data.clamp(-0.2, 0.2)
            yield from two_steps()
        with torch.no_grad():
            yield model(batch()[0]), copy.deepcopy(model)(batch()[0])
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        yield from two_steps()
        optimizer.zero_grad()
        mse(model, *batch()).backward()
        optimizer.step()
        optimizer.state[model[0].bias]["exp_avg"].zero_()
        yield from two_steps()
        file = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        yield torch.load(io.BytesIO(file.getvalue()))

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_same_script(script, device)


def test_numbers_and_tensors_that_change_are_inputs(any_device, monkeypatch):
    traces = counted_traces(monkeypatch)

    def script(make_step):
        model, options, target = nn.Linear(5, 3), SimpleNamespace(weight=1.0), None
        model.temperature, model.offset, model.epoch = 2.0, torch.zeros(3), 0

        def loss(model, x, done):
            y = model(x) / model.temperature + model.offset
            return (y - target).square().mean() * min(1, done / 4) + (1 - options.weight) * y.mean()

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        for n in range(1, 9):
            model.temperature, options.weight, model.epoch = 2 / n, 0.9**n, n
            x, target = batch()
            model.offset.data.add_(0.1)
            yield step(x, n)
        yield snapshot(model)

    assert_same_script(script, any_device)
    # One more when `min` takes its other side.
    assert len(traces) == 3


def test_a_bound_that_changes_gives_a_tie_the_gradient_that_a_number_does(any_device, monkeypatch):
    traces = counted_traces(monkeypatch)

    def script(make_step):
        model = nn.Linear(5, 3, bias=False)

        def loss(model, edge):
            w = model.weight
            x = w - w.detach() + torch.arange(-7.0, 8).view(3, 5)
            clamped = x.clamp(-edge, edge), torch.clip(min=-2, max=edge, input=x), (x * 1).clamp_min_(edge)
            return sum(each.sum() * 2**n for n, each in enumerate(clamped))

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        for edge in range(1, 5):
            yield step(float(edge))
        yield snapshot(model)

    assert_same_script(script, any_device)
    assert len(traces) == 2


def test_bad_input_is_refused_and_changes_nothing(any_device):
    model = nn.Sequential(nn.Embedding(4, 5), nn.Linear(5, 3))
    optimizer, make_step = torch.optim.Adam(model.parameters()), compiled_on(any_device)
    before, ids = snapshot(model, optimizer), torch.tensor([1, 3])

    def refused(words):
        return pytest.raises(gk.InputError, match=words)

    with refused("4 of the optimizer's 4 parameters belong to neither"):
        make_step(model, torch.optim.Adam(mlp().parameters()))
    with refused(r"one floating-point number, but is torch.float32\[2, 3\]"):
        make_step(model, optimizer)(ids)
    with refused("the model is split: '0.0.weight' is on cpu, '1.weight' is on meta"):
        make_step(nn.Sequential(model, nn.Linear(3, 1, device="meta")), optimizer)
    step = make_step(model, optimizer, lambda model, ids: model(ids).square().mean())
    for bad, words in ((4, "out of range"), (2**32 + 1, "needs more than 32 bits")):
        with refused(words):
            step(torch.tensor([1, bad]))
            step.sync()
    with refused("call step.evaluate"), torch.no_grad():
        step(ids)
    with refused("precision='bf16'"), torch.autocast("cpu"):
        step(ids)
    bias, model[1].bias = model[1].bias, nn.Parameter(torch.zeros(3))
    with refused("'1.bias' was replaced"):
        step(ids)
    model[1].bias = bias
    model.double()
    with refused("'0.weight' was torch.float32.* moved after gk.compile to torch.float64"):
        step(ids)
    model.float()
    assert_alike(snapshot(model)[0], before[0], 0)
    assert all(state["step"] == 0 and not state["exp_avg"].any() for state in optimizer.state.values())
    step(ids)
    assert [state["step"] for state in optimizer.state.values()] == [1] * 3
    assert not torch.equal(model[1].bias, before[0]["1.bias"])


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.NAdam])
def test_sizes_change_while_gradients_accumulate(kind, any_device, monkeypatch, caplog):
    traces = counted_traces(monkeypatch)

    def script(make_step):
        model = mlp()
        optimizer = kind(model.parameters(), 0.02)
        step = make_step(model, optimizer, mse, clip=0.3, accumulate=3)
        for rows in (6, 4, 6, 1, 4, 6):
            yield step(*batch(rows))
        yield snapshot(model, optimizer)

    assert_same_script(script, any_device)
    assert traces == [{}, {"x": {0: "size_0"}, "y": {0: "size_0"}}]
    assert ("runs as itself" in caplog.text) == (kind is torch.optim.NAdam)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_vulkan_leaves_tensors_on_the_device_and_none_is_ever_stale(need, monkeypatch):
    model, array = mlp(), np.zeros(3, "float32")
    model[2].bias = nn.Parameter(torch.from_numpy(array))
    optimizer, twin = torch.optim.Adam(model.parameters(), 0.02), copy.deepcopy(model)
    twins = gk.compile(twin, torch.optim.Adam(twin.parameters(), 0.02), mse, device="cpu")
    step, weight = gk.compile(model, optimizer, mse, device=need("vulkan")), model[0].weight

    def both():
        given = batch()
        return step(*given), twins(*given)

    def assigned():
        other = torch.zeros(7, 5)
        other.data = weight
        return other.clone()

    readers = [
        lambda: weight.detach().clone(),
        lambda: copy.deepcopy(weight).detach(),
        lambda: pickle.loads(pickle.dumps(weight)).detach(),
        lambda: torch.stack([weight])[0].detach(),
        lambda: torch.tensor(weight.tolist()),
        lambda: torch.zeros(7, 5).copy_(other=weight).detach(),
        lambda: torch.tensor(weight),
        lambda: torch.Tensor(weight).detach().clone(),
        lambda: torch.zeros(0).set_(weight).detach().clone(),
        assigned,
    ]
    for n, read in enumerate(readers):
        both()
        assert_alike(torch.from_numpy(array), twin[2].bias.detach())
        try:
            assert_alike(read(), twin[0].weight.detach())
        except (gk.InputError, RuntimeError) as error:
            assert n > 5 and ("incompatible" if read is assigned else "step.sync()") in str(error)
            step.sync()
            assert_alike(read(), twin[0].weight.detach())
    model[2].bias.data = model[2].bias.data.clone()
    both()
    device, traffic = open_device("vulkan"), []
    for name in ("write", "read_later"):
        original = getattr(device, name)
        monkeypatch.setattr(device, name, lambda m, *a, f=original: (traffic.append(m.nbytes), f(m, *a))[1])
    losses = both()
    model.zero_grad()
    assert weight.shape == (7, 5) and isinstance(weight, nn.Parameter)
    assert sorted(traffic) == [4, 6 * 3 * 4, 6 * 5 * 4]
    both()
    assert_alike(*losses)
    step = None
    gc.collect()
    assert_alike(snapshot(model), snapshot(twin))
    assert type(weight) is nn.Parameter and not vars(weight)


def test_a_loss_freezes_weights_for_a_while_and_returns_a_number(any_device, monkeypatch):
    traces = counted_traces(monkeypatch)

    def loss(model, x, weight):
        model.weight.requires_grad = False
        model.bias.requires_grad_(False)
        target = model(x)
        model.requires_grad_(True)
        return (target * model(x + 1)).mean() * weight, {"twice": 2 * weight}

    def script(make_step):
        model = nn.Linear(5, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        step, state = make_step(model, optimizer, loss), optimizer.state[model.bias]
        for n in range(1, 6):
            yield step(batch()[0], 1 / n)
            if n == 2:
                state["step"].data.zero_()
            if n == 3:
                state["step"].data = state["step"].clone()
        yield snapshot(model, optimizer)

    assert_same_script(script, any_device)
    assert len(traces) == 2


def test_weights_that_come_to_share_memory_are_refused(device):
    model, x = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)), batch()[0]
    step = compiled_on(device)(model, torch.optim.SGD(model.parameters()), lambda m, x: m(x).sum())
    step(x)
    model[1].weight.data = model[0].weight.data
    for _ in range(2):
        with pytest.raises(gk.GraphError, match="share memory"):
            step(x)


def test_a_loss_that_no_trace_can_follow_is_refused(any_device):
    model, x, generator = nn.Linear(5, 3), batch()[0], torch.Generator()
    model.bias.requires_grad_(False)
    optimizer, make_step = torch.optim.SGD([*model.parameters(), x], 0.1), compiled_on(any_device)
    losses = {
        r"item.*\n.*test_step.py:\d+: .*lambda m: m": lambda m: m(x).sum() * x.sum().item(),
        "a generator of its own": lambda m: m(torch.randn(5, generator=generator)).sum(),
        "of a frozen weight": lambda m: m.requires_grad_()(x).sum(),
        "leaves it frozen": lambda m: m(x).sum() + m.requires_grad_(False)(x).sum(),
    }
    for words, loss in losses.items():
        with pytest.raises(gk.GraphError, match=words):
            make_step(model, optimizer, loss)()
    for words, given in (("its next item", iter([x])), ("make it a torch.nn.Parameter", x)):
        with pytest.raises(gk.InputError, match=words):
            make_step(model, optimizer, lambda m, x: m(x).sum())(given)
    assert model.weight.requires_grad and not model.bias.requires_grad


def test_a_buffer_that_is_not_saved_is_read_in_each_call_like_any_other(any_device, monkeypatch):
    traces = counted_traces(monkeypatch)

    def script(make_step):
        model = mlp()
        model.register_buffer("scale", torch.ones(3), persistent=False)
        model.register_buffer("order", torch.tensor([2, 0, 1]), persistent=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = make_step(model, optimizer, lambda model, x, y: mse(model, x, y[:, model.order] * model.scale))
        for _ in range(3):
            yield step(*batch())
            model.scale.data.mul_(2)
            model.order.data.copy_(model.order.roll(1))

    assert_same_script(script, any_device)
    assert len(traces) == 1


def test_half_copies_follow_writes_that_nothing_reports(device):
    model, x = nn.Linear(5, 3, bias=False), torch.ones(2, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    step = gk.compile(model, optimizer, lambda model, x: model(x).sum(), device=device, precision="bf16")
    for value in (1, 2, -4):
        model.weight.data.fill_(value)
        assert step(x) == 30 * value
        assert step.evaluate(x) == 30 * (value - 0.5)
        model.weight.data.mul_(2)
        assert step.session.run({"x": x.numpy()})[0] == 60 * (value - 0.5)
    model.weight.data = torch.full((3, 5), 8.0)
    assert step(x) == 240


def test_batch_norm_does_not_count_a_step_that_a_fault_undid(device):
    model = nn.Sequential(nn.Embedding(4, 5), nn.BatchNorm1d(5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = gk.compile(model, optimizer, lambda model, ids: model(ids).sin().sum(), device=device)
    with pytest.raises(gk.InputError, match="out of range"):
        for last in (2, 3, 9, 2):
            step(torch.tensor([1, last]))
        step.sync()
    assert model[1].num_batches_tracked == 2


def test_a_table_that_the_loss_takes_from_numpy_follows_the_array():
    def script(make_step):
        model, table = nn.Linear(5, 3), np.linspace(1, 2, 7)

        def loss_of(model, x, times):
            return (model(x) * torch.from_numpy(table).to(device=x.device)[times].float()[:, None]).sum()

        step = make_step(model, torch.optim.SGD(model.parameters(), 0.01), loss_of)
        for _ in range(2):
            yield step(torch.randn(4, 5), torch.tensor([0, 6, 2, 2]))
            table *= 2

    assert_same_script(script, "cpu")


@pytest.mark.parametrize(
    ("moment", "stop"), [("after the launch", KeyboardInterrupt), ("after counting", SystemExit)]
)
def test_a_signal_leaves_the_counts_with_the_update(any_device, monkeypatch, moment, stop):
    def stop_once(owner, name, is_due):
        method = getattr(owner, name)

        def stopping(*args):
            result = method(*args)
            if is_due():
                monkeypatch.undo()
                raise stop
            return result

        monkeypatch.setattr(owner, name, stopping)

    def script(make_step):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(batch()[1].shape[1]))
        optimizer = torch.optim.Adam(model[1].parameters(), 0.01)
        step = make_step(model, optimizer, mse)
        step(*batch())
        if moment == "after the launch":
            stop_once(Engine, "launch", lambda: True)
        else:
            count = optimizer.state[model[1].weight]["step"]
            stop_once(OptimizerReading, "_counter_marks", lambda: count == 2)
        with contextlib.nullcontext() if make_step is EagerStep else pytest.raises(stop):
            step(*batch())
        monkeypatch.undo()
        yield snapshot(model, optimizer)
        step(*batch())
        yield snapshot(model, optimizer)

    assert_same_script(script, any_device)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_what_is_sparse_is_refused_as_such():
    model, edges = nn.Linear(5, 3), torch.eye(6).to_sparse()
    model.register_buffer("edges", edges.clone())
    optimizer = torch.optim.SGD(model.parameters())
    for find in lambda model: edges, lambda model: model.edges:
        step = gk.compile(model, optimizer, lambda m, x, find: (find(m) @ m(x)).sum(), device="cpu")
        with pytest.raises(gk.GraphError, match="sparse tensors are not supported"):
            step(torch.ones(6, 5), find)
    with pytest.raises(gk.InputError, match="SparseAdam needs sparse gradients"):
        gk.compile(model, torch.optim.SparseAdam(model.parameters()))
